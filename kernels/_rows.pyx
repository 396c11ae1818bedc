"""Fast copies, swaps and other passes over the rows of matrices, with software prefetching."""

from cython cimport floating
from libc.math cimport fabs
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void *address, int for_writing, int level) nogil

cdef enum:
    TILE = 16
    CACHE_LINE_BYTES = 64
    ROWS_AHEAD = 4
    ENTRIES_AHEAD = 512
    # The processor's own prefetcher needs about this many bytes to notice a new row.
    PREFETCHED_BYTES = 2048


cdef inline void prefetch_row(floating *row, Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t line, row_bytes = columns * sizeof(floating)
    for line in range(min(row_bytes, PREFETCHED_BYTES) // CACHE_LINE_BYTES):
        prefetch(<char *> row + line * CACHE_LINE_BYTES, 0, 2)


cdef int require_rows(floating[:, :] view) except -1:
    if view.shape[0] and view.shape[1] > 1 and view.strides[1] != sizeof(floating):
        raise ValueError("the matrix must be stored by rows")
    return 0


cdef int require_within(const int64_t[::1] rows, Py_ssize_t count) except -1:
    cdef Py_ssize_t i
    for i in range(rows.shape[0]):
        if not 0 <= rows[i] < count:
            raise IndexError(f"row {rows[i]} is outside a matrix of {count} rows")
    return 0


def swap_rows(floating[:, :] a, const int64_t[::1] partners):
    """Swap row 0 with row partners[0], then row 1 with row partners[1], and so on."""
    cdef Py_ssize_t i, j, columns = a.shape[1]
    cdef floating *upper
    cdef floating *lower
    require_rows(a)
    require_within(partners, a.shape[0])
    with nogil:
        for i in range(partners.shape[0] if columns else 0):
            upper, lower = &a[i, 0], &a[partners[i], 0]
            if i + 1 < partners.shape[0]:
                prefetch_row(&a[partners[i + 1], 0], columns)
            for j in range(columns):
                upper[j], lower[j] = lower[j], upper[j]


def copy_rows(
    floating[:, :] target, const int64_t[::1] to_rows,
    floating[:, :] source, const int64_t[::1] from_rows,
):
    """Copy `source[from_rows]` into `target[to_rows]`, without a temporary array."""
    cdef Py_ssize_t i, row_bytes = target.shape[1] * sizeof(floating)
    if to_rows.shape[0] != from_rows.shape[0] or target.shape[1] != source.shape[1]:
        raise ValueError("the shapes do not match")
    require_rows(target)
    require_rows(source)
    require_within(to_rows, target.shape[0])
    require_within(from_rows, source.shape[0])
    with nogil:
        for i in range(to_rows.shape[0] if row_bytes else 0):
            if i + ROWS_AHEAD < to_rows.shape[0]:
                prefetch_row(&source[from_rows[i + ROWS_AHEAD], 0], source.shape[1])
            memcpy(&target[to_rows[i], 0], &source[from_rows[i], 0], row_bytes)


def copy_block(floating[:, :] target, floating[:, :] source):
    """Copy `source` into `target`, efficiently even if one is a narrow part of a wide matrix."""
    cdef Py_ssize_t i, ahead, rows = target.shape[0], columns = target.shape[1]
    if source.shape[0] != rows or source.shape[1] != columns:
        raise ValueError("the shapes do not match")
    require_rows(target)
    require_rows(source)
    with nogil:
        for i in range(rows if columns else 0):
            ahead = min(i + ROWS_AHEAD, rows - 1)
            prefetch_row(&source[ahead, 0], columns)
            prefetch_row(&target[ahead, 0], columns)
            memcpy(&target[i, 0], &source[i, 0], columns * sizeof(floating))


def subtract_rows(floating[:, :] target, floating[:, :] source):
    """Subtract `source` from `target`, efficiently for a narrow `target` in a wide matrix."""
    cdef Py_ssize_t i, j, rows = target.shape[0], columns = target.shape[1]
    cdef floating *minuend
    cdef floating *subtrahend
    if source.shape[0] != rows or source.shape[1] != columns:
        raise ValueError("the shapes do not match")
    require_rows(target)
    require_rows(source)
    with nogil:
        for i in range(rows if columns else 0):
            prefetch_row(&target[min(i + ROWS_AHEAD, rows - 1), 0], columns)
            minuend, subtrahend = &target[i, 0], &source[i, 0]
            for j in range(columns):
                minuend[j] -= subtrahend[j]


def zero_rows(floating[:, :] target):
    """Set `target` to zero, efficiently for a narrow `target` in a wide matrix."""
    cdef Py_ssize_t i, rows = target.shape[0], columns = target.shape[1]
    require_rows(target)
    with nogil:
        for i in range(rows if columns else 0):
            prefetch_row(&target[min(i + ROWS_AHEAD, rows - 1), 0], columns)
            memset(&target[i, 0], 0, columns * sizeof(floating))


def copy_in_tiles(floating[:, :] target, floating[:, :] source):
    """Copy `source` into `target`, where one is stored by rows and the other by columns."""
    cdef Py_ssize_t rows = source.shape[0], columns = source.shape[1], tile, i, j
    if target.shape[0] != rows or target.shape[1] != columns:
        raise ValueError("the shapes do not match")
    with nogil:
        for tile in range((rows + TILE - 1) // TILE):
            for j in range(columns):
                # Diagonal prefetches reach each cache line of the next tile in either layout.
                for i in range((tile + 1) * TILE + j % 8, min((tile + 2) * TILE, rows), 8):
                    prefetch(&source[i, j], 0, 2)
                    prefetch(&target[i, j], 1, 2)
                for i in range(tile * TILE, min((tile + 1) * TILE, rows)):
                    target[i, j] = source[i, j]


def find_largest(floating[:, :] a, floating[::1] in_row, floating[::1] in_column):
    """Store the largest magnitude of each row in `in_row` and of each column in `in_column`."""
    cdef Py_ssize_t i, j, tile, lane, columns = a.shape[1], whole = columns // TILE * TILE
    cdef floating lanes[TILE]
    cdef floating size
    cdef floating *row
    if in_row.shape[0] != a.shape[0] or in_column.shape[0] != columns:
        raise ValueError("the shapes do not match")
    require_rows(a)
    in_row[:] = 0
    in_column[:] = 0
    with nogil:
        for i in range(a.shape[0] if columns else 0):
            row = &a[i, 0]
            for lane in range(TILE):
                lanes[lane] = 0
            # Separate lanes let the compiler vectorise a maximum.
            for tile in range(whole // TILE):
                prefetch_row(row + tile * TILE + ENTRIES_AHEAD, TILE)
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
