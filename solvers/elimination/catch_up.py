"""The matrix product of IMe's catch-up, E·T[retired, G]. `methods/ime.py` explains the notation.

G is a group with one panel for each process column. Each rank holds some columns of E, and so
computes one term of every panel's sum. For each other process column in turn, the rank receives the
retired rows of that column's panel that match its columns of E, multiplies, and sends the term
back. The local matrix is only read, so a rank that dies meanwhile leaves the others intact.
"""

import numpy as np

from solvemeter.kernels._rows import copy_rows
from solvemeter.kernels.arrays import Reals, allocate, poison
from solvemeter.kernels.products import Multiplier
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.distribution.packed_rows import PackedRows

_RETIRED_ROWS_TAG, _TERM_TAG = 1, 2


class CatchUp:
    """The buffers and messages with which one rank computes the product of IMe's catch-up."""

    def __init__(self, matrix: LocalMatrix, is_spare: bool, multiplier: Multiplier) -> None:
        self._matrix, self._multiplier, self._retired = matrix, multiplier, 0
        plan, (process_rows, process_columns) = matrix.plan, matrix.plan.grid

        def buffer(rows: int, is_needed: bool = True) -> Reals:
            return allocate(plan.block * rows if is_needed else 0, plan.dtype)

        height = matrix.rows.count
        sends = process_columns > 1 and not is_spare
        self._sum = buffer(height)
        self._own_term, self._arriving_term = buffer(height, sends), buffer(height, sends)
        self._own_retired_rows = buffer(matrix.rows.count, not is_spare)
        self._matching_rows = buffer(matrix.columns.count, not is_spare)
        self._ordered_rows = buffer(matrix.columns.count, process_rows > 1 and not is_spare)
        self._rows_sent: list[MPI.Request] = []
        self._term_sent: list[MPI.Request] = []
        self._term_awaited: list[MPI.Request] = []

    def negated_product(self, grid: Grid, retired: int) -> Reals:
        """Return this rank's part of -E·T[retired, G], where `retired` counts the finished rows.

        T is IMe's table, E its finished columns, and G its next panels, one per process column. The
        result has this rank's unfinished rows, is always a whole block wide, and is zero on a
        spare. The next call overwrites it. Collective.
        """
        self.drain()
        self._retired = retired
        total = self._zero_matrix(self._sum)
        if grid.is_spare:
            return total
        own, process_columns = self._matrix.columns.process, self._matrix.plan.grid[1]
        self._send_retired_rows(grid)
        early_rows = 0
        if own == 0 and process_columns > 1:
            early_rows = self._rows_done_while_waiting()
            self._multiply(grid, own, total, slice(0, early_rows))
        for shift in range(1, process_columns):
            if shift > 1:
                self._add_arriving_term()
            self._exchange_terms(grid, shift)
        self._multiply(grid, own, total, slice(early_rows, None))
        if process_columns > 1:
            self._add_arriving_term()
        return total

    def progress(self) -> None:
        for requests in (self._rows_sent, self._term_sent, self._term_awaited):
            messages.progress(requests)

    def drain(self) -> None:
        for requests in (self._rows_sent, self._term_sent, self._term_awaited):
            messages.complete(requests)

    def wipe(self) -> None:
        poison(self._sum, self._own_term, self._arriving_term)
        poison(self._own_retired_rows, self._matching_rows, self._ordered_rows)

    def _rows_done_while_waiting(self) -> int:
        """Return how many rows of its own term process column 0 computes before the exchange.

        That column arrives first, since each of the others has just factored a panel. It spends
        about a panel's time on its own term, and so finishes early enough to factor the group's
        first panel before any rank waits for it. The count may exceed the rows that are left.
        """
        plan = self._matrix.plan
        return 2 * self._rows_left() * plan.block * plan.grid[1] // self._retired

    def _send_retired_rows(self, grid: Grid) -> None:
        """Start sending this rank's retired rows of its next panel along the process row.

        Row i goes to the process column that holds column i of E, the finished columns.
        """
        matrix = self._matrix
        rows = matrix.rows.span(0, self._retired)
        retired = matrix.local[rows, matrix.columns.span(*self._panel(matrix.columns.process))]
        self._outgoing = outgoing = PackedRows.by_owner(
            matrix.columns, matrix.rows.owned()[rows], self._own_retired_rows, retired.shape[1]
        )
        copy_rows(outgoing.rows, np.arange(len(retired)), retired, outgoing.order)
        for column in range(matrix.plan.grid[1]):
            if column != matrix.columns.process:
                self._rows_sent += messages.start_send(
                    grid.along_row, outgoing.owned_by(column), column, _RETIRED_ROWS_TAG
                )

    def _receive_retired_rows(self, grid: Grid, column: int) -> Reals:
        """Return the retired rows of `column`'s panel that match this rank's columns of E.

        `column` is a process column. The rows are in the order of the columns of E.
        """
        matrix, (start, stop) = self._matrix, self._panel(column)
        if column == matrix.columns.process and matrix.plan.grid[0] == 1:
            return self._outgoing.owned_by(column)
        columns_of_e = matrix.columns.owned()[matrix.columns.span(0, self._retired)]
        matching = PackedRows.by_owner(matrix.rows, columns_of_e, self._matching_rows, stop - start)
        from_this_row = matching.owned_by(matrix.rows.process)
        if column == matrix.columns.process:
            from_this_row[:] = self._outgoing.owned_by(column)
        else:
            messages.complete(
                messages.start_receive(grid.along_row, from_this_row, column, _RETIRED_ROWS_TAG)
            )
        if matrix.plan.grid[0] == 1:
            return matching.rows
        matching.allgather(grid.along_column)
        ordered = self._ordered_rows[: matching.rows.size].reshape(matching.rows.shape)
        matching.unpack(ordered)
        return ordered

    def _multiply(self, grid: Grid, column: int, term: Reals, rows: slice) -> None:
        """Subtract E[rows]·T[retired, J] from `term[rows]`, for a process column's panel J.

        The retired rows of J are first received from the ranks that hold them.
        """
        matrix, (start, stop) = self._matrix, self._panel(column)
        if start == stop:
            return
        retired_rows = self._receive_retired_rows(grid, column)
        e = matrix.local[matrix.rows.span(self._retired), matrix.columns.span(0, self._retired)][
            rows
        ]
        pause = self.progress if matrix.plan.grid[1] > 1 else None
        self._multiplier.subtract(term[rows, : stop - start], e, retired_rows, pause=pause)

    def _exchange_terms(self, grid: Grid, shift: int) -> None:
        """Compute and send the term for the process column `shift` places to the right.

        A term is what one rank's columns of E contribute to a panel's product. Also start to
        receive a term for this rank's panel from as many places to the left.
        """
        comm, columns = grid.along_row, self._matrix.columns
        target = (columns.process + shift) % columns.processes
        source = (columns.process - shift) % columns.processes
        arriving = self._in_use(self._arriving_term)
        self._term_awaited = messages.start_receive(comm, arriving, source, _TERM_TAG)
        messages.complete(self._term_sent)
        term = self._zero_matrix(self._own_term)
        self._multiply(grid, target, term, slice(None))
        self._term_sent = messages.start_send(comm, term, target, _TERM_TAG)

    def _add_arriving_term(self) -> None:
        messages.complete(self._term_awaited)
        self._in_use(self._sum)[:] += self._in_use(self._arriving_term)

    def _panel(self, column: int) -> tuple[int, int]:
        """Return the global start and stop column of the panel in G that a process column owns.

        G is the group of panels that is being caught up. Beyond the matrix, the range is empty.
        """
        plan = self._matrix.plan
        return plan.panel_columns(self._retired // plan.block + column)

    def _rows_left(self) -> int:
        return self._matrix.rows.count - self._matrix.rows.before(self._retired)

    def _in_use(self, buffer: Reals) -> Reals:
        """View the start of a buffer as a matrix, one block wide, of the rows not yet retired."""
        block = self._matrix.plan.block
        return buffer[: self._rows_left() * block].reshape(-1, block)

    def _zero_matrix(self, buffer: Reals) -> Reals:
        matrix = self._in_use(buffer)
        matrix.fill(0)
        return matrix
