"""Another system's matrix, with new right-hand sides."""

from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.systems.base import Block, System


class DerivedSystem(System):
    def __init__(self, system: System, rhs: Doubles) -> None:
        self._system, self._rhs = system, rhs
        self.is_in_file, self.is_benchmark = system.is_in_file, system.is_benchmark
        self.size, self.nrhs = rhs.shape

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        return self._system.entries(rows, columns)

    def rhs(self, rows: Indices) -> Doubles:
        return self._rhs[rows]

    def divide(self, comm: Comm) -> list[Block]:
        return self._system.divide(comm)
