"""The 27-point Poisson problem of the HPCG benchmark."""

from typing import Any

import numpy as np
import scipy  # It loads scipy.sparse on first use, which spares most runs the time.

from solvemeter.kernels._sparse import fill_poisson_rows
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import require_count
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.sparse_rows import own_range


class PoissonSystem(System):
    """The 27-point Poisson problem on a cube, as the HPCG benchmark defines it.

    Each point has 26 on the diagonal, and -1 for each of its up to 26 neighbours in the cube. The
    points are numbered along x, then y, then z. The solution is all ones, and each rank generates
    only the rows that it needs.

    Parameters
    ----------
    side : int
        The number of points along an edge, up to 10,000.

    Attributes
    ----------
    side : int
        The argument of the same name.
    size : int
        The number of equations, which is the cube of `side`.

    Raises
    ------
    InputError
        If `side` is outside its range.

    Examples
    --------
    >>> from mpi4py import MPI
    >>> from solvemeter import PoissonSystem, solve
    >>> solution = solve(PoissonSystem(8), MPI.COMM_WORLD, solver="cg")
    >>> solution.verification.passed, solution.x.round(6).min().item()
    (True, 1.0)
    """

    is_benchmark = is_sparse = True

    def __init__(self, side: int) -> None:
        require_count("side of the Poisson problem", side)
        self.side, self.size, self.max_nonzeros = (
            int(side),
            int(side) ** 3,
            (3 * int(side) - 2) ** 3,
        )

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        """Generate the block of the matrix at the given global rows and columns, in dense form."""
        is_neighbour = np.ones((len(rows), len(columns)), bool)
        for of_row, of_column in zip(self._points(rows), self._points(columns), strict=True):
            is_neighbour &= abs(of_row[:, None] - of_column) <= 1
        return 27.0 * (rows[:, None] == columns) - is_neighbour

    def sparse_rows(self, comm: Comm) -> Any:
        """Generate the matrix's `own_rows` as a `scipy.sparse.csr_array`."""
        own = own_range(self.size, comm.rank, comm.size)
        lengths = self._row_lengths(np.arange(own.start, own.stop))
        count = int(lengths.sum())
        index = np.int32 if max(self.size, count) < 2**31 else np.int64
        starts, columns, values = (
            np.zeros(len(own) + 1, index),
            np.empty(count, index),
            np.empty(count),
        )
        starts[1:] = lengths.cumsum()
        fill_poisson_rows(self.side, own.start, starts, columns, values)
        return scipy.sparse.csr_array((values, columns, starts), (len(own), self.size))

    def rhs(self, rows: Indices) -> Doubles:
        """Return the given rows of b, which are the sums of those rows of the matrix."""
        return np.asarray(27 - self._row_lengths(rows)[:, None], np.float64)

    def known_solution(self) -> Doubles:
        """Return the exact solution x, which is all ones, with shape `(size, 1)`."""
        return np.ones((self.size, 1))

    def known_rows(self, rows: Indices) -> Doubles:
        """Return the given rows of the exact solution."""
        return np.ones((len(rows), 1))

    def identity(self) -> str:
        """Return the side as text, which identifies checkpoints."""
        return f"Poisson {self.side}"

    def _points(self, numbers: Indices) -> tuple[Indices, ...]:
        return np.unravel_index(numbers, (self.side,) * 3)

    def _row_lengths(self, rows: Indices) -> Indices:
        lengths = np.ones(len(rows), np.int64)
        for coordinate in self._points(rows):
            lengths *= 1 + (coordinate > 0) + (coordinate < self.side - 1)
        return lengths
