# One name per BLAS routine for both precisions. Matrices are column-major, as in Fortran.

from cython cimport floating
from scipy.linalg cimport cython_blas as blas
from scipy.linalg cimport cython_lapack as lapack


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


cdef inline void trmm(
    char *side, char *uplo, char *trans, char *diag,
    int m, int n, floating *a, int lda, floating *b, int ldb,
) noexcept nogil:
    cdef floating one = 1
    if floating is float:
        blas.strmm(side, uplo, trans, diag, &m, &n, &one, a, &lda, b, &ldb)
    else:
        blas.dtrmm(side, uplo, trans, diag, &m, &n, &one, a, &lda, b, &ldb)


cdef inline void invert_unit_lower(int n, floating *a, int lda) noexcept nogil:
    cdef int info
    if floating is float:
        lapack.strtri("L", "U", &n, a, &lda, &info)
    else:
        lapack.dtrtri("L", "U", &n, a, &lda, &info)


cdef inline void scal(int n, floating factor, floating *x) noexcept nogil:
    cdef int step = 1
    if floating is float:
        blas.sscal(&n, &factor, x, &step)
    else:
        blas.dscal(&n, &factor, x, &step)


cdef inline Py_ssize_t index_of_largest(int n, floating *x) noexcept nogil:
    cdef int step = 1, position
    if floating is float:
        position = blas.isamax(&n, x, &step)
    else:
        position = blas.idamax(&n, x, &step)
    # With NaN in x, some libraries return an index that is out of range.
    return position - 1 if 1 <= position <= n else 0
