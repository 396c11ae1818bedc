from libc.stdint cimport int64_t

from solvemeter.kernels._matrix cimport Matrix
from solvemeter.kernels._team cimport Team
from solvemeter.solvers.distribution.layout cimport Axis
from solvemeter.solvers.distribution.transfers cimport Transfers
from solvemeter.solvers.elimination.panel cimport Panel


cdef class Swaps:
    cdef Axis rows
    cdef Team team
    # The local columns that are swapped. Every process row needs the first `shared` of them.
    cdef Matrix swapped
    cdef Py_ssize_t shared

    cdef int fetch(self, object comm, Panel panel, Matrix swapped, Py_ssize_t shared) except -1
    cdef Matrix apply(self, Panel panel) noexcept nogil
    cdef bint is_sliced(self) noexcept
    cdef Matrix join_slices(self, object comm, Panel panel) except *


cdef struct Moves:
    # The `count` rows of one message buffer, grouped by process row: those of process row p are
    # from firsts[p] on. Each has its place in the top block, and the other end of its move. That
    # is a local row if this rank owns it, and is otherwise meaningless.
    Py_ssize_t count
    Py_ssize_t *firsts
    int64_t *in_top
    int64_t *elsewhere


cdef class DistributedSwaps(Swaps):
    cdef list arrays
    cdef Transfers transfers
    cdef Moves rising, sinking
    cdef list index_arrays
    cdef int64_t *scratch
    cdef char *rising_data
    cdef char *sinking_data
    cdef Matrix rising_shared, rising_others, sinking_rows

    cdef void *allocate_indices(self, Py_ssize_t count) except NULL
    cdef Moves allocate_moves(self) except *
    cdef int fetch_shared(self, object comm) except -1
    cdef Matrix place_shared(self, Panel panel) noexcept nogil
    cdef void plan_moves(self, Panel panel) noexcept nogil
    cdef void group_by_owner(
        self, Moves *moves, Py_ssize_t count, const int64_t *in_top, const int64_t *elsewhere
    ) noexcept nogil
    cdef Matrix top_of(self, Panel panel) noexcept nogil


cdef void pack_own(Matrix target, Moves *moves, Py_ssize_t own, Matrix local) noexcept nogil
cdef Matrix padded_rows(
    char *data, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t entry_bytes
) noexcept nogil
