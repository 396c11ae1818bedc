"""The matrix product of IMe's catch-up, E·T[retired, G]. `methods/ime.py` explains the notation.

G is a group with one panel for each process column. Each rank holds some columns of E, and so
computes one term of every panel's sum. It needs the retired rows of G that match those columns.
They travel along the process rows while the group before G takes its last step, and then along the
process columns. The rank then computes the other process columns' terms and sends them off, and
computes its own term while theirs arrive.

The local matrix is only read, so a rank that dies meanwhile leaves the others intact.
"""

cimport cython

from solvemeter.kernels._matrix cimport (
    Matrix, address_of, columns_of, matrix_of, quotient_up, rows_from, rows_of,
)
from solvemeter.kernels._products cimport Multiplier
from solvemeter.kernels._rows cimport add_block, copy_block, zero_block
from solvemeter.solvers.distribution.transfers cimport Tag, Transfers, gather_to_all

import math

import numpy as np

from solvemeter.kernels.arrays import allocate, poison

#: This many terms may be on their way from a rank, and as many to it.
TERMS_IN_FLIGHT = 3


@cython.final
cdef class Slot:
    """A buffer of rows that are one block wide, with the transfers that are using it."""

    def __init__(self, Py_ssize_t rows, plan):
        self.array = allocate(rows * plan.block, plan.dtype).reshape(rows, plan.block)
        self.room, self.transfers = matrix_of(self.array), Transfers(self.array)
        self.room.stride = plan.block * plan.dtype.itemsize


