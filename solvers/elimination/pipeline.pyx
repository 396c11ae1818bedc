"""The steps that LU and IMe share: panel, swap, triangular solve and update, with look-ahead.

The steps are compiled and allocate no arrays, since their fixed cost decides the speed of a solve
whose ranks have small shares.
"""

cimport cython
from libc.math cimport fabs
from libc.stdint cimport int64_t

from solvemeter.kernels._matrix cimport (
    Matrix, address_of, columns_of, entry, matrix_of, quotient_up, rows_from, rows_of,
)
from solvemeter.kernels._products cimport Multiplier
from solvemeter.kernels._rows cimport copy_block
from solvemeter.solvers.elimination.catch_up cimport CatchUp
from solvemeter.solvers.elimination.panel cimport Panel, Panels
from solvemeter.solvers.elimination.sliced_swaps cimport SlicedSwaps
from solvemeter.solvers.elimination.swaps cimport DistributedSwaps, Swaps

from solvemeter.kernels.arrays import poison
from solvemeter.kernels.products import choose_gemm
from solvemeter.solvers.distribution.mpi import MPI


@cython.final
cdef class Workspace:
    """All the buffers and threads that the elimination loop needs, allocated before it starts.

    IMe passes the `checksum_weights` of its spares, if any, and gets the buffers of a catch-up.
    """

    def __init__(self, matrix, bint is_spare, checksum_weights=None):
        self.matrix = matrix  # The views of its entries do not keep it alive.
        self.multiplier = Multiplier(matrix.plan.dtype, *choose_gemm())
        self.panels = Panels(matrix, is_spare, self.multiplier)
        kind_of_swaps = SlicedSwaps if checksum_weights is None else DistributedSwaps
        if matrix.plan.grid[0] == 1:
            kind_of_swaps = Swaps
        self.swaps = kind_of_swaps(matrix, self.multiplier.team)
        self.checksum_weights = checksum_weights
        if checksum_weights is not None and matrix.plan.size > matrix.plan.group_width:
            self.catch_up = CatchUp(matrix, is_spare, self.multiplier, checksum_weights)

    def drain(self):
        """Wait until all pending messages are complete. Collective."""
        self.panels.drain()
        if self.catch_up:
            self.catch_up.drain()

    def wipe(self):
        """Overwrite every buffer with invalid values, to simulate the loss of this rank."""
        self.panels.wipe()
        self.swaps.wipe()
        poison(self.multiplier.scratch)
        if self.catch_up:
            self.catch_up.wipe()


@cython.final
cdef class PivotRows:
    """Some local columns of a step's pivot rows, which every process row has.

    Until their triangular solve, a rank of LU may have only a slice of them.
    """


