# One name per BLAS routine for both precisions. Matrices are column-major, as in Fortran.

from cython cimport floating
from scipy.linalg cimport cython_blas as blas


cdef inline void subtract_gemm(
    char *trans_a, char *trans_b, int m, int n, int k,
    floating *a, int lda, floating *b, int ldb, floating *c, int ldc,
) noexcept nogil:
    cdef floating one = 1, minus_one = -1
    if floating is float:
        blas.sgemm(trans_a, trans_b, &m, &n, &k, &minus_one, a, &lda, b, &ldb, &one, c, &ldc)
    else:
        blas.dgemm(trans_a, trans_b, &m, &n, &k, &minus_one, a, &lda, b, &ldb, &one, c, &ldc)


cdef inline void subtract_gemv(
    char *trans, int m, int n, floating *a, int lda, floating *x, int incx, floating *y, int incy
) noexcept nogil:
    cdef floating one = 1, minus_one = -1
    if floating is float:
        blas.sgemv(trans, &m, &n, &minus_one, a, &lda, x, &incx, &one, y, &incy)
    else:
        blas.dgemv(trans, &m, &n, &minus_one, a, &lda, x, &incx, &one, y, &incy)


cdef inline void trsm(
    char *side, char *uplo, char *trans, char *diag,
    int m, int n, floating *a, int lda, floating *b, int ldb,
) noexcept nogil:
    cdef floating one = 1
    if floating is float:
        blas.strsm(side, uplo, trans, diag, &m, &n, &one, a, &lda, b, &ldb)
    else:
        blas.dtrsm(side, uplo, trans, diag, &m, &n, &one, a, &lda, b, &ldb)
