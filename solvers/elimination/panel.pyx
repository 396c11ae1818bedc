"""The factorisation of a panel in its process column, and its broadcast along the process rows."""

cimport cython
from libc.stdint cimport int64_t

from solvemeter.kernels._matrix cimport (
    CACHE_LINE_BYTES, Matrix, address_of, columns_of, dense_matrix, matrix_of, rounded_up,
    rows_from, rows_of,
)
from solvemeter.kernels._panel cimport PanelFactorer
from solvemeter.kernels._products cimport Multiplier
from solvemeter.kernels._rows cimport copy_block
from solvemeter.solvers.distribution.transfers cimport Transfers
from solvemeter.solvers.elimination.pivoting cimport SharedFactorer
from solvemeter.solvers.elimination.tournament cimport Tournament

from solvemeter.kernels.arrays import allocate_bytes, poison
from solvemeter.solvers.distribution.mpi import MPI


@cython.final
cdef class Panel:
    """A factored copy of the matrix columns from `start` up to `stop`, with their pivot rows."""

    def __init__(self, Py_ssize_t capacity_bytes):
        self.buffer = allocate_bytes(capacity_bytes)
        self.broadcast = Transfers(self.buffer)
        self.message.data = address_of(self.buffer)


@cython.final
cdef class Panels:
    """The panel buffers, which are used in turn for look-ahead.

    While one panel updates the matrix, the next is factored and broadcast. If there is a third
    buffer, the ranks also post the broadcast after that, so that a rank that has fallen behind
    does not hold it up.
    """

    def __init__(self, matrix, bint is_spare, Multiplier multiplier):
        plan = matrix.plan
        self.local, self.rows, self.columns = matrix_of(matrix.local), matrix.rows, matrix.columns
        self.size, self.is_spare = plan.size, is_spare
        height = plan.block + self.rows.count
        capacity_bytes = pivot_bytes(plan.block) + height * plan.block * plan.dtype.itemsize
        self.buffers = [Panel(capacity_bytes) for _ in range(plan.panel_buffers)]
        self.shared_factorers = []
        if self.rows.processes == 1:
            self.factorer = PanelFactorer(height, plan.dtype, multiplier)
            return
        if plan.pivoting == "tournament":
            self.shared_factorers.append(Tournament(self.rows, plan.dtype, multiplier))
        self.shared_factorers.append(SharedFactorer(self.rows, plan.dtype, multiplier))

    cdef int begin(self, object grid, Py_ssize_t step, Py_ssize_t last_step) except -1:
        """Launch the first panel of the steps from `step` up to `last_step`, and wait for it."""
        self.along_row, self.along_column = grid.along_row, grid.along_column
        self.is_shared_along_row = grid.along_row.size > 1
        self.posted, self.last_step = step, last_step
        self.launch(step)
        return self.buffer_of(step).broadcast.complete()

    cdef int launch(self, Py_ssize_t step) except -1:
        """Factor a step's panel in the process column that owns it, and start its broadcast.

        Every rank calls this, and the broadcast runs along each process row.
        """
        self.horizon = min(step + len(self.buffers) - 1, self.last_step)
        if self.posted == step:
            self.post_next(True)
        while self.posted < self.horizon and not self.is_root(self.posted):
            self.post_next(False)
        return 0

    cdef Panel receive(self, Py_ssize_t step):
        """Return a step's factored panel, waiting for its broadcast if necessary.

        Raises `MPI.Exception` if a pivot index points above the panel or past the last row, as
        after the death of a process.
        """
        cdef Panel panel = self.buffer_of(step)
        cdef Py_ssize_t i
        if not self.is_root(step):  # The root may read the panel during its broadcast.
            panel.broadcast.complete()
        # A death can leave garbage in the message. A swap with a finished row would then damage
        # data that no checkpoint restores.
        for i in range(panel.stop - panel.start):
            if not panel.start + i <= panel.pivot_rows[i] < self.size:
                raise MPI.Exception(MPI.ERR_TRUNCATE)
        return panel

    cdef bint is_root(self, Py_ssize_t step) noexcept:
        return self.columns.owns(step * self.columns.block) and not self.is_spare

    cdef Panel buffer_of(self, Py_ssize_t step):
        return self.buffers[step % len(self.buffers)]

    cdef int post_next(self, bint with_factors) except -1:
        """Start the next broadcast, once its buffer is free.

        With `with_factors`, the root first factors the panel. Otherwise it sends stale data.
        """
        cdef Panel panel = self.buffer_of(self.posted)
        cdef Py_ssize_t start = self.posted * self.rows.block
        panel.broadcast.complete()
        panel.start, panel.stop = start, min(start + self.rows.block, self.size)
        lay_out(panel, self.rows.count - self.rows.before(panel.stop), self.local.entry_bytes)
        if with_factors and self.is_root(self.posted):
            self.factor(panel)
        if self.is_shared_along_row:
            panel.broadcast.broadcast(self.along_row, panel.message, self.columns.owner(start))
        self.posted += 1
        return 0

    cdef int factor(self, Panel panel) except -1:
        """Factor a panel with the first kind of pivoting whose factors can be used.

        On a grid with one process row, the panel is not shared, and this rank factors it alone.
        """
        cdef SharedFactorer shared
        # The right-hand sides of a transposed matrix are its last rows, and are no pivots.
        cdef Py_ssize_t carried = self.rows.count - self.rows.before(self.size)
        cdef Py_ssize_t candidates = panel.factors.rows - carried
        for shared in self.shared_factorers:
            with nogil:
                self.load(panel)
            if shared.factor_shared(
                self.along_column, panel.factors, candidates, panel.start, panel.pivot_rows
            ):
                return 0
        with nogil:
            self.load(panel)
            self.factorer.factor(panel.factors, candidates, panel.start, panel.pivot_rows)
        return 0

    cdef void load(self, Panel panel) noexcept nogil:
        """Copy this rank's part of a panel's columns from the matrix."""
        cdef Py_ssize_t left = self.columns.before(panel.start)
        cdef Matrix unfactored = columns_of(self.local, left, left + panel.factors.columns)
        if self.rows.owns(panel.start):
            copy_block(panel.lu11, rows_from(unfactored, self.rows.before(panel.start)))
        copy_block(panel.l21, rows_from(unfactored, self.rows.before(panel.stop)))

    cdef int progress(self, Py_ssize_t step) except -1:
        """Advance the broadcasts of this step and the next, and return whether one is pending."""
        return self.buffer_of(step).broadcast.progress() or (
            self.buffer_of(step + 1).broadcast.progress()
        )

    def drain(self):
        """Complete all broadcasts, including any that other ranks have posted ahead. Collective."""
        cdef Panel panel
        while self.posted < self.horizon:
            self.post_next(False)
        for panel in self.buffers:
            panel.broadcast.complete()

    def wipe(self):
        cdef Panel panel
        for panel in self.buffers:
            poison(panel.buffer)
        for shared in self.shared_factorers:
            poison(shared.scratch, shared.buffer)
        if self.factorer:
            poison(self.factorer.scratch)


cdef void lay_out(Panel panel, Py_ssize_t rows_below, Py_ssize_t entry_bytes) noexcept:
    """Point a panel's views into its buffer, so that one broadcast carries all of them."""
    cdef Py_ssize_t width = panel.stop - panel.start, header = pivot_bytes(width)
    cdef char *data = panel.message.data
    panel.pivot_rows = <int64_t *> data
    panel.factors = dense_matrix(data + header, width + rows_below, width, entry_bytes)
    panel.lu11, panel.l21 = rows_of(panel.factors, 0, width), rows_from(panel.factors, width)
    panel.message = dense_matrix(data, 1, header + panel.factors.rows * panel.factors.stride, 1)


cdef inline Py_ssize_t pivot_bytes(Py_ssize_t width) noexcept:
    return rounded_up(width * sizeof(int64_t), CACHE_LINE_BYTES)