@cython.final
cdef class Pipeline:
    """The operations of an elimination step, for one pass from the current step to the last.

    `before_step` is called between steps, while the matrix is consistent. `before_changes` is
    called in each step after all the data that it needs has arrived, and before it changes the
    matrix. It may be None.
    """

    def __init__(self, grid, Workspace workspace, observer, before_step, before_changes):
        matrix = workspace.matrix
        self.grid, self.workspace, self.observer = grid, workspace, observer
        self.before_step, self.before_changes = before_step, before_changes
        self.enter_part, self.state = observer.enter_part, matrix.state
        self.local, self.rows, self.columns = matrix_of(matrix.local), matrix.rows, matrix.columns
        self.size, self.step = matrix.plan.size, matrix.state.step
        self.is_spare = grid.is_spare
        self.row_order = <int64_t *> address_of(self.state.row_order)
        self.all_pivot_rows = <int64_t *> address_of(self.state.pivot_rows)
        self.pivot_rows = PivotRows()

    def panels(self, Py_ssize_t limit):
        """Yield each remaining panel before column `limit`, factored and broadcast.

        The factors satisfy P·[A₁₁; A₂₁] = [L₁₁; L₂₁]·U₁₁. The caller must call `update` for each
        panel, which launches the next. A step is recorded when the caller's loop body ends.
        """
        cdef Py_ssize_t last_step = quotient_up(limit, self.rows.block)
        cdef Panel panel
        self.limit = limit
        if self.step < last_step:
            self.begin("panel")
            self.workspace.panels.begin(self.grid, self.step, last_step)
        while self.step < last_step:
            self.before_step()
            self.begin("panel")
            panel = self.workspace.panels.receive(self.step)
            yield panel
            self.record_step(panel)
            if self.failure:
                raise self.failure
        self.enter_part("other")

    def swap(self, Panel panel, slice columns, bint to_last_column=False):
        """Apply the panel's interchanges to the local `columns`, and return the pivot rows.

        The result has the entries of those rows in `columns`, on every process row. With
        `to_last_column`, the columns to the right of them are swapped too. Collective.
        """
        cdef Swaps swaps = self.workspace.swaps
        cdef Py_ssize_t left = columns.start, right = columns.stop
        cdef Py_ssize_t last = self.local.columns if to_last_column else right
        self.begin("swap")
        swaps.fetch(self.grid.along_column, panel, columns_of(self.local, left, last), right - left)
        if self.before_changes:
            self.before_changes()
        with nogil:
            self.pivot_rows.entries = swaps.apply(panel)
        return self.pivot_rows

    def solve_triangular(self, Panel panel, PivotRows pivot_rows):
        """Overwrite `pivot_rows` with L₁₁⁻¹·`pivot_rows`, using the panel's L₁₁. Collective."""
        self.begin("triangular solve")
        with nogil:
            self.workspace.multiplier.solve_unit_lower(panel.lu11, pivot_rows.entries)
        if self.workspace.swaps.is_sliced():
            self.begin("swap")
            pivot_rows.entries = self.workspace.swaps.join_slices(self.grid.along_column, panel)

    def update(self, Panel panel, PivotRows pivot_rows, slice columns, bint ends_in_triangle=False):
        """Subtract L₂₁·`pivot_rows` from the local `columns` of the rows below the panel.

        Any next panel is updated and factored first, so that its broadcast overlaps the rest of the
        update. The rank's other threads start on that rest at once. `ends_in_triangle` says that
        the last block of `pivot_rows` is lower triangular.
        """
        cdef Multiplier multiplier = self.workspace.multiplier
        cdef Matrix a12 = pivot_rows.entries, l21 = panel.l21
        cdef Matrix a22 = rows_from(self.local, self.rows.before(panel.stop))
        cdef Py_ssize_t first = columns.start, left = 0, right = 0, start, stop
        a22 = columns_of(a22, first, first + a12.columns)
        self.begin("update")
        if panel.stop < self.limit and self.workspace.panels.is_root(self.step + 1):
            left = self.columns.before(panel.stop) - first
            right = left + min(self.rows.block, self.size - panel.stop)
            with nogil:
                multiplier.subtract(columns_of(a22, left, right), l21, columns_of(a12, left, right))

        # The next panel is at the left end in LU, and in IMe at the right end unless the solve was
        # resumed from a checkpoint without a window.
        start, stop = 0, left
        if right < a12.columns:
            start, stop = right, a12.columns
        multiplier.start(
            columns_of(a22, start, stop), l21, columns_of(a12, start, stop),
            ends_in_triangle and stop == a12.columns,
        )
        try:
            if panel.stop < self.limit:
                self.launch_next_panel()
        finally:
            multiplier.finish(self.progress)
        if start and left:
            with nogil:
                multiplier.subtract(columns_of(a22, 0, left), l21, columns_of(a12, 0, left))

    def store(self, Panel panel):
        """Copy a factored panel into the matrix: its diagonal block, and L₂₁."""
        with nogil:
            copy_block(self.diagonal_block(panel), panel.lu11)
            copy_block(self.below_diagonal_block(panel), panel.l21)

    def progress(self):
        """Let MPI advance the pending messages. A failure is kept until the step ends.

        A half-updated matrix could not be recovered.
        """
        if self.failure:
            return
        try:
            if not self.workspace.panels.progress(self.step) and self.workspace.catch_up:
                self.workspace.catch_up.progress()
        except MPI.Exception as failure:
            self.failure = failure

    cdef int launch_next_panel(self) except -1:
        self.enter_part("panel", self.step + 1)
        try:
            if not self.failure:
                self.workspace.panels.launch(self.step + 1)
        except MPI.Exception as failure:
            self.failure = failure
        return self.begin("update")

    cdef int begin(self, str part) except -1:
        """Tell the observer that the named part of the current step is starting."""
        self.enter_part(part, self.step)
        return 0

    cdef int record_step(self, Panel panel) except -1:
        """Record a finished step's row interchanges and pivot sizes in the matrix's state."""
        cdef double smallest = self.state.smallest_pivot, largest = self.state.largest_pivot, size
        cdef Py_ssize_t row, partner
        for row in range(panel.start, panel.stop):
            self.all_pivot_rows[row] = partner = panel.pivot_rows[row - panel.start]
            self.row_order[row], self.row_order[partner] = (
                self.row_order[partner], self.row_order[row]
            )
            size = fabs(entry(panel.lu11, row - panel.start, row - panel.start))
            smallest = size if size < smallest else smallest
            largest = size if size > largest else largest
        self.step += 1
        self.state.smallest_pivot, self.state.largest_pivot = smallest, largest
        self.state.step = self.step
        return 0

    cdef Matrix diagonal_block(self, Panel panel) noexcept nogil:
        """Return the matrix's block at the top of a panel, which is empty on all ranks but one."""
        cdef Py_ssize_t top = self.rows.before(panel.start)
        return self.own_columns_of(panel, top, self.rows.before(panel.stop))

    cdef Matrix below_diagonal_block(self, Panel panel) noexcept nogil:
        """Return this rank's part of a panel's columns below their diagonal block."""
        return self.own_columns_of(panel, self.rows.before(panel.stop), self.local.rows)

    cdef Matrix own_columns_of(self, Panel panel, Py_ssize_t top, Py_ssize_t bottom) noexcept nogil:
        cdef Py_ssize_t left = self.columns.before(panel.start)
        cdef bint is_here = self.columns.owns(panel.start) and not self.is_spare
        cdef Matrix rows = rows_of(self.local, top, bottom if is_here else top)
        return columns_of(rows, left, left + panel.lu11.columns)
