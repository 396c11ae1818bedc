"""The application of a panel's row interchanges to the matrix, in one exchange per step.

`fetch` communicates and leaves the matrix alone; `apply` changes the matrix and does not
communicate. A rank that dies in between therefore leaves no half-swapped rows behind.

The top block is the rows of the panel's diagonal block. The pivot rows rise to it, and the rows
that they displace sink to the vacated places.
"""

from libc.stdint cimport int64_t

from solvemeter.kernels._matrix cimport (
    CACHE_LINE_BYTES, Matrix, address_of, columns_from, columns_of, dense_matrix, quotient_up,
    row_at, rows_of,
)
from solvemeter.kernels._rows cimport copy_rows, put_in_order, swap_in_turn
from solvemeter.kernels._team cimport Team
from solvemeter.solvers.distribution.transfers cimport Tag, Transfers, gather_to_all
from solvemeter.solvers.elimination.panel cimport Panel

import numpy as np

from solvemeter.kernels.arrays import allocate_bytes, poison

cdef enum:
    # Threads share local swaps in pieces of about this many entries of the top block.
    PIECE_ENTRIES = 131_072


cdef struct SwapJob:
    Matrix swapped
    Py_ssize_t first_row, count, piece_columns
    int64_t *partners


cdef class Swaps:
    """Row interchanges on a grid with one process row, which need no communication."""

    def __init__(self, matrix, Team team):
        self.rows, self.team = matrix.rows, team

    cdef int fetch(self, object comm, Panel panel, Matrix swapped, Py_ssize_t shared) except -1:
        """Exchange the rows that a panel's interchanges move in the local columns `swapped`.

        Collective over `comm`, the process column. The rows stay in buffers until `apply`.
        """
        self.swapped, self.shared = swapped, shared
        return 0

    cdef Matrix apply(self, Panel panel) noexcept nogil:
        """Interchange the rows, and return the first `shared` columns of the pivot rows.

        The result is a view of the matrix in the process row that owns the top block, and
        elsewhere of a buffer that later calls overwrite.
        """
        cdef Py_ssize_t count = panel.stop - panel.start, columns = self.swapped.columns
        cdef SwapJob job = SwapJob(self.swapped, panel.start, count, columns, panel.pivot_rows)
        if self.team.threads > 1:
            job.piece_columns = quotient_up(PIECE_ENTRIES, count)
        self.team.run(swap_piece, &job, quotient_up(columns, job.piece_columns) if columns else 0)
        return columns_of(rows_of(self.swapped, panel.start, panel.stop), 0, self.shared)

    cdef bint is_sliced(self) noexcept:
        """Return whether `apply` gave this rank only a slice of the pivot rows."""
        return False

    cdef Matrix join_slices(self, object comm, Panel panel) except *:
        """Return all slices of the pivot rows side by side. Collective over the process column."""
        raise NotImplementedError

    def wipe(self):
        pass


cdef void swap_piece(void *address, Py_ssize_t piece, int _thread) noexcept nogil:
    cdef SwapJob *job = <SwapJob *> address
    cdef Py_ssize_t left = piece * job.piece_columns
    cdef Py_ssize_t right = min(left + job.piece_columns, job.swapped.columns)
    swap_in_turn(columns_of(job.swapped, left, right), job.first_row, job.partners, job.count)


