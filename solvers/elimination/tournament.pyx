"""Tournament pivoting, which chooses a whole strip's pivots in one exchange.

This is the pivoting of CALU (Grigori, Demmel and Xiang, doi:10.1137/100788926). Each rank finds its
best rows by partial pivoting on a copy of them, and offers the rows as they were. The offers meet
in a tree of further such contests. Its root broadcasts the winners with their factors, and the
other rows are then eliminated without pivoting. `pivoting.pyx` describes the shared panel.

The multipliers can exceed 1. If one exceeds `MAX_MULTIPLIER`, the factors are discarded, so that
the elimination is at least as stable as threshold pivoting.
"""

from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport fabs
from libc.stdint cimport int64_t
from libc.string cimport memset

from solvemeter.kernels._matrix cimport (
    Matrix, address_of, columns_from, columns_of, dense_matrix, entry, row_at, rows_from, rows_of,
)
from solvemeter.kernels._products cimport Multiplier
from solvemeter.kernels._rows cimport copy_block, copy_rows, copy_transposed
from solvemeter.kernels._small cimport is_within, substitute_small
from solvemeter.solvers.distribution.layout cimport Axis
from solvemeter.solvers.distribution.transfers cimport Tag, Transfers, broadcast, whole_buffer
from solvemeter.solvers.elimination.pivoting cimport SharedFactorer, index_of_offer

import numpy as np

from solvemeter.kernels._panel import STRIP_WIDTH
from solvemeter.solvers.distribution.mpi import MPI

cdef enum:
    MAX_FAN_IN = 8
    # On random matrices, the largest multiplier of a whole elimination is about 3.
    MAX_MULTIPLIER = 8


cdef Py_ssize_t count_rounds(Py_ssize_t ranks) noexcept:
    """Return the height of the tree of contests among this many ranks."""
    cdef Py_ssize_t rounds = 1, reached = MAX_FAN_IN
    while reached < ranks:
        rounds, reached = rounds + 1, reached * MAX_FAN_IN
    return rounds


