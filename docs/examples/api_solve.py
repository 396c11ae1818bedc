"""Solve a system, and then reuse its factors for further right-hand sides."""

import numpy as np
from mpi4py import MPI

from solvemeter import StoredSystem, factor, solve

comm = MPI.COMM_WORLD
rng = np.random.default_rng(1)  # The seed gives every rank the same system.
a, b = rng.standard_normal((1000, 1000)), rng.standard_normal(1000)

solution = solve(StoredSystem(a, b), comm, solver="ime")
if comm.rank == 0:
    print("solve:", solution.x.shape, solution.verification.right_digits, "right digits")

factors = factor(StoredSystem(a), comm, precision="mixed")
for _ in range(2):
    x = factors.solve(rng.standard_normal(1000))
    if comm.rank == 0:
        print("factors:", x.shape, factors.solution.verification.right_digits, "right digits")
