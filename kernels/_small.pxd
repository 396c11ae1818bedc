# The kernels for blocks that fit the cache. small_kernel.h documents them.

from ._matrix cimport Matrix

cdef extern from "small_kernels.h" nogil:
    enum:
        MAX_SUBSTITUTED_ROWS
    void subtract_small(Matrix c, Matrix a, Matrix b)
    void substitute_small(Matrix lower, Matrix b, bint is_unit)
    Py_ssize_t index_of_largest(Matrix a)
    bint is_within(Matrix a, double limit)
    void eliminate_transposed(Matrix a)
    void transpose_small(Matrix target, Matrix source)
