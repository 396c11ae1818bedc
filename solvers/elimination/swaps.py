"""Applying a panel's row interchanges to the table, in two messages a step.

`fetch` communicates and leaves the table alone; `apply` changes the table and does not
communicate. A rank that dies in between therefore leaves no half-swapped rows behind.
"""

import numpy as np

from solvemeter.kernels._rows import copy_rows, swap_rows
from solvemeter.kernels.arrays import Indices, Reals, allocate, allocate_matrix, poison
from solvemeter.solvers.distribution.local_matrix import Table
from solvemeter.solvers.distribution.messages import row_datatype
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.distribution.packed_rows import PackedRows
from solvemeter.solvers.elimination.panel import Panel


def net_moves(first_row: int, pivot_rows: Indices) -> tuple[Indices, Indices, Indices]:
    """What a sequence of swaps amounts to.

    Returns the rows that end in the top, in order; the rows that leave the top; and where they go.

    >>> [moves.tolist() for moves in net_moves(0, np.array([5, 5]))]
    [[5, 0], [1], [5]]
    """
    origin: dict[int, int] = {}
    for row, pivot_row in enumerate(pivot_rows.tolist(), first_row):
        origin[row], origin[pivot_row] = origin.get(pivot_row, pivot_row), origin.get(row, row)
    rising = [origin.pop(row) for row in range(first_row, first_row + len(pivot_rows))]
    return (
        np.array(rising, np.int64),
        np.array(list(origin.values()), np.int64),
        np.array(list(origin), np.int64),
    )


class LocalSwaps:
    """With one process row, every row is here."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def fetch(self, comm: Comm, panel: Panel, columns: slice) -> None:
        pass

    def apply(self, panel: Panel, columns: slice) -> Reals:
        """Swap, and return the pivot rows."""
        active = self._table.local[panel.start :, columns]
        swap_rows(active, panel.pivot_rows - panel.start)
        return active[: panel.width]

    def wipe(self) -> None:
        pass


class DistributedSwaps:
    """Pivot rows go to every process row; the rows that they displace go to the vacated places."""

    def __init__(self, table: Table) -> None:
        self._table = table
        block, length, dtype = table.plan.block, table.columns.count, table.plan.dtype
        self._rising_buffer = allocate(block * length, dtype)
        self._sinking_buffer = allocate(block * length, dtype)
        self._pivot_rows = allocate_matrix(block, length, dtype)

    def fetch(self, comm: Comm, panel: Panel, columns: slice) -> None:
        axis, local = self._table.rows, self._table.local[:, columns]
        rising_rows, sinking_rows, vacated_rows = net_moves(panel.start, panel.pivot_rows)
        self._rising = rising = PackedRows.sort(
            axis, rising_rows, self._rising_buffer, local.shape[1]
        )
        self._sinking = sinking = PackedRows.sort(
            axis, vacated_rows, self._sinking_buffer, local.shape[1]
        )
        if local.shape[1] == 0:
            return

        copy_rows(rising.rows, rising.own_slots, local, rising.own_local_rows)
        root = axis.owner(panel.start)
        if comm.rank == root:
            leaving = axis.locate(sinking_rows[sinking.order])[1]
            copy_rows(sinking.rows, np.arange(len(leaving)), local, leaving)
        rising.share(comm)
        with row_datatype(local) as row:
            if comm.rank == root:
                packed = [sinking.rows, sinking.counts, sinking.offsets, row]
                comm.Scatterv(packed, MPI.IN_PLACE, root)
            else:
                own = sinking.of(comm.rank)
                comm.Scatterv(None, [own, len(own), row], root)

    def apply(self, panel: Panel, columns: slice) -> Reals:
        """Swap, and return the pivot rows: in the table on their owner, a copy elsewhere."""
        axis, local = self._table.rows, self._table.local[:, columns]
        rising, sinking = self._rising, self._sinking
        copy_rows(local, sinking.own_local_rows, sinking.rows, sinking.own_slots)
        if axis.owns(panel.start):
            pivot_rows = local[axis.span(panel.start, panel.stop)]
        else:
            pivot_rows = self._pivot_rows[: panel.width, columns]
        rising.unpack(pivot_rows)
        return pivot_rows

    def wipe(self) -> None:
        poison(self._rising_buffer, self._sinking_buffer, self._pivot_rows)
