from libc.stdint cimport int64_t

from ._matrix cimport Matrix
from ._products cimport Multiplier


cdef class PanelFactorer:
    cdef readonly object scratch
    cdef Multiplier multiplier
    cdef Py_ssize_t strip_width
    cdef Matrix room

    # The panel that is being factored, and the number of its first rows that may become pivots.
    cdef Matrix panel
    cdef Py_ssize_t candidates
    # Row 0 of the panel has this global index, and `pivots` receives those of the pivot rows.
    cdef Py_ssize_t first_row
    cdef int64_t *pivots

    # The transpose of the strip that is being factored, which starts at panel[first, first].
    cdef Matrix strip
    cdef Py_ssize_t first

    cdef int factor(
        self, Matrix panel, Py_ssize_t candidates, Py_ssize_t first_row, int64_t *pivots
    ) except -1 nogil
    cdef void select(
        self, Matrix panel, Py_ssize_t candidates, Py_ssize_t first_row, int64_t *pivots
    ) noexcept nogil
    cdef int factor_columns(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil
    cdef int factor_strip(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil
    cdef Matrix empty_strip(self, Py_ssize_t width, Py_ssize_t rows) noexcept nogil
    cdef int eliminate(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil
    cdef int choose_pivot(self, Py_ssize_t j) except -1 nogil
    cdef Py_ssize_t largest_in_column(
        self, Py_ssize_t j, Py_ssize_t start, Py_ssize_t stop
    ) noexcept nogil
    cdef void swap_in_strip(self, Py_ssize_t i, Py_ssize_t j) noexcept nogil
    cdef void swap_rows(self, Py_ssize_t i, Py_ssize_t j) noexcept nogil
