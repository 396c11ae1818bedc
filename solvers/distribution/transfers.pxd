cimport cython

from solvemeter.kernels._matrix cimport Matrix


cdef enum Tag:
    RETIRED_ROWS = 1
    TERM
    SINKING_ROWS
    RISING_ROWS
    CANDIDATES


@cython.final
cdef class Transfers:
    cdef list requests
    cdef object buffers
    # Polls have found this many of the first requests finished.
    cdef Py_ssize_t finished

    cdef int send(self, object comm, Matrix rows, int target, Tag tag) except -1
    cdef int receive(self, object comm, Matrix rows, int source, Tag tag) except -1
    cdef int broadcast(self, object comm, Matrix rows, int root) except -1
    cdef int add_up(self, object comm, Matrix rows, int root) except -1
    cdef int progress(self) except -1
    cdef int complete(self) except -1


cdef int broadcast(object comm, Matrix rows, int root) except -1
cdef int add_up(object comm, Matrix rows, int root) except -1
cdef int gather_to_all(object comm, Matrix rows, const Py_ssize_t *firsts) except -1
cdef object whole_buffer(Matrix rows)
