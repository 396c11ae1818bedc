"""Serial compute kernels for the solvers, the training benchmarks and traces. They use no MPI.

Start with `products.py` (matrix products) and `panels.py` (the LU of a panel). They wrap the Cython
modules, whose names start with an underscore and whose loops release the GIL. The kernels for
traces share the records of `_calls.pxd`, and `analysis/traces` wraps them.
"""
