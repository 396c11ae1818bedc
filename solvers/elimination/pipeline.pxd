cimport cython
from libc.stdint cimport int64_t

from solvemeter.kernels._matrix cimport Matrix
from solvemeter.kernels._products cimport Multiplier
from solvemeter.solvers.distribution.layout cimport Axis
from solvemeter.solvers.elimination.catch_up cimport CatchUp
from solvemeter.solvers.elimination.panel cimport Panel, Panels
from solvemeter.solvers.elimination.swaps cimport Swaps


@cython.final
cdef class Workspace:
    cdef object matrix, checksum_weights
    cdef Multiplier multiplier
    cdef Panels panels
    cdef Swaps swaps
    cdef CatchUp catch_up


@cython.final
cdef class PivotRows:
    cdef Matrix entries


@cython.final
cdef class Pipeline:
    cdef readonly object grid, observer
    cdef public object before_step
    cdef object state, before_changes, enter_part, failure
    cdef Workspace workspace
    cdef Matrix local
    cdef Axis rows, columns
    cdef Py_ssize_t size, step, limit
    cdef bint is_spare
    cdef int64_t *row_order
    cdef int64_t *all_pivot_rows
    cdef PivotRows pivot_rows

    cdef int begin(self, str part) except -1
    cdef int record_step(self, Panel panel) except -1
    cdef int launch_next_panel(self) except -1
    cdef Matrix diagonal_block(self, Panel panel) noexcept nogil
    cdef Matrix below_diagonal_block(self, Panel panel) noexcept nogil
    cdef Matrix own_columns_of(self, Panel panel, Py_ssize_t top, Py_ssize_t bottom) noexcept nogil