@cython.final
cdef class CatchUp:
    """The buffers and messages with which one rank computes the product of IMe's catch-up.

    `weights` has a row of checksum weights for each spare of a process row.
    """

    def __init__(self, matrix, bint is_spare, Multiplier multiplier, weights):
        plan = matrix.plan
        process_rows, process_columns = plan.grid
        self.local, self.rows, self.columns = matrix_of(matrix.local), matrix.rows, matrix.columns
        self.size, self.block, self.is_spare = plan.size, plan.block, is_spare
        self.multiplier, self.weights = multiplier, weights
        # After this many blocks, a block of rows and its matching columns have the same owners.
        self.cycle = math.lcm(*plan.grid)
        self.index_array = np.zeros(process_rows + 1, np.intp)
        self.firsts = <Py_ssize_t *> address_of(self.index_array)

        height, width = self.rows.count * (not is_spare), self.columns.count * (not is_spare)
        in_flight = min(process_columns - 1, TERMS_IN_FLIGHT)
        self.outgoing_rows = Slot(height if in_flight else 0, plan)
        self.gathered_rows = Slot(width * process_columns, plan)
        self.ordered_rows = Slot(width if self.cycle > process_columns else 0, plan)
        self.outgoing_terms = [Slot(height, plan) for _ in range(in_flight)]
        self.arriving_terms = [Slot(height, plan) for _ in range(in_flight)]
        self.total = Slot(self.rows.count, plan)
        self.checksum_term = Slot(self.rows.count if plan.tolerance else 0, plan)
        self.slots = [self.outgoing_rows, self.gathered_rows, self.ordered_rows, self.total]
        self.slots += [self.checksum_term, *self.outgoing_terms, *self.arriving_terms]

    cdef int send_retired_rows(self, object along_row, Py_ssize_t retired) except -1:
        """Start the exchange of the next group's first `retired` rows along the process row.

        Block i of the rows goes to the process column that holds block i of the columns of E.
        """
        cdef Py_ssize_t own = self.columns.process, block = self.block, other, i, filled
        cdef Py_ssize_t process_rows = self.rows.processes, process_columns = self.columns.processes
        cdef Py_ssize_t groups = retired // (process_columns * block), group
        self.drain()
        self.retired = retired
        self.panels = min(process_columns, quotient_up(self.size - retired, block))
        if self.is_spare:
            return 0
        self.index_array.fill(0)
        for group in range(groups):
            self.firsts[(group * process_columns + own) % process_rows + 1] += self.panels * block
        for i in range(process_rows):
            self.firsts[i + 1] += self.firsts[i]
        for other in range(self.panels):
            if other != own:
                self.gathered_rows.transfers.receive(
                    along_row, self.gathered_from(self.rows.process, other), other, Tag.RETIRED_ROWS
                )

        cdef Py_ssize_t left = self.columns.before(retired), width = self.width_of(own)
        cdef Matrix panel = columns_of(self.local, left, left + width), packed
        cdef Matrix unused = self.outgoing_rows.room
        for other in range(process_columns if width else 0):
            packed = self.gathered_from(self.rows.process, own) if other == own else unused
            filled = 0
            for group in range(groups):
                i = group * process_columns + other
                if self.rows.owns(i * block):
                    copy_block(
                        columns_of(rows_of(packed, filled, filled + block), 0, width),
                        rows_from(panel, self.rows.before(i * block)),
                    )
                    filled += block
            if other != own:
                self.outgoing_rows.transfers.send(
                    along_row, rows_of(packed, 0, filled), other, Tag.RETIRED_ROWS
                )
                unused = rows_from(unused, filled)
        return 0

    cdef Matrix negated_product(self, object grid, Py_ssize_t retired) except *:
        """Return this rank's part of -E·T[retired, G], where `retired` counts the finished rows.

        The result has this rank's unfinished rows, and is always a whole block wide. On a spare, it
        is the checksum of its process row's results. The next call overwrites it. Collective.
        """
        cdef Py_ssize_t shift
        cdef Slot slot
        if self.retired != retired:
            self.send_retired_rows(grid.along_row, retired)
        cdef Matrix total = self.in_use(self.total), gathered = self.gathered_rows.room
        zero_block(total)
        if not self.is_spare:
            self.gathered_rows.transfers.complete()
            gathered.rows = self.firsts[self.rows.processes]
            gather_to_all(grid.along_column, gathered, self.firsts)
            for shift in range(1, self.columns.processes):
                self.exchange_terms(grid.along_row, shift)
            self.multiply(total, self.columns.process)
            for slot in self.arriving_terms:
                self.add_arriving_term(slot)
        self.encode_onto_spares(grid.along_row)
        self.retired = 0
        return total

    cdef int exchange_terms(self, object along_row, Py_ssize_t shift) except -1:
        """Compute and send the term for the process column `shift` places to the right.

        Also start to receive a term for this rank's panel from as many places to the left.
        """
        cdef Py_ssize_t own = self.columns.process, count = self.columns.processes
        cdef Py_ssize_t target = (own + shift) % count, source = (own - shift + count) % count
        cdef Slot arriving = self.arriving_terms[(shift - 1) % len(self.arriving_terms)]
        cdef Slot outgoing = self.outgoing_terms[(shift - 1) % len(self.outgoing_terms)]
        self.add_arriving_term(arriving)
        if own < self.panels:
            arriving.transfers.receive(along_row, self.in_use(arriving), source, Tag.TERM)
            arriving.is_awaited = True
        if target < self.panels:
            outgoing.transfers.complete()
            zero_block(self.in_use(outgoing))
            self.multiply(self.in_use(outgoing), target)
            outgoing.transfers.send(along_row, self.in_use(outgoing), target, Tag.TERM)
        return 0

    cdef int add_arriving_term(self, Slot slot) except -1:
        if slot.is_awaited:
            slot.transfers.complete()
            slot.is_awaited = False
            add_block(self.in_use(self.total), 1, self.in_use(slot))
        return 0

    cdef int multiply(self, Matrix term, Py_ssize_t panel) except -1:
        """Subtract this rank's columns of E times the matching rows of a panel of G from `term`."""
        cdef Matrix e = rows_from(self.local, self.rows.before(self.retired))
        if panel >= self.panels:
            return 0
        cdef Matrix retired_rows = columns_of(self.rows_matching_e(panel), 0, self.width_of(panel))
        term, e = columns_of(term, 0, retired_rows.columns), columns_of(e, 0, retired_rows.rows)
        self.multiplier.start(term, e, retired_rows, False)
        return self.multiplier.finish(self.progress)

    cdef int encode_onto_spares(self, object along_row) except -1:
        """Give each spare its weighted sum of the totals. The compute ranks do not wait."""
        cdef Py_ssize_t spare, root
        cdef Slot slot = self.checksum_term
        cdef Matrix total = self.in_use(self.total), term = self.in_use(slot)
        for spare in range(len(self.weights)):
            root = self.columns.processes + spare
            slot.transfers.complete()
            zero_block(term)
            if not self.is_spare:
                add_block(term, self.weights[spare, self.columns.process], total)
            slot.transfers.add_up(along_row, total if along_row.rank == root else term, root)
        return slot.transfers.complete() if self.is_spare else 0

    cdef Matrix gathered_from(self, Py_ssize_t process_row, Py_ssize_t panel) noexcept:
        """Return the place of the retired rows of one panel that a process row contributes."""
        cdef Py_ssize_t first = self.firsts[process_row]
        cdef Py_ssize_t count = (self.firsts[process_row + 1] - first) // self.panels
        return rows_of(self.gathered_rows.room, first + panel * count, first + (panel + 1) * count)

    cdef Matrix rows_matching_e(self, Py_ssize_t panel) noexcept:
        """Return a panel's gathered rows in the order of this rank's columns of E."""
        cdef Py_ssize_t own = self.columns.process, block = self.block, group, i
        cdef Matrix ordered = rows_of(self.ordered_rows.room, 0, self.columns.before(self.retired))
        cdef Matrix source
        if self.cycle == self.columns.processes:  # They all come from one process row.
            return self.gathered_from(own % self.rows.processes, panel)
        for group in range(ordered.rows // block):
            i = group * self.columns.processes + own
            source = self.gathered_from(i % self.rows.processes, panel)
            copy_block(
                rows_of(ordered, group * block, (group + 1) * block),
                rows_from(source, i // self.cycle * block),
            )
        return ordered

    cdef Matrix in_use(self, Slot slot) noexcept:
        """Return as many rows of a slot as this rank has not yet retired."""
        return rows_of(slot.room, 0, self.rows.count - self.rows.before(self.retired))

    cdef Py_ssize_t width_of(self, Py_ssize_t panel) noexcept:
        """Return the width of a process column's panel in G, which is 0 beyond the matrix."""
        return max(0, min(self.block, self.size - self.retired - panel * self.block))

    cpdef progress(self):
        cdef Slot slot
        for slot in self.slots:
            if slot.transfers.progress():
                return

    def drain(self):
        cdef Slot slot
        for slot in self.slots:
            slot.transfers.complete()
        self.retired = 0

    def wipe(self):
        cdef Slot slot
        for slot in self.slots:
            poison(slot.array)
