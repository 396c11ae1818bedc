"""Products with BLAS on strided views of NumPy arrays, without copies."""

from cython cimport floating

from ._blas cimport subtract_gemm, subtract_gemv


cdef struct Layout:
    bint by_rows
    int leading


cdef Layout layout_of(floating[:, :] view) except *:
    cdef Py_ssize_t rows = view.shape[0], columns = view.shape[1]
    cdef Py_ssize_t row_step = view.strides[0] // <Py_ssize_t> sizeof(floating)
    cdef Py_ssize_t column_step = view.strides[1] // <Py_ssize_t> sizeof(floating)
    if (columns == 1 or column_step == 1) and (rows == 1 or row_step >= columns):
        return Layout(True, row_step if rows > 1 else columns)
    if (rows == 1 or row_step == 1) and column_step >= rows:
        return Layout(False, column_step)
    raise ValueError("a matrix must be contiguous along its rows or its columns")


def subtract_product(floating[:, :] c, floating[:, :] a, floating[:, :] b):
    """Subtract a @ b from c in place, with BLAS. c must be stored by rows."""
    cdef int m = c.shape[0], n = c.shape[1], k = a.shape[1]
    if a.shape[0] != m or b.shape[0] != k or b.shape[1] != n:
        raise ValueError("the shapes do not match")
    if m == 0 or n == 0 or k == 0:
        return
    cdef Layout in_a = layout_of(a), in_b = layout_of(b), in_c = layout_of(c)
    if not in_c.by_rows:
        raise ValueError("c must be stored by rows")
    with nogil:
        if n == 1 and in_a.by_rows:
            subtract_gemv(
                "T", k, m, &a[0, 0], in_a.leading, &b[0, 0], in_b.leading, &c[0, 0], in_c.leading
            )
        elif n == 1:
            subtract_gemv(
                "N", m, k, &a[0, 0], in_a.leading, &b[0, 0], in_b.leading, &c[0, 0], in_c.leading
            )
        else:
            # BLAS sees a matrix stored by rows as its transpose: cᵀ -= bᵀ aᵀ.
            subtract_gemm(
                "N" if in_b.by_rows else "T", "N" if in_a.by_rows else "T", n, m, k,
                &b[0, 0], in_b.leading, &a[0, 0], in_a.leading, &c[0, 0], in_c.leading,
            )
