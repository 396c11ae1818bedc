cimport cython

from solvemeter.kernels._matrix cimport Matrix
from solvemeter.kernels._products cimport Multiplier
from solvemeter.solvers.distribution.layout cimport Axis
from solvemeter.solvers.distribution.transfers cimport Transfers


@cython.final
cdef class Slot:
    cdef object array
    cdef Matrix room
    cdef Transfers transfers
    cdef bint is_awaited


@cython.final
cdef class CatchUp:
    cdef Matrix local
    cdef Axis rows, columns
    cdef Py_ssize_t size, block, cycle
    cdef bint is_spare
    cdef Multiplier multiplier
    cdef object weights, index_array
    cdef Slot outgoing_rows, gathered_rows, ordered_rows, total, checksum_term
    cdef list outgoing_terms, arriving_terms, slots
    # The number of retired rows, once their exchange has started, and of panels in the group.
    cdef Py_ssize_t retired, panels
    # The gathered rows of process row p start at firsts[p].
    cdef Py_ssize_t *firsts

    cdef int send_retired_rows(self, object along_row, Py_ssize_t retired) except -1
    cdef Matrix negated_product(self, object grid, Py_ssize_t retired) except *
    cdef int exchange_terms(self, object along_row, Py_ssize_t shift) except -1
    cdef int add_arriving_term(self, Slot slot) except -1
    cdef int multiply(self, Matrix term, Py_ssize_t panel) except -1
    cdef int encode_onto_spares(self, object along_row) except -1
    cdef Matrix gathered_from(self, Py_ssize_t process_row, Py_ssize_t panel) noexcept
    cdef Matrix rows_matching_e(self, Py_ssize_t panel) noexcept
    cdef Matrix in_use(self, Slot slot) noexcept
    cdef Py_ssize_t width_of(self, Py_ssize_t panel) noexcept
    cpdef progress(self)
