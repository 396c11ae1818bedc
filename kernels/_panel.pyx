"""Recursive LU with partial pivoting of a few columns of a panel, on a copy stored by columns.

The interchanges are applied to the panel's whole rows too. `panels.py` explains how several ranks
share a panel.
"""

from cython cimport floating
from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport fabs
from libc.stdint cimport int64_t

from ._blas cimport index_of_largest, scal, subtract_gemm, subtract_gemv, trsm

cdef enum:
    LEAF_WIDTH = 4
    # An offer is one rank's pivot candidate: [its magnitude, its global row, that row's entries].
    OFFER_SIZE = 0
    OFFER_ROW = 1
    OFFER_ENTRIES = 2

OFFER_HEADER = OFFER_ENTRIES


cdef class Pivoting:
    """The inputs and results of the pivot search for one strip of a panel.

    `row_numbers` has the global index of each row that may become a pivot, and those rows come
    first in the strip. `pivots` receives the global indices of the chosen rows.

    With several ranks, each writes its best candidate into its own row of `offers`, and
    `exchange()` must gather those rows on every rank. Exactly one rank has `offers_top`, and also
    searches the top block that all ranks share.
    """

    cdef int64_t[::1] row_numbers, pivots
    cdef double[:, ::1] offers
    cdef object exchange
    cdef Py_ssize_t rank
    cdef bint shared, offers_top

    def __init__(self, row_numbers, pivots, exchange=None, offers=None, rank=0, offers_top=True):
        self.row_numbers, self.pivots = row_numbers, pivots
        self.exchange, self.offers, self.rank = exchange, offers, rank
        self.shared, self.offers_top = exchange is not None, offers_top


cdef struct Shape:
    # The shape of a strip, which starts at the panel's `first_column` and includes `top_rows` rows
    # of the shared top block.
    Py_ssize_t rows, width, leading, first_column, top_rows
    char *panel
    Py_ssize_t panel_width, panel_row_bytes


