"""The factorisation of a panel that the ranks of a process column share, with partial pivoting.

Every rank of the process column holds the same square top block, above its own rows:

    top         width × width     becomes L₁₁ and U₁₁
    own rows    any × width       become this rank's part of L₂₁

The ranks therefore run the same serial algorithm, and communicate only to choose the pivots. They
do so by offering rows to each other. `tournament.pyx` has another way to choose them.
"""

from libc.math cimport fabs
from libc.stdint cimport int64_t

from solvemeter.kernels._matrix cimport Matrix, address_of, columns_of, entry, rows_of
from solvemeter.kernels._panel cimport PanelFactorer
from solvemeter.kernels._products cimport Multiplier
from solvemeter.kernels._rows cimport copy_block, copy_transposed
from solvemeter.solvers.distribution.layout cimport Axis
from solvemeter.solvers.distribution.transfers cimport broadcast, whole_buffer

from solvemeter.kernels.arrays import allocate_bytes
from solvemeter.solvers.distribution.mpi import MPI


cdef class SharedFactorer(PanelFactorer):
    """The LU of a process column's panels with partial pivoting, in one Allgather for each column.

    `rows` is the axis of the matrix's rows. `buffer` has room for `offers` rows, and by default
    for one from each rank.
    """

    def __init__(self, Axis rows, dtype, Multiplier multiplier, Py_ssize_t offers=0):
        offers = offers or rows.processes
        super().__init__(max(rows.block + rows.count, offers), dtype, multiplier)
        self.rows = rows
        self.buffer = allocate_bytes(offers * offer_bytes(rows.block, dtype.itemsize))
        self.buffer_data = address_of(self.buffer)

    cdef int factor_shared(
        self, object comm, Matrix panel, Py_ssize_t candidates, Py_ssize_t first_row,
        int64_t *pivots,
    ) except -1:
        """Factor a panel as `factor` does, and return whether its factors can be used.

        Only the owner of the top block has filled it in. Collective over `comm`, the process
        column.
        """
        self.comm, self.top_owner = comm, self.rows.owner(first_row)
        self.has_top = self.top_owner == self.rows.process
        self.select(panel, candidates, first_row, pivots)
        return self.share_and_factor()

    cdef int share_and_factor(self) except -1:
        broadcast(self.comm, rows_of(self.panel, 0, self.panel.columns), self.top_owner)
        with nogil:
            self.factor_columns(0, self.panel.columns)
        return True

    cdef int choose_pivot(self, Py_ssize_t j) except -1 nogil:
        """Bring the largest entry of the strip's column j, on any rank, to its row j."""
        cdef Matrix offers = self.offers(self.rows.processes)
        cdef Py_ssize_t start = j if self.has_top else self.panel.columns - self.first
        cdef Py_ssize_t stop = self.candidates - self.first, own = self.rows.process, row
        index_of_offer(offers, own)[0] = -1
        if start < stop:
            row = self.largest_in_column(j, start, stop)
            index_of_offer(offers, own)[0] = self.global_row(self.first + row)
            copy_block(rows_of(offers, own, own + 1), self.whole_row(row))
        with gil:
            self.comm.Allgather(MPI.IN_PLACE, whole_buffer(offers))

        cdef Py_ssize_t winner = best_offer(offers, self.first + j)
        self.pivots[self.first + j] = index_of_offer(offers, winner)[0]
        row = self.row_in_panel(self.pivots[self.first + j]) - self.first
        if row >= j:
            self.swap_rows(j, row)
        copy_block(self.whole_row(j), rows_of(offers, winner, winner + 1))
        copy_transposed(columns_of(self.strip, j, j + 1), self.row_of_strip(j))
        return 0

    cdef Matrix whole_row(self, Py_ssize_t row) noexcept nogil:
        """Return the row of the panel that has a row of the strip, brought up to date."""
        copy_transposed(self.row_of_strip(row), columns_of(self.strip, row, row + 1))
        return rows_of(self.panel, self.first + row, self.first + row + 1)

    cdef Matrix row_of_strip(self, Py_ssize_t row) noexcept nogil:
        """Return the place in the panel from which a row of the strip was copied."""
        cdef Matrix whole = rows_of(self.panel, self.first + row, self.first + row + 1)
        return columns_of(whole, self.first, self.first + self.strip.rows)

    cdef Matrix offers(self, Py_ssize_t count) noexcept nogil:
        """View the start of the buffer as the entries of this many offers."""
        cdef Py_ssize_t columns = self.panel.columns, entry_bytes = self.panel.entry_bytes
        return Matrix(
            self.buffer_data, count, columns, offer_bytes(columns, entry_bytes), entry_bytes
        )

    cdef int64_t global_row(self, Py_ssize_t row) noexcept nogil:
        """Return the global index of one of the panel's rows."""
        cdef Py_ssize_t width = self.panel.columns
        if row < width:
            return self.first_row + row
        return self.rows.global_index(self.rows.before(self.first_row + width) + row - width)

    cdef Py_ssize_t row_in_panel(self, int64_t index) noexcept nogil:
        """Return the panel's row with a global index, or -1 if this rank has no such candidate."""
        cdef Py_ssize_t width = self.panel.columns, stop = self.first_row + width
        if index < stop:
            return max(index - self.first_row, -1)
        cdef Py_ssize_t row = width + self.rows.before(index) - self.rows.before(stop)
        return row if self.rows.owns(index) and row < self.candidates else -1


cdef Py_ssize_t best_offer(Matrix offers, Py_ssize_t column) noexcept nogil:
    """Return the offer that is the largest in a column. As in LAPACK, the first row wins a tie."""
    cdef Py_ssize_t offer, best = 0
    cdef int64_t index, best_index
    cdef double size, best_size
    for offer in range(1, offers.rows):
        index, best_index = index_of_offer(offers, offer)[0], index_of_offer(offers, best)[0]
        size, best_size = fabs(entry(offers, offer, column)), fabs(entry(offers, best, column))
        if index >= 0 and (
            best_index < 0 or size > best_size or (size == best_size and index < best_index)
        ):
            best = offer
    return best
