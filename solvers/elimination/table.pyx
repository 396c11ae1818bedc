"""The steps that IMe adds to those of the pipeline. `methods/ime.py` explains the notation."""

cimport cython

from solvemeter.kernels._matrix cimport (
    Matrix, columns_from, columns_of, entry, rows_from, rows_of, set_entry,
)
from solvemeter.kernels._rows cimport add_block, copy_block, zero_block
from solvemeter.solvers.distribution.layout cimport Axis
from solvemeter.solvers.elimination.catch_up cimport CatchUp
from solvemeter.solvers.elimination.panel cimport Panel
from solvemeter.solvers.elimination.pipeline cimport Pipeline, PivotRows

from solvemeter.solvers.distribution.mpi import MPI


@cython.final
cdef class Table:
    """IMe's operations on a rank's part of its table, or on a spare's checksum of a process row."""

    cdef Pipeline pipeline
    cdef CatchUp product
    cdef Axis columns
    cdef Py_ssize_t group_width

    def __init__(self, Pipeline pipeline):
        self.pipeline, self.product = pipeline, pipeline.workspace.catch_up
        self.columns = pipeline.columns
        self.group_width = pipeline.workspace.matrix.plan.group_width

    def catch_up(self):
        """Bring the next group of panels up to date, and extend the window to include it.

        A group has one panel for each process column, and the window is the leading columns that
        the steps update. The first group needs no product.
        """
        cdef Pipeline pipeline = self.pipeline
        cdef Py_ssize_t retired = pipeline.state.window
        cdef Py_ssize_t window = min(pipeline.size, retired + self.group_width)
        cdef Matrix negated_product, group
        if retired:
            pipeline.observer.begin_operation("catch-up", pipeline.step)
            pipeline.begin("catch-up")
            negated_product = self.product.negated_product(pipeline.grid, retired)
            pipeline.observer.reach_middle_of_operation("catch-up", retired // self.group_width)
            if pipeline.before_changes:
                pipeline.before_changes()
            group = rows_from(pipeline.local, pipeline.rows.before(retired))
            group = columns_of(group, self.columns.before(retired), self.columns.before(window))
            with nogil:
                add_block(group, -1, negated_product)
        pipeline.state.window = window

    def look_ahead(self, Panel panel):
        """Start the next catch-up's messages if the swapped panel is the last of its group."""
        cdef Pipeline pipeline = self.pipeline
        if panel.stop == pipeline.limit < pipeline.size:
            try:
                self.product.send_retired_rows(pipeline.grid.along_row, panel.stop)
            except MPI.Exception as failure:  # The step must be finished first.
                pipeline.failure = failure

    def pass_to_e(self, Panel panel, PivotRows pivot_rows):
        """Turn the panel's columns into columns of E: the identity on top, and zeros below.

        The identity goes into `pivot_rows`, the panel's rows of the window, and the zeros into the
        matrix. A spare adjusts its checksum to match.
        """
        if self.pipeline.is_spare:
            # The old panel may stay in the checksum: the update cancels it, and leaves U₁₁ on top.
            self.add_identity(panel, pivot_rows, self.weight_of(panel))
        elif self.columns.owns(panel.start):
            zero_block(self.place_of(panel, pivot_rows))
            self.add_identity(panel, pivot_rows, 1)
            zero_block(self.pipeline.below_diagonal_block(panel))

    def ends_with(self, Panel panel):
        """Return whether this rank's part of the window ends with the panel's columns.

        The pivot rows then end in the lower triangle L₁₁⁻¹, whose zeros the update can skip. The
        result is False on a spare.
        """
        is_last = self.columns.before(panel.stop) == self.columns.before(self.pipeline.limit)
        return is_last and self.columns.owns(panel.start) and not self.pipeline.is_spare

    def keep_u11(self, Panel panel, PivotRows pivot_rows):
        """Store U₁₁ in the upper triangle of the diagonal block, for later right-hand sides.

        A spare instead takes the identity that `pass_to_e` added out of its checksum.
        """
        cdef Matrix diagonal = self.pipeline.diagonal_block(panel), row
        cdef Py_ssize_t i
        if self.pipeline.is_spare:
            self.add_identity(panel, pivot_rows, -self.weight_of(panel))
        for i in range(diagonal.rows):
            row = columns_from(rows_of(diagonal, i, i + 1), i)
            copy_block(row, columns_from(rows_from(panel.lu11, i), i))

    cdef Matrix place_of(self, Panel panel, PivotRows pivot_rows) noexcept:
        """Return the columns of the pivot rows in which the panel's owner has the panel."""
        cdef Py_ssize_t left = panel.start // self.group_width * self.columns.block
        return columns_of(pivot_rows.entries, left, left + panel.stop - panel.start)

    cdef void add_identity(self, Panel panel, PivotRows pivot_rows, double weight) noexcept:
        cdef Matrix square = self.place_of(panel, pivot_rows)
        cdef Py_ssize_t i
        for i in range(square.rows):
            set_entry(square, i, i, entry(square, i, i) + weight)

    cdef double weight_of(self, Panel panel) except? -1:
        """Return the weight of the panel's process column in this spare's checksum."""
        spare = self.pipeline.grid.along_row.rank - self.columns.processes
        return self.pipeline.workspace.checksum_weights[spare, self.columns.owner(panel.start)]