cdef inline void swap_rows(floating *a, Shape shape, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    cdef floating *upper = <floating *> (shape.panel + i * shape.panel_row_bytes)
    cdef floating *lower = <floating *> (shape.panel + j * shape.panel_row_bytes)
    cdef Py_ssize_t column
    for column in range(shape.panel_width):
        upper[column], lower[column] = lower[column], upper[column]
    for _ in range(shape.width):
        a[i], a[j] = a[j], a[i]
        a += shape.leading


cdef inline void read_row(floating *a, Shape shape, Py_ssize_t i, double *entries) noexcept nogil:
    cdef floating *row = <floating *> (shape.panel + i * shape.panel_row_bytes)
    cdef Py_ssize_t column
    for column in range(shape.panel_width):
        entries[column] = row[column]
    for column in range(shape.width):
        entries[shape.first_column + column] = a[i + column * shape.leading]


cdef inline void write_row(floating *a, Shape shape, Py_ssize_t i, double *entries) noexcept nogil:
    cdef floating *row = <floating *> (shape.panel + i * shape.panel_row_bytes)
    cdef Py_ssize_t column
    for column in range(shape.panel_width):
        row[column] = <floating> entries[column]
    for column in range(shape.width):
        a[i + column * shape.leading] = row[shape.first_column + column]


cdef Py_ssize_t best_offer(Pivoting pivoting) noexcept nogil:
    """Return the rank with the largest pivot candidate. As in LAPACK, the first row wins a tie."""
    cdef Py_ssize_t rank, best = 0
    cdef double size, best_size
    for rank in range(1, pivoting.offers.shape[0]):
        size, best_size = pivoting.offers[rank, OFFER_SIZE], pivoting.offers[best, OFFER_SIZE]
        if best_size < 0 or size > best_size or (
            size == best_size
            and pivoting.offers[rank, OFFER_ROW] < pivoting.offers[best, OFFER_ROW]
        ):
            best = rank
    return best


cdef int choose_pivot(floating *a, Shape shape, Pivoting pivoting, Py_ssize_t j) except -1 nogil:
    """Bring the largest entry of column j, on any rank, to row j."""
    cdef Py_ssize_t first = j if pivoting.offers_top else shape.top_rows
    cdef Py_ssize_t candidates = pivoting.row_numbers.shape[0] - first
    cdef Py_ssize_t own = -1, winner, row_in_top
    cdef double *offer
    if candidates > 0:
        own = first + index_of_largest(candidates, a + first + j * shape.leading)
    if not pivoting.shared:
        pivoting.pivots[j] = pivoting.row_numbers[own]
        swap_rows(a, shape, j, own)
        return 0

    offer = &pivoting.offers[pivoting.rank, 0]
    offer[OFFER_SIZE] = -1
    if own >= 0:
        offer[OFFER_SIZE] = fabs(a[own + j * shape.leading])
        offer[OFFER_ROW] = pivoting.row_numbers[own]
        read_row(a, shape, own, offer + OFFER_ENTRIES)
    with gil:
        pivoting.exchange()

    winner = best_offer(pivoting)
    offer = &pivoting.offers[winner, 0]
    pivoting.pivots[j] = <int64_t> offer[OFFER_ROW]
    row_in_top = pivoting.pivots[j] - pivoting.row_numbers[0]
    # `own` and `row_in_top` pass these tests against 0 unless a rank died during the exchange.
    if winner == pivoting.rank and own >= 0:
        swap_rows(a, shape, j, own)
        return 0
    if 0 <= row_in_top < shape.top_rows:
        swap_rows(a, shape, j, row_in_top)
    write_row(a, shape, j, offer + OFFER_ENTRIES)
    return 0


cdef inline void divide(Py_ssize_t count, floating *x, floating pivot) noexcept nogil:
    cdef Py_ssize_t i
    if fabs(pivot) >= (FLT_MIN if sizeof(floating) == sizeof(float) else DBL_MIN):
        scal(count, <floating> (1 / pivot), x)
    elif pivot != 0:  # Its reciprocal would overflow.
        for i in range(count):
            x[i] /= pivot


cdef int factor_leaf(
    floating *a, Shape shape, Pivoting pivoting, Py_ssize_t start, Py_ssize_t stop
) except -1 nogil:
    """Factor a few columns with the left-looking algorithm, which writes each column once."""
    cdef Py_ssize_t i, j, k
    cdef floating *column
    for j in range(start, stop):
        column = a + j * shape.leading
        for k in range(start, j):
            for i in range(k + 1, j):
                column[i] -= a[i + k * shape.leading] * column[k]
        if j > start:
            subtract_gemv(
                "N", shape.rows - j, j - start, a + j + start * shape.leading, shape.leading,
                column + start, 1, column + j, 1,
            )
        choose_pivot(a, shape, pivoting, j)
        divide(shape.rows - j - 1, column + j + 1, column[j])
    return 0


cdef int factor_columns(
    floating *a, Shape shape, Pivoting pivoting, Py_ssize_t start, Py_ssize_t stop
) except -1 nogil:
    if stop - start <= LEAF_WIDTH:
        return factor_leaf(a, shape, pivoting, start, stop)
    cdef Py_ssize_t left = ((stop - start) // 2 + LEAF_WIDTH - 1) // LEAF_WIDTH * LEAF_WIDTH
    cdef Py_ssize_t middle = start + left, right = stop - middle, leading = shape.leading
    cdef floating *a11 = a + start + start * leading
    cdef floating *a12 = a + start + middle * leading
    factor_columns(a, shape, pivoting, start, middle)
    trsm("L", "L", "N", "U", left, right, a11, leading, a12, leading)
    subtract_gemm(
        "N", "N", shape.rows - middle, right, left,
        a11 + left, leading, a12, leading, a12 + left, leading,
    )
    return factor_columns(a, shape, pivoting, middle, stop)


def factor_strip(floating[:, :] strip, floating[:, :] panel, Py_ssize_t first, Pivoting pivoting):
    """Overwrite `strip` with its LU factors, and apply its row interchanges to `panel` too.

    `strip` is a copy of `panel[first:, first:first + width]` that is stored by columns.
    """
    cdef Py_ssize_t rows = strip.shape[0], width = strip.shape[1], panel_width = panel.shape[1]
    if rows > 1 and strip.strides[0] != sizeof(floating):
        raise ValueError("the strip must be stored by columns")
    if panel_width > 1 and panel.strides[1] != sizeof(floating):
        raise ValueError("the panel must be stored by rows")
    if not 0 <= first <= panel_width - width or panel.shape[0] - first != rows:
        raise ValueError("the strip does not match the panel")
    if not width == pivoting.pivots.shape[0] <= pivoting.row_numbers.shape[0] <= rows:
        raise ValueError("the pivots and row numbers do not match the strip")
    cdef Py_ssize_t leading = strip.strides[1] // sizeof(floating) if width > 1 else rows
    cdef Shape shape = Shape(
        rows, width, leading, first, panel_width - first,
        <char *> &panel[first, 0], panel_width, panel.strides[0],
    )
    with nogil:
        factor_columns(&strip[0, 0], shape, pivoting, 0, width)
