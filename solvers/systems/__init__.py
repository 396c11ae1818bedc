"""Linear systems: generated from a seed, read from files or arrays, or already distributed.

Start with `base.py`, which defines `System`, and `loading.py`, which puts a system on the process
grid. `stored.py` chooses among the readers in `arrays.py`, `hdf5.py` and `matrix_market.py`.
"""
