cimport cython


@cython.final
cdef class Axis:
    cdef readonly Py_ssize_t length, block, processes, process
    # The number of indices that this process owns.
    cdef readonly Py_ssize_t count

    cpdef Py_ssize_t before(self, Py_ssize_t index) noexcept nogil
    cpdef Py_ssize_t owner(self, Py_ssize_t index) noexcept nogil
    cpdef bint owns(self, Py_ssize_t index) noexcept nogil
    cdef Py_ssize_t global_index(self, Py_ssize_t local_index) noexcept nogil
