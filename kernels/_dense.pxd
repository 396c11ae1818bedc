from ._matrix cimport Matrix


cdef void subtract_with_blas(Matrix c, Matrix a, Matrix b) noexcept nogil
