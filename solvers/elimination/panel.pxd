cimport cython
from libc.stdint cimport int64_t

from solvemeter.kernels._matrix cimport Matrix
from solvemeter.kernels._panel cimport PanelFactorer
from solvemeter.solvers.distribution.layout cimport Axis
from solvemeter.solvers.distribution.transfers cimport Transfers


@cython.final
cdef class Panel:
    cdef readonly Py_ssize_t start, stop
    cdef object buffer
    cdef Transfers broadcast
    # `message` is one row that has the whole of `pivot_rows` and `factors`. `lu11` has L₁₁ below
    # its diagonal and U₁₁ on and above it, and `l21` the rows of L₂₁ that this process row holds.
    cdef Matrix message, factors, lu11, l21
    cdef int64_t *pivot_rows


@cython.final
cdef class Panels:
    cdef Matrix local
    cdef Axis rows, columns
    cdef Py_ssize_t size
    cdef bint is_spare, is_shared_along_row
    cdef list buffers, shared_factorers
    cdef PanelFactorer factorer
    cdef object along_row, along_column
    # This rank has started the broadcasts before the step `posted`, and some rank those before
    # `horizon`. None goes on to `last_step`.
    cdef Py_ssize_t posted, horizon, last_step

    cdef int begin(self, object grid, Py_ssize_t step, Py_ssize_t last_step) except -1
    cdef int launch(self, Py_ssize_t step) except -1
    cdef Panel receive(self, Py_ssize_t step)
    cdef bint is_root(self, Py_ssize_t step) noexcept
    cdef Panel buffer_of(self, Py_ssize_t step)
    cdef int post_next(self, bint with_factors) except -1
    cdef int factor(self, Panel panel) except -1
    cdef void load(self, Panel panel) noexcept nogil
    cdef int progress(self, Py_ssize_t step) except -1
