"""Matrix products and triangular solves on strided views, without copies."""

from cython cimport floating
from libc.math cimport fabs

from ._blas cimport invert_unit_lower, subtract_gemm, subtract_gemv, trmm, trsm

cdef extern from "streamed_gemms.h" nogil:
    enum:
        MAX_PACKED_BYTES
    void subtract_streamed_float(
        bint with_avx512, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t inner, float *a,
        Py_ssize_t lda, float *b, Py_ssize_t ldb,
        Py_ssize_t diagonal, float *c, Py_ssize_t ldc, float *packed,
    )
    void subtract_streamed_double(
        bint with_avx512, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t inner, double *a,
        Py_ssize_t lda, double *b, Py_ssize_t ldb,
        Py_ssize_t diagonal, double *c, Py_ssize_t ldc, double *packed,
    )

PACKED_BYTES = MAX_PACKED_BYTES

cdef enum:
    INVERTED_BLOCK = 64
    # Past this size of entry, multiplying by an inverse loses digits that substitution keeps.
    LARGEST_SAFE_INVERSE = 32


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


def subtract_streamed(
    floating[:, :] c, floating[:, :] a, floating[:, :] b, bint ends_in_triangle,
    floating[::1] packed, bint with_avx512,
):
    """Subtract a @ b from c in place, with the streamed kernel for AVX-512 or else AVX2.

    All three matrices must be stored by rows. `ends_in_triangle` says that the last square block
    of b is lower triangular. `packed` is scratch space of `PACKED_BYTES`.
    """
    cdef Py_ssize_t m = c.shape[0], n = c.shape[1], k = a.shape[1]
    cdef Py_ssize_t packed_bytes = packed.shape[0] * sizeof(floating)
    if a.shape[0] != m or b.shape[0] != k or b.shape[1] != n or packed_bytes < MAX_PACKED_BYTES:
        raise ValueError("the shapes do not match")
    if m == 0 or n == 0 or k == 0:
        return
    cdef Layout in_a = layout_of(a), in_b = layout_of(b), in_c = layout_of(c)
    if not (in_a.by_rows and in_b.by_rows and in_c.by_rows):
        raise ValueError("all three must be stored by rows")
    cdef Py_ssize_t diagonal = n - k if ends_in_triangle else n
    with nogil:
        if floating is float:
            subtract_streamed_float(
                with_avx512, m, n, k, &a[0, 0], in_a.leading, &b[0, 0], in_b.leading,
                diagonal, &c[0, 0], in_c.leading, &packed[0],
            )
        else:
            subtract_streamed_double(
                with_avx512, m, n, k, &a[0, 0], in_a.leading, &b[0, 0], in_b.leading,
                diagonal, &c[0, 0], in_c.leading, &packed[0],
            )


cdef void substitute_by_inverse(
    int width, int columns, floating *lower, int ldl, floating *b, int ldb
) noexcept nogil:
    """Overwrite b with L⁻¹·b, for a unit lower triangle L of at most INVERTED_BLOCK rows.

    TRMM runs at four times the rate of TRSM in OpenBLAS, so invert where that is safe.
    """
    cdef floating inverse[INVERTED_BLOCK * INVERTED_BLOCK]
    cdef Py_ssize_t i, j
    cdef bint safe = True
    for j in range(width):
        for i in range(j, width):
            inverse[i + j * width] = lower[i * ldl + j]
    invert_unit_lower(width, &inverse[0], width)
    for j in range(width):
        for i in range(j + 1, width):
            safe &= fabs(inverse[i + j * width]) <= LARGEST_SAFE_INVERSE
    if safe:
        trmm("R", "L", "T", "U", columns, width, &inverse[0], width, b, ldb)
    else:
        trsm("R", "U", "N", "U", columns, width, lower, ldl, b, ldb)


cdef void substitute_forward(
    int width, int columns, floating *lower, int ldl, floating *b, int ldb
) noexcept nogil:
    if width <= INVERTED_BLOCK:
        substitute_by_inverse(width, columns, lower, ldl, b, ldb)
        return
    cdef Py_ssize_t half = (width // 2 + 15) // 16 * 16
    cdef floating *l21 = lower + half * ldl
    cdef floating *b2 = b + half * ldb
    substitute_forward(half, columns, lower, ldl, b, ldb)
    subtract_gemm("N", "N", columns, width - half, half, b, ldb, l21, ldl, b2, ldb)
    substitute_forward(width - half, columns, l21 + half, ldl, b2, ldb)


def solve_unit_lower(floating[:, :] lower, floating[:, :] b):
    """Overwrite b with L⁻¹·b, for the unit lower triangle L of `lower`. Both are stored by rows."""
    cdef int width = b.shape[0], columns = b.shape[1]
    if lower.shape[0] != width or lower.shape[1] != width:
        raise ValueError("the shapes do not match")
    if width < 2 or columns == 0:
        return
    cdef Layout in_lower = layout_of(lower), in_b = layout_of(b)
    if not (in_lower.by_rows and in_b.by_rows):
        raise ValueError("both must be stored by rows")
    with nogil:
        substitute_forward(width, columns, &lower[0, 0], in_lower.leading, &b[0, 0], in_b.leading)
