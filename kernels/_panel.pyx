"""Recursive LU of a tall panel with partial pivoting, on one rank.

The panel is stored by rows, which suits the update. The pivot search needs columns, so it works on
transposed copies of narrow strips, which fit in the cache. Subclasses in solvers/elimination share
a panel among the ranks of a process column.
"""

from libc.stdint cimport int64_t

import numpy as np

from solvemeter.kernels.arrays import allocate_matrix

from ._matrix cimport (
    Matrix, address_of, columns_from, columns_of, entry, matrix_of, rounded_up, rows_from, rows_of,
    set_entry, square_of,
)
from ._products cimport Multiplier
from ._rows cimport copy_transposed, swap_two_rows
from ._small cimport eliminate_transposed, index_of_largest, subtract_small

cdef enum:
    LEAF_WIDTH = 4

STRIP_WIDTH = 32


cdef class PanelFactorer:
    """The LU of panels with up to `max_rows` rows, with its scratch space."""

    def __init__(self, Py_ssize_t max_rows, dtype, Multiplier multiplier):
        self.multiplier, self.strip_width = multiplier, STRIP_WIDTH
        self.scratch = allocate_matrix(self.strip_width, max_rows, dtype)
        self.room = matrix_of(self.scratch)

    cdef int factor(
        self, Matrix panel, Py_ssize_t candidates, Py_ssize_t first_row, int64_t *pivots
    ) except -1 nogil:
        """Overwrite a panel with its LU factors. A zero pivot stays in U₁₁, as in LAPACK.

        Only the first `candidates` rows may become pivots. Row i is swapped with the row whose
        global index is `pivots[i]`, where row 0 has the index `first_row`.
        """
        self.select(panel, candidates, first_row, pivots)
        return self.factor_columns(0, panel.columns)

    cdef void select(
        self, Matrix panel, Py_ssize_t candidates, Py_ssize_t first_row, int64_t *pivots
    ) noexcept nogil:
        self.panel, self.candidates = panel, candidates
        self.first_row, self.pivots = first_row, pivots

    def factor_array(self, panel):
        """Overwrite a NumPy array with its LU factors, and return its pivot rows."""
        if not panel.shape[1] <= len(panel) <= self.room.columns:
            raise ValueError("the panel has too few or too many rows")
        pivots = np.zeros(panel.shape[1], np.int64)
        self.factor(matrix_of(panel), len(panel), 0, <int64_t *> address_of(pivots))
        return pivots

    cdef int factor_columns(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        """Factor some of the panel's columns, which have the updates from the earlier ones."""
        if stop - start <= self.strip_width:
            return self.factor_strip(start, stop)
        cdef Py_ssize_t middle = start + rounded_up((stop - start + 1) // 2, self.strip_width)
        cdef Matrix below = rows_from(self.panel, middle)
        cdef Matrix a12 = columns_of(rows_of(self.panel, start, middle), middle, stop)
        self.factor_columns(start, middle)
        self.multiplier.solve_unit_lower(square_of(self.panel, start, middle), a12)
        self.multiplier.subtract(
            columns_of(below, middle, stop), columns_of(below, start, middle), a12
        )
        return self.factor_columns(middle, stop)

    cdef int factor_strip(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        """Factor a strip of columns, and apply its interchanges to the panel's whole rows."""
        cdef Matrix columns = columns_of(rows_from(self.panel, start), start, stop)
        self.first = start
        copy_transposed(self.empty_strip(stop - start, columns.rows), columns)
        self.eliminate(0, stop - start)
        copy_transposed(columns, self.strip)
        return 0

    cdef Matrix empty_strip(self, Py_ssize_t width, Py_ssize_t rows) noexcept nogil:
        """Make `strip` the room for the transpose of a strip of this shape, and return it."""
        self.strip = columns_of(rows_of(self.room, 0, width), 0, rows)
        return self.strip

    cdef int eliminate(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        """Factor some of the strip's columns, which have the updates from the earlier ones.

        The strip is transposed, so that its column j is the row j of `strip`.
        """
        cdef Matrix strip = self.strip
        cdef Py_ssize_t j, middle = start + rounded_up((stop - start) // 2, LEAF_WIDTH)
        if stop - start <= LEAF_WIDTH:
            for j in range(start, stop):
                self.choose_pivot(j)
                eliminate_transposed(columns_from(rows_of(strip, j, stop), j))
            return 0
        cdef Matrix left = rows_of(strip, start, middle), right = rows_of(strip, middle, stop)
        self.eliminate(start, middle)
        divide_by_unit_upper(columns_of(right, start, middle), columns_of(left, start, middle))
        subtract_small(
            columns_from(right, middle), columns_of(right, start, middle),
            columns_from(left, middle),
        )
        return self.eliminate(middle, stop)

    cdef int choose_pivot(self, Py_ssize_t j) except -1 nogil:
        """Bring the largest entry of the strip's column j to its row j."""
        cdef Py_ssize_t row = self.largest_in_column(j, j, self.candidates - self.first)
        self.pivots[self.first + j] = self.first_row + self.first + row
        self.swap_rows(j, row)
        return 0

    cdef Py_ssize_t largest_in_column(
        self, Py_ssize_t j, Py_ssize_t start, Py_ssize_t stop
    ) noexcept nogil:
        """Return which of the strip's rows from `start` to `stop` is the largest in column j."""
        return start + index_of_largest(columns_of(rows_from(self.strip, j), start, stop))

    cdef void swap_in_strip(self, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
        cdef Py_ssize_t column
        cdef double held
        for column in range(self.strip.rows):
            held = entry(self.strip, column, i)
            set_entry(self.strip, column, i, entry(self.strip, column, j))
            set_entry(self.strip, column, j, held)

    cdef void swap_rows(self, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
        """Swap two rows of the strip, and the same rows of the panel."""
        self.swap_in_strip(i, j)
        swap_two_rows(self.panel, self.first + i, self.first + j)


cdef void divide_by_unit_upper(Matrix b, Matrix upper) noexcept nogil:
    """Overwrite b with b·U⁻¹, for the unit upper triangle U of `upper`, of whole leaves."""
    cdef Py_ssize_t leaf, start, j
    for leaf in range(b.columns // LEAF_WIDTH):
        start = leaf * LEAF_WIDTH
        subtract_small(
            columns_of(b, start, start + LEAF_WIDTH), columns_of(b, 0, start),
            columns_of(rows_of(upper, 0, start), start, start + LEAF_WIDTH),
        )
        for j in range(start + 1, start + LEAF_WIDTH):
            subtract_small(
                columns_of(b, j, j + 1), columns_of(b, start, j),
                columns_of(rows_of(upper, start, j), j, j + 1),
            )
