"""Solve a system whose matrix is computed block by block, so that no rank holds all of it."""

import numpy as np
from mpi4py import MPI

from solvemeter import System, solve


class Covariance(System):
    size = 2000

    def entries(self, rows, columns):
        return np.exp(-abs(rows[:, None] - columns) / 10)

    def rhs(self, rows):
        return np.ones((len(rows), 1))


solution = solve(Covariance(), MPI.COMM_WORLD)
if MPI.COMM_WORLD.rank == 0:
    print(solution.x[:3, 0])
