"""The loading of a system into each rank's part of [A | b], one strip at a time."""

from functools import partial
from typing import Any

import numpy as np

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import strips
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.systems.base import System

#: A part of A for one rank: that rank's local row and column indices, and the entries.
_Piece = tuple[Indices, Indices, Doubles]


def load_system(system: System, plan: DensePlan, grid: Grid, local: Reals) -> None:
    """Fill `local` with this rank's part of [A | b], or of its transpose if the plan says so.

    The call is collective, spares included, but a spare's `local` is not filled. Raises
    `InputError` unless all of A and b is finite in the plan's precision.
    """
    _Loader(system, plan, grid, local).load()


class _Loader:
    def __init__(self, system: System, plan: DensePlan, grid: Grid, local: Reals) -> None:
        self._system, self._plan, self._grid = system, plan, grid
        self._augmented, axes = local, plan.axes(*grid.position or (0, 0))
        if plan.is_transposed:
            self._augmented, axes = local.T, axes[::-1]
        self._equations, self._unknowns = axes
        self._rows = self._equations.owned()
        self._columns, self._rhs_columns = np.split(
            self._unknowns.owned(), [self._unknowns.before(plan.size)]
        )
        self._products = np.zeros((plan.size, plan.nrhs))

    def load(self) -> None:
        comm = self._grid.comm
        rhs, self._known = collectively(comm, self._read_vectors)
        if self._system.is_in_file:
            self._read_and_send()
        else:
            collectively(comm, self._make_own_blocks)
        if rhs is None:
            messages.reduce_to_all(comm, self._products)
            rhs = self._products[self._rows]
        if not self._grid.is_spare:
            self._augmented[:, len(self._columns) :] = rhs[:, self._rhs_columns - self._plan.size]

    def _read_vectors(self) -> tuple[Doubles | None, Doubles | None]:
        """Return this rank's rows of b and None, or None and the known solution that defines b."""
        if self._plan.nrhs == 0:
            return self._products[self._rows], None
        if (rhs := self._system.rhs(self._rows)) is not None:
            places = self._rows, np.arange(self._plan.nrhs)
            require_finite("right-hand side", rhs, *places, self._plan.dtype)
            return rhs, None
        if (known := self._system.known_solution()) is None:
            raise InputError("the system has no right-hand side; define rhs or known_solution")
        return None, known

    def _read(self, rows: Indices, columns: Indices) -> Doubles:
        """Read a block of A. If b is computed from a known x, add block·x[columns] to b[rows].

        Raises `InputError` if an entry is not finite in the precision of the solve.
        """
        entries = np.asarray(self._system.entries(rows, columns))
        require_finite("matrix", entries, rows, columns, self._plan.dtype)
        if self._known is not None:
            self._products[rows] += entries @ self._known[columns]
        return entries

    def _make_own_blocks(self) -> None:
        rows, columns = self._rows, self._columns
        for strip in () if self._grid.is_spare else strips(len(rows), len(columns)):
            self._augmented[strip, : len(columns)] = self._read(rows[strip], columns)

    def _read_and_send(self) -> None:
        """Read the blocks that the system gives this rank, and send the entries to their owners.

        The system chooses blocks that are cheap to read, such as one contiguous part of a file.
        """
        comm = self._grid.comm
        blocks = self._system.divide(comm)
        for turn in range(comm.allreduce(len(blocks), MPI.MAX)):
            pieces = collectively(comm, partial(self._split_by_owner, blocks[turn : turn + 1]))
            for rows, columns, entries in filter(None, comm.alltoall(pieces)):
                self._augmented[np.ix_(rows, columns)] = entries

    def _split_by_owner(self, blocks: list[tuple[Indices, Indices]]) -> list[_Piece | None]:
        """Read a block of A, and return a list by rank of the piece that each owns, or None.

        `blocks` has the block's global rows and columns, or is empty if this rank has none to read.
        """
        pieces: list[_Piece | None] = [None] * self._plan.ranks
        for rows, columns in blocks:
            entries = self._read(rows, columns)
            row_owners, local_rows = self._equations.locate(rows)
            column_owners, local_columns = self._unknowns.locate(columns)
            for i in np.unique(row_owners):
                own_rows = entries[row_owners == i]
                for j in np.unique(column_owners):
                    place = (j, i) if self._plan.is_transposed else (i, j)
                    piece = own_rows.compress(column_owners == j, axis=1)
                    pieces[np.ravel_multi_index(place, self._plan.grid)] = (
                        local_rows[row_owners == i],
                        local_columns[column_owners == j],
                        piece,
                    )
        return pieces


def require_finite(
    what: str, block: Reals, rows: Indices, columns: Indices, dtype: np.dtype[Any]
) -> None:
    """Raise `InputError` for the first entry of a block that is not finite in `dtype`.

    For the message, `what` is a noun such as "matrix", and `rows` and `columns` are the block's
    global indices.
    """
    largest = float(np.finfo(dtype).max)
    if not block.size or -largest <= block.min() <= block.max() <= largest:
        return
    row, column = np.argwhere(~(abs(block) <= largest))[0]
    value, place = block[row, column], f"row {rows[row] + 1}, column {columns[column] + 1}"
    remedy = "use double precision" if np.isfinite(value) else "every entry must be finite"
    raise InputError(f"the {what} has {value:g} in {place}; {remedy}")
