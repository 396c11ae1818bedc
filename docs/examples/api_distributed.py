"""Solve, in place, a matrix that the ranks already hold in ScaLAPACK's layout."""

import numpy as np
from mpi4py import MPI

from solvemeter import DistributedSystem, solve

comm, n, nb = MPI.COMM_WORLD, 2000, 100
columns = np.flatnonzero(np.arange(n) // nb % comm.size == comm.rank)
local = np.asfortranarray(np.random.default_rng(comm.rank).random((n, len(columns))))
descriptor = [1, 0, n, n, nb, nb, 0, 0, n]  # 1, context, M, N, MB, NB, RSRC, CSRC, LLD

system = DistributedSystem(local, descriptor, comm, grid=(1, comm.size), rhs=np.ones(n))
solution = solve(system, comm, in_place=True)
if comm.rank == 0:
    print(solution.verification.right_digits, "right digits")
