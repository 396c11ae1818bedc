"""The product of IMe's catch-up: E·T[retired, G], for a group G of one panel per process column.

Each rank holds some columns of E, and so one term of every panel's sum. In turn for each other
process column, it takes that panel's matching retired rows, multiplies, and sends the term back.
The table is only read, so a rank that dies meanwhile leaves the others whole.
"""

import numpy as np

from solvemeter.kernels._rows import copy_rows
from solvemeter.kernels.arrays import Reals, allocate, poison
from solvemeter.kernels.products import Multiplier
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import Table
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.distribution.packed_rows import PackedRows

_RETIRED_ROWS_TAG, _TERM_TAG = 1, 2


class CatchUp:
    def __init__(self, table: Table, is_spare: bool, multiplier: Multiplier) -> None:
        self._table, self._multiplier, self._retired = table, multiplier, 0
        plan, (process_rows, process_columns) = table.plan, table.plan.grid

        def buffer(rows: int, is_needed: bool = True) -> Reals:
            return allocate(plan.block * rows if is_needed else 0, plan.dtype)

        height = table.rows.count
        sends = process_columns > 1 and not is_spare
        self._sum = buffer(height)
        self._own_term, self._arriving_term = buffer(height, sends), buffer(height, sends)
        self._own_retired_rows = buffer(table.rows.count, not is_spare)
        self._matching_rows = buffer(table.columns.count, not is_spare)
        self._ordered_rows = buffer(table.columns.count, process_rows > 1 and not is_spare)
        self._rows_sent: list[MPI.Request] = []
        self._term_sent: list[MPI.Request] = []
        self._term_awaited: list[MPI.Request] = []

    def negated_product(self, grid: Grid, retired: int) -> Reals:
        """This rank's part, a whole block wide. On a spare it is zero."""
        self.drain()
        self._retired = retired
        total = self._zero_matrix(self._sum)
        if grid.is_spare:
            return total
        own, process_columns = self._table.columns.process, self._table.plan.grid[1]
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
        """Process column 0 arrives first, since each of the others has just factored a panel.

        It spends about a panel's time on its own term, and so ends early enough to factor the
        group's first panel before anyone waits for it.
        """
        plan = self._table.plan
        return 2 * self._rows_left() * plan.block * plan.grid[1] // self._retired

    def _send_retired_rows(self, grid: Grid) -> None:
        """Each goes to the process column that has the matching column of E."""
        table = self._table
        rows = table.rows.span(0, self._retired)
        retired = table.local[rows, table.columns.span(*self._panel(table.columns.process))]
        self._outgoing = outgoing = PackedRows.sort(
            table.columns, table.rows.owned()[rows], self._own_retired_rows, retired.shape[1]
        )
        copy_rows(outgoing.rows, np.arange(len(retired)), retired, outgoing.order)
        for column in range(table.plan.grid[1]):
            if column != table.columns.process:
                self._rows_sent += messages.start_send(
                    grid.along_row, outgoing.of(column), column, _RETIRED_ROWS_TAG
                )

    def _receive_retired_rows(self, grid: Grid, column: int) -> Reals:
        """Those of that process column's panel which match this rank's columns of E, in order."""
        table, (start, stop) = self._table, self._panel(column)
        if column == table.columns.process and table.plan.grid[0] == 1:
            return self._outgoing.of(column)
        columns_of_e = table.columns.owned()[table.columns.span(0, self._retired)]
        matching = PackedRows.sort(table.rows, columns_of_e, self._matching_rows, stop - start)
        from_this_row = matching.of(table.rows.process)
        if column == table.columns.process:
            from_this_row[:] = self._outgoing.of(column)
        else:
            messages.complete(
                messages.start_receive(grid.along_row, from_this_row, column, _RETIRED_ROWS_TAG)
            )
        if table.plan.grid[0] == 1:
            return matching.rows
        matching.share(grid.along_column)
        ordered = self._ordered_rows[: matching.rows.size].reshape(matching.rows.shape)
        matching.unpack(ordered)
        return ordered

    def _multiply(self, grid: Grid, column: int, term: Reals, rows: slice) -> None:
        """term[rows] -= E[rows]·T[retired, that process column's panel]"""
        table, (start, stop) = self._table, self._panel(column)
        if start == stop:
            return
        retired_rows = self._receive_retired_rows(grid, column)
        e = table.local[table.rows.span(self._retired), table.columns.span(0, self._retired)][rows]
        pause = self.progress if table.plan.grid[1] > 1 else None
        self._multiplier.subtract(term[rows, : stop - start], e, retired_rows, pause=pause)

    def _exchange_terms(self, grid: Grid, shift: int) -> None:
        comm, columns = grid.along_row, self._table.columns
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
        plan = self._table.plan
        return plan.panel_columns(self._retired // plan.block + column)

    def _rows_left(self) -> int:
        return self._table.rows.count - self._table.rows.before(self._retired)

    def _in_use(self, buffer: Reals) -> Reals:
        block = self._table.plan.block
        return buffer[: self._rows_left() * block].reshape(-1, block)

    def _zero_matrix(self, buffer: Reals) -> Reals:
        matrix = self._in_use(buffer)
        matrix.fill(0)
        return matrix
