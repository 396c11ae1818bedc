"""Another system's matrix, with new right-hand sides."""

import numpy as np

from solvemeter.kernels.arrays import Doubles, Indices, Reals
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.systems.base import Block, System


class DerivedSystem(System):
    """The matrix is multiplied by `row_scales` and `column_scales`, which start as ones."""

    def __init__(self, system: System, rhs: Doubles) -> None:
        self._system, self._rhs, self.is_in_file = system, rhs, system.is_in_file
        self.size, self.nrhs = rhs.shape
        self.row_scales: Reals = np.ones(self.size)
        self.column_scales: Reals = np.ones(self.size)

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        block = self._system.entries(rows, columns)
        return block * self.row_scales[rows, None] * self.column_scales[columns]

    def rhs(self, rows: Indices) -> Doubles:
        return self._rhs[rows]

    def divide(self, comm: Comm) -> list[Block]:
        return self._system.divide(comm)
