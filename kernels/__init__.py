"""Serial compute kernels for the solvers and the training benchmarks, which use no MPI.

Start with `products.py` (matrix products) and `panels.py` (the LU of a panel). They wrap the Cython
modules, whose names start with an underscore and whose loops release the GIL.
"""
