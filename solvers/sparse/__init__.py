"""The sparse workload: conjugate gradients (CG) with a Jacobi preconditioner.

Start with the loop in `cg.py`. `matrix.py` has a rank's rows and `halo.py` their exchange.
`state.py` is what the recovery loop advances, and `checkpoints.py` and `reconstruction.py` are its
two protections.

A spare rank owns no rows, and otherwise takes every step like a compute rank.
"""
