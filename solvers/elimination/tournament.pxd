from libc.stdint cimport int64_t

from solvemeter.kernels._matrix cimport Matrix
from solvemeter.solvers.distribution.transfers cimport Transfers
from solvemeter.solvers.elimination.pivoting cimport SharedFactorer


cdef class Tournament(SharedFactorer):
    cdef Py_ssize_t fan_in
    cdef Transfers transfers
    # The rows of the latest contest, in the order of its pivots.
    cdef int64_t *order
    cdef object order_array
    cdef int has_doubts

    cdef int hold_contest(self, Matrix rows, Py_ssize_t start, Py_ssize_t stop) except -1 nogil
    cdef int offer_own_rows(self, Matrix offers, Py_ssize_t start, Py_ssize_t stop) except -1 nogil
    cdef int play_rounds(
        self, Matrix offers, Matrix winners, Py_ssize_t start, Py_ssize_t stop
    ) except -1
    cdef bint swap_with_winners(self, Matrix winners, Py_ssize_t start) noexcept nogil
    cdef bint divide_by_u11(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
