"""LU's back substitution, which has as many steps as the elimination, but little work in each."""

from solvemeter.kernels._dense cimport subtract_with_blas
from solvemeter.kernels._matrix cimport (
    Matrix, columns_from, columns_of, entry, matrix_of, quotient_up, rows_from, rows_of, set_entry,
)
from solvemeter.kernels._rows cimport copy_block
from solvemeter.kernels._small cimport subtract_small
from solvemeter.solvers.distribution.layout cimport Axis
from solvemeter.solvers.distribution.transfers cimport add_up, broadcast

import numpy as np

cdef enum:
    # Smaller products do not repay a call to BLAS.
    MIN_BLAS_FLOPS = 65536


def solve_u(matrix, grid, y):
    """Return this rank's part of x = U⁻¹·y, in the precision of `y`, which is overwritten.

    Collective. `y` is this rank's part of y, and each of its rows must be zero outside the process
    row that has the same row of U. The parts of both x and y have full length, and add up over the
    ranks. A zero pivot gives an x that is not finite.
    """
    cdef Axis rows = matrix.rows, columns = matrix.columns
    cdef Py_ssize_t size = matrix.plan.size, width = columns.before(size), step, start, stop
    x_array, own_array = np.zeros_like(y), np.zeros((width, y.shape[1]), y.dtype)
    room_array = np.empty((rows.block * (y.dtype != matrix.plan.dtype), width), y.dtype)
    cdef Matrix x = matrix_of(x_array), own_x = matrix_of(own_array), rest = matrix_of(y), x1
    cdef Matrix local = columns_of(matrix_of(matrix.local), 0, width), u
    cdef Matrix room = matrix_of(room_array)
    along_row, along_column = grid.along_row, grid.along_column
    # Of this rank's columns, the latest block of x has those from `latest` up to `earlier`.
    cdef Py_ssize_t left, latest = width, earlier = width
    for step in reversed(range(quotient_up(size, rows.block))):
        start, stop = step * rows.block, min((step + 1) * rows.block, size)
        left, x1 = columns.before(start), rows_of(rest, start, stop)
        u = in_precision_of(room, rows_of(local, rows.before(start), rows.before(stop)), left)

        # x₁ = U₁₁⁻¹·(y₁ - U₁₂·x₂). Only the latest block of x₂ has to be waited for.
        subtract(x1, columns_from(u, earlier), rows_from(own_x, earlier))
        broadcast(along_column, rows_of(own_x, latest, earlier), rows.owner(stop))
        subtract(x1, columns_of(u, latest, earlier), rows_of(own_x, latest, earlier))
        if rows.owns(start):
            add_up(along_row, x1, columns.owner(start))
            if columns.owns(start):
                divide_by_upper(columns_of(u, left, latest), x1)
                copy_block(rows_of(x, start, stop), x1)
                copy_block(rows_of(own_x, left, latest), x1)
        latest, earlier = left, latest
    return x_array


cdef Matrix in_precision_of(Matrix room, Matrix rows, Py_ssize_t left) noexcept:
    """Return `rows` in the precision of `room`, which takes a copy from column `left` on."""
    cdef Py_ssize_t i, j
    if room.entry_bytes == rows.entry_bytes:
        return rows
    for i in range(rows.rows):
        for j in range(left, rows.columns):
            set_entry(room, i, j, entry(rows, i, j))
    return rows_of(room, 0, rows.rows)


cdef void subtract(Matrix c, Matrix a, Matrix b) noexcept:
    """Subtract a·b from as many rows of c as a has."""
    c.rows = a.rows
    if 2 * c.rows * c.columns * b.rows < MIN_BLAS_FLOPS:
        subtract_small(c, a, b)
    else:
        with nogil:
            subtract_with_blas(c, a, b)


cdef void divide_by_upper(Matrix upper, Matrix b) noexcept:
    """Overwrite b with U⁻¹·b, for the upper triangle U of `upper`."""
    cdef Py_ssize_t i, j
    cdef Matrix row
    for i in reversed(range(b.rows)):
        row = columns_from(rows_of(upper, i, i + 1), i + 1)
        subtract(rows_from(b, i), row, rows_from(b, i + 1))
        for j in range(b.columns):
            set_entry(b, i, j, entry(b, i, j) / entry(upper, i, i))