cdef class DistributedSwaps(Swaps):
    """Row interchanges on a grid with several process rows.

    The shared columns of the pivot rows go to every process row, in one collective operation.
    Meanwhile, all else travels only between the top block's owner and the other row's owner.
    """

    def __init__(self, matrix, Team team):
        super().__init__(matrix, team)
        block, length, dtype = matrix.plan.block, matrix.columns.count, matrix.plan.dtype
        row_bytes = length * dtype.itemsize + 3 * CACHE_LINE_BYTES * self.rows.processes
        self.arrays = [allocate_bytes(block * row_bytes) for _ in range(2)]
        self.rising_data, self.sinking_data = address_of(self.arrays[0]), address_of(self.arrays[1])
        self.transfers = Transfers(self.arrays)
        self.index_arrays = []
        self.rising, self.sinking = self.allocate_moves(), self.allocate_moves()
        self.scratch = <int64_t *> self.allocate_indices(4 * block)

    cdef void *allocate_indices(self, Py_ssize_t count) except NULL:
        self.index_arrays.append(array := np.zeros(count, np.int64))
        return address_of(array)

    cdef Moves allocate_moves(self) except *:
        cdef int64_t *rows = <int64_t *> self.allocate_indices(2 * self.rows.block)
        cdef Py_ssize_t *firsts = <Py_ssize_t *> self.allocate_indices(self.rows.processes + 1)
        return Moves(0, firsts, rows, rows + self.rows.block)

    cdef int fetch(self, object comm, Panel panel, Matrix swapped, Py_ssize_t shared) except -1:
        cdef Py_ssize_t own = self.rows.process, root = self.rows.owner(panel.start), other
        cdef Py_ssize_t count = panel.stop - panel.start, entry_bytes = swapped.entry_bytes
        cdef Moves *rising = &self.rising
        cdef Moves *sinking = &self.sinking
        cdef Matrix top, others
        self.swapped, self.shared = swapped, shared
        self.plan_moves(panel)
        self.rising_shared = padded_rows(self.rising_data, count, shared, entry_bytes)
        self.rising_others = dense_matrix(
            row_at(self.rising_shared, count), count, swapped.columns - shared, entry_bytes
        )
        self.sinking_rows = dense_matrix(
            self.sinking_data, sinking.count, swapped.columns, entry_bytes
        )
        with nogil:
            others = share_of(self.rising_others, rising, own)
            pack_own(others, rising, own, columns_from(swapped, shared))
            if own == root:
                top = self.top_of(panel)
                copy_rows(self.sinking_rows, NULL, top, sinking.in_top, sinking.count)

        for other in range(self.rows.processes):
            if own == root != other:
                self.transfers.receive(
                    comm, share_of(self.rising_others, rising, other), other, Tag.RISING_ROWS
                )
                self.transfers.send(
                    comm, share_of(self.sinking_rows, sinking, other), other, Tag.SINKING_ROWS
                )
        if own != root:
            self.transfers.receive(
                comm, share_of(self.sinking_rows, sinking, own), root, Tag.SINKING_ROWS
            )
            self.transfers.send(
                comm, share_of(self.rising_others, rising, own), root, Tag.RISING_ROWS
            )
        self.fetch_shared(comm)
        return self.transfers.complete()

    cdef int fetch_shared(self, object comm) except -1:
        """Exchange the shared columns of the pivot rows."""
        cdef Matrix own = share_of(self.rising_shared, &self.rising, self.rows.process)
        with nogil:
            pack_own(own, &self.rising, self.rows.process, self.swapped)
        return gather_to_all(comm, self.rising_shared, self.rising.firsts)

    cdef Matrix apply(self, Panel panel) noexcept nogil:
        cdef Py_ssize_t own = self.rows.process, count = self.rising.count
        cdef Matrix sunk = share_of(self.sinking_rows, &self.sinking, own)
        cdef Matrix others = columns_from(self.top_of(panel), self.shared)
        copy_rows(
            self.swapped, self.sinking.elsewhere + self.sinking.firsts[own], sunk, NULL, sunk.rows
        )
        if self.rows.owns(panel.start):
            copy_rows(others, self.rising.in_top, self.rising_others, NULL, count)
        return self.place_shared(panel)

    cdef Matrix place_shared(self, Panel panel) noexcept nogil:
        """Put the shared columns of the pivot rows in the order of the top block."""
        cdef Matrix shared = columns_of(self.top_of(panel), 0, self.shared)
        if not self.rows.owns(panel.start):
            put_in_order(self.rising_shared, self.rising.in_top)
            return self.rising_shared
        copy_rows(shared, self.rising.in_top, self.rising_shared, NULL, self.rising.count)
        return shared

    cdef void plan_moves(self, Panel panel) noexcept nogil:
        """Find the net effect of a panel's interchanges, as the moves `rising` and `sinking`."""
        cdef Py_ssize_t count = panel.stop - panel.start, vacancies = 0, i, k
        # Each row of the top block, and each vacated row, has the row whose entries are now in it.
        cdef int64_t *in_top = self.scratch
        cdef int64_t *vacated = in_top + count
        cdef int64_t *in_vacated = vacated + count
        cdef int64_t *places = in_vacated + count
        cdef int64_t *partner
        for i in range(count):
            places[i], in_top[i] = i, panel.start + i
        for i in range(count):
            if panel.pivot_rows[i] < panel.stop:
                partner = &in_top[panel.pivot_rows[i] - panel.start]
            else:
                k, vacated[vacancies] = 0, panel.pivot_rows[i]
                while vacated[k] != panel.pivot_rows[i]:
                    k += 1
                if k == vacancies:
                    in_vacated[k] = vacated[k]
                    vacancies += 1
                partner = &in_vacated[k]
            in_top[i], partner[0] = partner[0], in_top[i]
        for k in range(vacancies):
            in_vacated[k] -= panel.start
        self.group_by_owner(&self.rising, count, places, in_top)
        self.group_by_owner(&self.sinking, vacancies, in_vacated, vacated)

    cdef void group_by_owner(
        self, Moves *moves, Py_ssize_t count, const int64_t *in_top, const int64_t *elsewhere
    ) noexcept nogil:
        """Sort pairs of a place in the top block and a global row by the owner of that row."""
        cdef Py_ssize_t i, owner, slot, processes = self.rows.processes
        moves.count = count
        for owner in range(processes + 1):
            moves.firsts[owner] = 0
        for i in range(count):
            moves.firsts[self.rows.owner(elsewhere[i])] += 1
        for owner in range(processes):
            moves.firsts[owner + 1] += moves.firsts[owner]
        for i in reversed(range(count)):
            owner = self.rows.owner(elsewhere[i])
            slot = moves.firsts[owner] = moves.firsts[owner] - 1
            moves.in_top[slot], moves.elsewhere[slot] = in_top[i], self.rows.before(elsewhere[i])

    cdef Matrix top_of(self, Panel panel) noexcept nogil:
        return rows_of(self.swapped, self.rows.before(panel.start), self.rows.before(panel.stop))

    def wipe(self):
        poison(*self.arrays)


cdef inline Matrix share_of(Matrix buffer, Moves *moves, Py_ssize_t process) noexcept nogil:
    """Return the rows of a message buffer that come from or go to one process row."""
    return rows_of(buffer, moves.firsts[process], moves.firsts[process + 1])


cdef void pack_own(Matrix target, Moves *moves, Py_ssize_t own, Matrix local) noexcept nogil:
    """Fill `target` with the leading columns of the local rows that are to move."""
    copy_rows(target, NULL, local, moves.elsewhere + moves.firsts[own], target.rows)


cdef Matrix padded_rows(
    char *data, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t entry_bytes
) noexcept nogil:
    """View a buffer as rows of an odd number of cache lines, which suits the triangular solve."""
    cdef Matrix view = dense_matrix(data, rows, columns, entry_bytes)
    if columns:
        view.stride = (quotient_up(view.stride, CACHE_LINE_BYTES) | 1) * CACHE_LINE_BYTES
    return view
