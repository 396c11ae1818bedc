"""Products and triangular solves with BLAS on strided views, without copies."""

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from cython cimport floating

from ._blas cimport subtract_gemm, subtract_gemv, trsm
from ._matrix cimport Matrix, is_real


cdef struct View:
    void *data
    int rows, columns, leading, entry_bytes
    bint by_rows


cdef View view_of(object array) except *:
    """Describe a NumPy matrix, which is stored by rows or by columns, as BLAS needs it."""
    cdef Py_buffer buffer
    cdef Py_ssize_t rows, columns, row_step, column_step
    PyObject_GetBuffer(array, &buffer, PyBUF_RECORDS_RO)
    try:
        if buffer.ndim != 2 or not is_real(buffer.format):
            raise ValueError("the array must be a matrix of floats or doubles")
        rows, row_step = buffer.shape[0], buffer.strides[0] // buffer.itemsize
        columns, column_step = buffer.shape[1], buffer.strides[1] // buffer.itemsize
        if not (rows and columns) or (
            (columns == 1 or column_step == 1) and (rows == 1 or row_step >= columns)
        ):
            row_step = row_step if rows > 1 else columns
            return View(buffer.buf, rows, columns, row_step, buffer.itemsize, True)
        if (rows == 1 or row_step == 1) and column_step >= rows:
            return View(buffer.buf, rows, columns, column_step, buffer.itemsize, False)
        raise ValueError("a matrix must be contiguous along its rows or its columns")
    finally:
        PyBuffer_Release(&buffer)


def subtract_product(c, a, b):
    """Subtract `a @ b` from `c` in place. `c` must be stored by rows."""
    cdef View in_c = view_of(c), in_a = view_of(a), in_b = view_of(b)
    if in_a.rows != in_c.rows or in_b.rows != in_a.columns or in_b.columns != in_c.columns:
        raise ValueError("the shapes do not match")
    if not (in_c.by_rows and in_a.entry_bytes == in_b.entry_bytes == in_c.entry_bytes):
        raise ValueError("c must be stored by rows, and have the precision of a and b")
    if not (in_c.rows and in_c.columns and in_a.columns):
        return
    with nogil:
        subtract_views(in_c, in_a, in_b)


cdef void subtract_with_blas(Matrix c, Matrix a, Matrix b) noexcept nogil:
    """Subtract a·b from c."""
    subtract_views(view_by_rows(c), view_by_rows(a), view_by_rows(b))


cdef inline View view_by_rows(Matrix a) noexcept nogil:
    cdef int leading = max(a.stride // a.entry_bytes, a.columns)
    return View(a.data, a.rows, a.columns, leading, a.entry_bytes, True)


cdef void subtract_views(View c, View a, View b) noexcept nogil:
    if c.entry_bytes == sizeof(float):
        subtract_typed(c, a, b, <float *> c.data)
    else:
        subtract_typed(c, a, b, <double *> c.data)


cdef void subtract_typed(View c, View a, View b, floating *in_c) noexcept nogil:
    cdef floating *in_a = <floating *> a.data
    cdef floating *in_b = <floating *> b.data
    if c.columns == 1 and a.by_rows:
        subtract_gemv("T", a.columns, a.rows, in_a, a.leading, in_b, b.leading, in_c, c.leading)
    elif c.columns == 1:
        subtract_gemv("N", a.rows, a.columns, in_a, a.leading, in_b, b.leading, in_c, c.leading)
    else:  # BLAS sees a matrix stored by rows as its transpose: cᵀ -= bᵀ·aᵀ.
        subtract_gemm(
            "N" if b.by_rows else "T", "N" if a.by_rows else "T", c.columns, c.rows, a.columns,
            in_b, b.leading, in_a, a.leading, in_c, c.leading,
        )


def solve_triangle(triangle, b, bint is_lower, bint is_unit):
    """Overwrite `b`, which is stored by rows, with T⁻¹·b for the lower or upper `triangle` T.

    With `is_unit`, the diagonal is taken to be 1. A zero on it gives a result that is not finite.
    """
    cdef View t = view_of(triangle), in_b = view_of(b)
    if not t.rows == t.columns == in_b.rows:
        raise ValueError("the shapes do not match")
    if not (in_b.by_rows and t.entry_bytes == in_b.entry_bytes):
        raise ValueError("b must be stored by rows, and have the triangle's precision")
    if not (in_b.rows and in_b.columns):
        return
    # BLAS solves xᵀ·Tᵀ = bᵀ, and sees Tᵀ itself if T is stored by rows.
    cdef char *half = "L" if is_lower != t.by_rows else "U"
    cdef char *transposing = "N" if t.by_rows else "T"
    cdef char *diagonal = "U" if is_unit else "N"
    with nogil:
        if t.entry_bytes == sizeof(float):
            trsm(
                "R", half, transposing, diagonal, in_b.columns, in_b.rows,
                <float *> t.data, t.leading, <float *> in_b.data, in_b.leading,
            )
        else:
            trsm(
                "R", half, transposing, diagonal, in_b.columns, in_b.rows,
                <double *> t.data, t.leading, <double *> in_b.data, in_b.leading,
            )
