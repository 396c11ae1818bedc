"""Fast copies, swaps and other passes over the rows of matrices, with software prefetching."""

from cython cimport floating
from libc.math cimport fabs
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ._matrix cimport CACHE_LINE_BYTES, Matrix, columns_of, matrix_of, quotient_up, row_at, rows_of
from ._small cimport transpose_small

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void *address, int for_writing, int level) nogil

cdef enum:
    TILE = 16
    ROWS_AHEAD = 4
    ENTRIES_AHEAD = 512
    # The processor's own prefetcher needs about this many bytes to notice a new row.
    PREFETCHED_BYTES = 2048


cdef inline void prefetch_bytes(void *start, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t line
    for line in range(quotient_up(min(count, PREFETCHED_BYTES), CACHE_LINE_BYTES)):
        prefetch(<char *> start + line * CACHE_LINE_BYTES, 0, 2)


cdef inline void prefetch_row(Matrix a, Py_ssize_t i) noexcept nogil:
    prefetch_bytes(row_at(a, min(i, a.rows - 1)), a.columns * a.entry_bytes)


cdef inline void swap_entries(floating *first, floating *second, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(count):
        first[j], second[j] = second[j], first[j]


cdef void swap_two_rows(Matrix a, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    if a.entry_bytes == sizeof(float):
        swap_entries(<float *> row_at(a, i), <float *> row_at(a, j), a.columns)
    else:
        swap_entries(<double *> row_at(a, i), <double *> row_at(a, j), a.columns)


cdef void swap_in_turn(
    Matrix a, Py_ssize_t first_row, const int64_t *partners, Py_ssize_t count
) noexcept nogil:
    """Swap `first_row` with row partners[0], then the next row with row partners[1], and so on."""
    cdef Py_ssize_t i
    for i in range(count if a.columns else 0):
        prefetch_row(a, partners[min(i + 1, count - 1)])
        swap_two_rows(a, first_row + i, partners[i])


cdef void put_in_order(Matrix a, int64_t *places) noexcept nogil:
    """Move each row i to the row `places[i]`, in place. `places` ends as 0, 1, 2, …"""
    cdef Py_ssize_t i, place
    for i in range(a.rows):
        while (place := places[i]) != i:
            prefetch_row(a, places[place])
            swap_two_rows(a, i, place)
            places[i], places[place] = places[place], place


def swap_rows(a, const int64_t[::1] partners, bint backwards=False):
    """Swap row 0 of `a` with row partners[0], then row 1 with row partners[1], and so on.

    `backwards` takes the swaps in the opposite order, which undoes them.
    """
    cdef Matrix matrix = matrix_of(a)
    cdef Py_ssize_t i
    for i in range(partners.shape[0]):
        if not 0 <= partners[i] < matrix.rows:
            raise IndexError(f"row {partners[i]} is outside a matrix of {matrix.rows} rows")
    for i in reversed(range(partners.shape[0])) if backwards else range(partners.shape[0]):
        swap_two_rows(matrix, i, partners[i])


cdef void copy_rows(
    Matrix target, const int64_t *to_rows, Matrix source, const int64_t *from_rows, Py_ssize_t count
) noexcept nogil:
    """Copy `source[from_rows]` into `target[to_rows]`. NULL stands for the rows 0, 1, 2, …"""
    cdef Py_ssize_t i, ahead, row_bytes = target.columns * target.entry_bytes
    for i in range(count if row_bytes else 0):
        ahead = min(i + ROWS_AHEAD, count - 1)
        prefetch_row(source, from_rows[ahead] if from_rows else ahead)
        prefetch_row(target, to_rows[ahead] if to_rows else ahead)
        memcpy(
            row_at(target, to_rows[i] if to_rows else i),
            row_at(source, from_rows[i] if from_rows else i),
            row_bytes,
        )


cdef void copy_block(Matrix target, Matrix source) noexcept nogil:
    copy_rows(target, NULL, source, NULL, target.rows)


cdef void zero_block(Matrix target) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(target.rows):
        prefetch_row(target, i + ROWS_AHEAD)
        memset(row_at(target, i), 0, target.columns * target.entry_bytes)


cdef inline void add_entries(
    floating *target, floating weight, floating *source, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(count):
        target[j] += weight * source[j]


cdef void add_block(Matrix target, double weight, Matrix source) noexcept nogil:
    """Add `weight` times the first columns of `source` to `target`."""
    cdef Py_ssize_t i, count = target.columns
    for i in range(target.rows):
        prefetch_row(target, i + ROWS_AHEAD)
        if target.entry_bytes == sizeof(float):
            add_entries[float](
                <float *> row_at(target, i), <float> weight, <float *> row_at(source, i), count
            )
        else:
            add_entries[double](
                <double *> row_at(target, i), weight, <double *> row_at(source, i), count
            )


cdef void copy_transposed(Matrix target, Matrix source) noexcept nogil:
    """Copy the transpose of `source` into `target`. One of them should have only short rows."""
    cdef Py_ssize_t length = max(source.rows, source.columns), tile, start, stop, i
    cdef bint is_tall = source.rows >= source.columns
    cdef Matrix tall = source if is_tall else target
    for tile in range(quotient_up(length, TILE)):
        start, stop = tile * TILE, min((tile + 1) * TILE, length)
        for i in range(stop, min(stop + TILE, length)):
            prefetch_row(tall, i)
        if is_tall:
            transpose_small(columns_of(target, start, stop), rows_of(source, start, stop))
        else:
            transpose_small(rows_of(target, start, stop), columns_of(source, start, stop))


def find_largest(floating[:, :] a, floating[::1] in_row, floating[::1] in_column):
    """Store the largest magnitude of each row in `in_row` and of each column in `in_column`."""
    cdef Py_ssize_t i, j, tile, lane, columns = a.shape[1], whole = columns // TILE * TILE
    cdef floating lanes[TILE]
    cdef floating size
    cdef floating *row
    if in_row.shape[0] != a.shape[0] or in_column.shape[0] != columns:
        raise ValueError("the shapes do not match")
    if a.shape[0] and columns > 1 and a.strides[1] != sizeof(floating):
        raise ValueError("the matrix must be stored by rows")
    in_row[:] = 0
    in_column[:] = 0
    with nogil:
        for i in range(a.shape[0] if columns else 0):
            row = &a[i, 0]
            for lane in range(TILE):
                lanes[lane] = 0
            # Separate lanes let the compiler vectorise a maximum.
            for tile in range(whole // TILE):
                prefetch_bytes(row + tile * TILE + ENTRIES_AHEAD, TILE * sizeof(floating))
                for lane in range(TILE):
                    j = tile * TILE + lane
                    size = <floating> fabs(row[j])
                    lanes[lane] = max(lanes[lane], size)
                    in_column[j] = max(in_column[j], size)
            for j in range(whole, columns):
                size = <floating> fabs(row[j])
                lanes[0] = max(lanes[0], size)
                in_column[j] = max(in_column[j], size)
            for lane in range(TILE):
                in_row[i] = max(in_row[i], lanes[lane])
