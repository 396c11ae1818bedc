from libc.stdint cimport int64_t

from solvemeter.kernels._matrix cimport Matrix
from solvemeter.kernels._panel cimport PanelFactorer
from solvemeter.solvers.distribution.layout cimport Axis


cdef class SharedFactorer(PanelFactorer):
    cdef Axis rows
    cdef readonly object buffer
    cdef char *buffer_data
    cdef object comm
    cdef bint has_top
    cdef Py_ssize_t top_owner

    cdef int factor_shared(
        self, object comm, Matrix panel, Py_ssize_t candidates, Py_ssize_t first_row,
        int64_t *pivots,
    ) except -1
    cdef int share_and_factor(self) except -1
    cdef Matrix whole_row(self, Py_ssize_t row) noexcept nogil
    cdef Matrix row_of_strip(self, Py_ssize_t row) noexcept nogil
    cdef Matrix offers(self, Py_ssize_t count) noexcept nogil
    cdef int64_t global_row(self, Py_ssize_t row) noexcept nogil
    cdef Py_ssize_t row_in_panel(self, int64_t index) noexcept nogil


cdef inline Py_ssize_t offer_bytes(Py_ssize_t columns, Py_ssize_t entry_bytes) noexcept nogil:
    """Return the size of an offer: a row of a panel, followed by its global index."""
    return (columns * entry_bytes + 15) // 8 * 8


cdef inline int64_t *index_of_offer(Matrix offers, Py_ssize_t offer) noexcept nogil:
    """Return the address of an offer's global row index, which is -1 if the offer is empty."""
    return <int64_t *> (offers.data + (offer + 1) * offers.stride) - 1