cdef class Tournament(SharedFactorer):
    """The LU of a process column's panels with tournament pivoting."""

    def __init__(self, Axis rows, dtype, Multiplier multiplier):
        # A contest has the offers of as few ranks as will do for the tree's height.
        rounds = count_rounds(rows.processes)
        self.fan_in = min([k for k in range(2, MAX_FAN_IN + 1) if k**rounds >= rows.processes])
        # The buffer holds the offers of one contest, the winners, and the top block.
        offers = (self.fan_in + 1) * STRIP_WIDTH + rows.block
        super().__init__(rows, dtype, multiplier, offers)
        self.transfers = Transfers(self.buffer)
        self.order_array = np.zeros(self.room.columns, np.int64)
        self.order = <int64_t *> address_of(self.order_array)

    cdef int share_and_factor(self) except -1:
        self.has_doubts = False
        with nogil:
            self.factor_columns(0, self.panel.columns)
        doubts = whole_buffer(dense_matrix(<char *> &self.has_doubts, 1, 1, sizeof(int)))
        self.comm.Allreduce(MPI.IN_PLACE, doubts, MPI.BOR)
        return not self.has_doubts

    cdef int factor_strip(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        cdef Py_ssize_t width = stop - start, contestants = self.fan_in * width
        # The top block travels with the first strip's winners.
        cdef Matrix top = rows_of(self.panel, 0, 0 if start else self.panel.columns)
        cdef Matrix buffer = self.offers(contestants + width + top.rows)
        cdef Matrix offers = rows_of(buffer, 0, contestants)
        cdef Matrix result = rows_from(buffer, contestants), winners = rows_of(result, 0, width)

        self.offer_own_rows(rows_of(offers, 0, width), start, stop)
        if self.has_top:
            copy_block(rows_from(result, width), top)
        with gil:
            self.play_rounds(offers, winners, start, stop)
            broadcast(self.comm, result, self.top_owner)
        if not self.has_top:
            copy_block(top, rows_from(result, width))
        if not (self.swap_with_winners(winners, start) and self.divide_by_u11(start, stop)):
            self.has_doubts = True
        return 0

    cdef int hold_contest(self, Matrix rows, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        """Factor some columns of `rows` in `strip`, and list the pivot rows first in `order`."""
        cdef Py_ssize_t i
        for i in range(rows.rows):
            self.order[i] = i
        copy_transposed(self.empty_strip(stop - start, rows.rows), columns_of(rows, start, stop))
        return self.eliminate(0, stop - start) if rows.rows >= stop - start else 0

    cdef int choose_pivot(self, Py_ssize_t j) except -1 nogil:
        cdef Py_ssize_t row = self.largest_in_column(j, j, self.strip.columns)
        self.swap_in_strip(j, row)
        self.order[j], self.order[row] = self.order[row], self.order[j]
        return 0

    cdef int offer_own_rows(self, Matrix offers, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        """Fill `offers` with this rank's best rows. If it has too few, the rest are empty."""
        cdef Py_ssize_t first = start if self.has_top else self.panel.columns, i
        cdef Matrix own = rows_of(self.panel, first, self.candidates)
        cdef Py_ssize_t count = min(own.rows, offers.rows)
        self.hold_contest(own, start, stop)
        copy_rows(offers, NULL, own, self.order, count)
        memset(row_at(offers, count), 0, (offers.rows - count) * offers.stride)
        for i in range(count):
            index_of_offer(offers, i)[0] = self.global_row(first + self.order[i])
        for i in range(count, offers.rows):
            index_of_offer(offers, i)[0] = -1
        return 0

    cdef int play_rounds(
        self, Matrix offers, Matrix winners, Py_ssize_t start, Py_ssize_t stop
    ) except -1:
        """Pass the best offers up the tree, whose root ends with the `winners` and their factors.

        This rank's offers are the first rows of `offers`. The owner of the top block is the root.
        """
        cdef Py_ssize_t ranks = self.rows.processes, width = winners.rows, distance = 1, count, i
        cdef Py_ssize_t place = (self.rows.process - self.top_owner + ranks) % ranks
        cdef Matrix best = rows_of(offers, 0, width)
        while distance < ranks and place % (distance * self.fan_in) == 0:
            count = min(self.fan_in, (ranks - place - 1) // distance + 1)
            for i in range(1, count):
                self.transfers.receive(
                    self.comm, rows_of(offers, i * width, (i + 1) * width),
                    (self.rows.process + i * distance) % ranks, Tag.CANDIDATES,
                )
            self.transfers.complete()
            self.hold_contest(rows_of(offers, 0, count * width), start, stop)
            copy_rows(with_indices(winners), NULL, with_indices(offers), self.order, width)
            copy_block(with_indices(best), with_indices(winners))
            distance *= self.fan_in
        if place:
            place -= place % (distance * self.fan_in)
            self.transfers.send(self.comm, best, (place + self.top_owner) % ranks, Tag.CANDIDATES)
            return self.transfers.complete()
        copy_transposed(columns_of(winners, start, stop), columns_of(self.strip, 0, width))
        return 0

    cdef bint swap_with_winners(self, Matrix winners, Py_ssize_t start) noexcept nogil:
        """Bring the winners to the rows from `start` on, as a sequence of interchanges.

        Return False if they are not distinct candidates, as after a death or with NaN in the panel.
        """
        cdef Py_ssize_t row, vacated
        cdef int64_t index, displaced_to
        for row in range(start, start + winners.rows):
            index = index_of_offer(winners, row - start)[0]
            if index < self.first_row + start:
                return False
            while index < self.first_row + row:  # An earlier interchange has moved this winner.
                displaced_to = self.pivots[index - self.first_row]
                if displaced_to <= index:
                    return False
                index = displaced_to
            self.pivots[row] = index
            vacated = self.row_in_panel(index)
            if vacated > row:
                copy_block(
                    rows_of(self.panel, vacated, vacated + 1), rows_of(self.panel, row, row + 1)
                )
        copy_block(rows_of(self.panel, start, start + winners.rows), winners)
        return True

    cdef bint divide_by_u11(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        """Compute the strip's L₂₁ = A₂₁·U₁₁⁻¹, and return whether its multipliers are small."""
        cdef Matrix columns = columns_of(rows_from(self.panel, start), start, stop)
        cdef Py_ssize_t width = stop - start, j
        for j in range(width):  # The reciprocal of a pivot must not overflow.
            if fabs(entry(columns, j, j)) < (FLT_MIN if columns.entry_bytes == 4 else DBL_MIN):
                return False
        cdef Matrix strip = self.empty_strip(width, columns.rows)
        copy_transposed(strip, columns)
        substitute_small(columns_of(strip, 0, width), columns_from(strip, width), False)
        copy_transposed(rows_from(columns, width), columns_from(strip, width))
        return is_within(columns_of(strip, width, self.candidates - start), MAX_MULTIPLIER)


cdef inline Matrix with_indices(Matrix offers) noexcept nogil:
    """Widen a view of some offers' entries, so that a copy takes their indices along."""
    offers.columns = offers.stride // offers.entry_bytes
    return offers
