"""The distribution of a matrix over the ranks, and the messages between them.

Start with `plan.py`, which describes one solve. `layout.pyx` has the block-cyclic index arithmetic,
`grid.py` the communicators, and `local_matrix.py` the data that one rank holds. `shapes.py` chooses
the default grid and block size with `cost_model.py`.
"""
