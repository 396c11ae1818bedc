"""The system as a user's solver gets it, with its right-hand sides and without its solution."""

from typing import Any

import numpy as np

from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.systems.base import Block, System, visit_blocks
from solvemeter.solvers.systems.loading import require_finite
from solvemeter.solvers.verification.residuals import Scales, compute_residuals
from solvemeter.solvers.verification.sparse import OwnEquations


class GivenSystem(System):
    """A view of a system whose `rhs` never returns None, and whose solution is not known.

    Construction is collective. A stored matrix is read once here, so that bad input is refused
    before the user's code runs.
    """

    def __init__(self, system: System, comm: Comm) -> None:
        self._system, self.size, self.nrhs = system, system.size, system.nrhs
        self.is_in_file, self.is_sparse = system.is_in_file, system.is_sparse
        self.is_benchmark = system.is_benchmark
        if system.is_sparse:
            self._rhs = np.concatenate(comm.allgather(OwnEquations.read(system, comm).b))
            return
        if not system.is_benchmark:
            double = np.dtype(float)
            visit_blocks(system, comm, lambda i, j, a: require_finite("matrix", a, i, j, double))
        zeros = np.zeros((self.size, self.nrhs))
        self._rhs = b = compute_residuals(system, Scales.ones(self.size), zeros, comm).b
        places = np.arange(self.size), np.arange(self.nrhs)
        collectively(comm, lambda: require_finite("right-hand side", b, *places, b.dtype))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._system, name)

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        return self._system.entries(_indices(rows), _indices(columns))

    def rhs(self, rows: Indices) -> Doubles:
        return self._rhs[_indices(rows)]

    def sparse_rows(self, comm: Comm) -> Any:
        return self._system.sparse_rows(comm).copy()  # The verification needs the original.

    def identity(self) -> str:
        return self._system.identity()

    def divide(self, comm: Comm) -> list[Block]:
        return self._system.divide(comm)


def _indices(given: Any) -> Indices:
    """Convert a list, a range or a strided array of indices to the form that the kernels read."""
    return np.ascontiguousarray(given, np.int64)
