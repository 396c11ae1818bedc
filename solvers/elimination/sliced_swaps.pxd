from solvemeter.kernels._matrix cimport Matrix
from solvemeter.solvers.elimination.panel cimport Panel
from solvemeter.solvers.elimination.swaps cimport DistributedSwaps


cdef class SlicedSwaps(DistributedSwaps):
    # The slices lie below one another, and that of process row p has the rows from firsts[p] on.
    # There are no rows if the current step is not sliced.
    cdef Matrix slices
    cdef Py_ssize_t *firsts

    cdef Matrix slice_of(self, Py_ssize_t process) noexcept nogil
    cdef Matrix columns_in_slice(self, Matrix rows, Py_ssize_t process) noexcept nogil
