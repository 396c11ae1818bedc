"""The application of a panel's row interchanges to the matrix, in two collectives per step.

`fetch` communicates and leaves the matrix alone; `apply` changes the matrix and does not
communicate. A rank that dies in between therefore leaves no half-swapped rows behind.
"""

import numpy as np

from solvemeter.kernels._rows import copy_rows, swap_rows
from solvemeter.kernels.arrays import Indices, Reals, allocate, allocate_matrix, poison
from solvemeter.solvers.distribution.local_matrix import LocalMatrix
from solvemeter.solvers.distribution.messages import row_datatype
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.distribution.packed_rows import PackedRows
from solvemeter.solvers.elimination.panel import Panel


def net_moves(first_row: int, pivot_rows: Indices) -> tuple[Indices, Indices, Indices]:
    """Return the net effect of swapping rows `first_row`, `first_row + 1`, … with `pivot_rows`.

    The top is the rows from `first_row` on, one for each pivot. The three arrays are the rows that
    end in the top, in order; the rows that leave the top; and the rows to which those go.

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
    """Row interchanges on a grid with one process row, which need no communication."""

    def __init__(self, matrix: LocalMatrix) -> None:
        self._matrix = matrix

    def fetch(self, comm: Comm, panel: Panel, columns: slice) -> None:
        pass

    def apply(self, panel: Panel, columns: slice) -> Reals:
        """Apply the panel's interchanges to the local `columns`, and return the pivot rows.

        The result is a view of those rows' entries in the matrix.
        """
        active = self._matrix.local[panel.start :, columns]
        swap_rows(active, panel.pivot_rows - panel.start)
        return active[: panel.width]

    def wipe(self) -> None:
        pass


class DistributedSwaps:
    """Row interchanges on a grid with several process rows.

    The pivot rows go to every process row, and the rows that they displace go to the vacated
    places.
    """

    def __init__(self, matrix: LocalMatrix) -> None:
        self._matrix = matrix
        block, length, dtype = matrix.plan.block, matrix.columns.count, matrix.plan.dtype
        self._rising_buffer = allocate(block * length, dtype)
        self._sinking_buffer = allocate(block * length, dtype)
        self._pivot_rows = allocate_matrix(block, length, dtype)

    def fetch(self, comm: Comm, panel: Panel, columns: slice) -> None:
        """Exchange the rows that the panel's interchanges move, without changing the matrix.

        Collective over `comm`, the process column. The rows stay in buffers until `apply`.
        """
        axis, local = self._matrix.rows, self._matrix.local[:, columns]
        rising_rows, sinking_rows, vacated_rows = net_moves(panel.start, panel.pivot_rows)
        self._rising = rising = PackedRows.by_owner(
            axis, rising_rows, self._rising_buffer, local.shape[1]
        )
        self._sinking = sinking = PackedRows.by_owner(
            axis, vacated_rows, self._sinking_buffer, local.shape[1]
        )
        if local.shape[1] == 0:
            return

        copy_rows(rising.rows, rising.own_slots, local, rising.own_local_rows)
        root = axis.owner(panel.start)
        if comm.rank == root:
            leaving = axis.locate(sinking_rows[sinking.order])[1]
            copy_rows(sinking.rows, np.arange(len(leaving)), local, leaving)
        rising.allgather(comm)
        with row_datatype(local) as row:
            if comm.rank == root:
                packed = [sinking.rows, sinking.counts, sinking.offsets, row]
                comm.Scatterv(packed, MPI.IN_PLACE, root)
            else:
                own = sinking.owned_by(comm.rank)
                comm.Scatterv(None, [own, len(own), row], root)

    def apply(self, panel: Panel, columns: slice) -> Reals:
        """Write the fetched rows into the local `columns`, and return the pivot rows' data.

        The result is a view of the matrix in the process row that owns those rows, and elsewhere of
        a buffer that later calls overwrite.
        """
        axis, local = self._matrix.rows, self._matrix.local[:, columns]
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
