from libc.stdint cimport int64_t

from ._matrix cimport Matrix


cdef void swap_two_rows(Matrix a, Py_ssize_t i, Py_ssize_t j) noexcept nogil
cdef void swap_in_turn(
    Matrix a, Py_ssize_t first_row, const int64_t *partners, Py_ssize_t count
) noexcept nogil
cdef void put_in_order(Matrix a, int64_t *places) noexcept nogil
cdef void copy_rows(
    Matrix target, const int64_t *to_rows, Matrix source, const int64_t *from_rows, Py_ssize_t count
) noexcept nogil
cdef void copy_block(Matrix target, Matrix source) noexcept nogil
cdef void copy_transposed(Matrix target, Matrix source) noexcept nogil
cdef void zero_block(Matrix target) noexcept nogil
cdef void add_block(Matrix target, double weight, Matrix source) noexcept nogil
