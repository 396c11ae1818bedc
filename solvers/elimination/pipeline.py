"""The steps that LU and IMe share: panel, swap, triangular solve and update, with look-ahead."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from solvemeter.kernels._dense import solve_unit_lower
from solvemeter.kernels.arrays import Reals, poison
from solvemeter.kernels.products import Multiplier
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.elimination.catch_up import CatchUp
from solvemeter.solvers.elimination.panel import Panel, Panels
from solvemeter.solvers.elimination.swaps import DistributedSwaps, LocalSwaps
from solvemeter.solvers.observer import Observer


class Workspace:
    """All the buffers that the elimination loop needs, allocated before it starts."""

    def __init__(self, matrix: LocalMatrix, is_spare: bool, has_catch_ups: bool) -> None:
        self.multiplier = Multiplier(matrix.plan.dtype)
        self.panels = Panels(matrix, self.multiplier)
        self.catch_up = CatchUp(matrix, is_spare, self.multiplier) if has_catch_ups else None
        self.swaps = LocalSwaps(matrix) if matrix.plan.grid[0] == 1 else DistributedSwaps(matrix)

    def progress(self) -> None:
        """Let MPI advance the pending messages, without waiting for them."""
        self.panels.progress()
        if self.catch_up:
            self.catch_up.progress()

    def drain(self) -> None:
        """Wait until all pending messages are complete."""
        self.panels.drain()
        if self.catch_up:
            self.catch_up.drain()

    def wipe(self) -> None:
        """Overwrite every buffer with invalid values, to simulate the loss of this rank."""
        self.panels.wipe()
        self.swaps.wipe()
        poison(self.multiplier.scratch)
        if self.catch_up:
            self.catch_up.wipe()


@dataclass
class Pipeline:
    """The operations of an elimination step, for one pass from the current step to the last.

    `before_step` is called between steps, while the matrix is consistent. `before_changes` is
    called in each step after all the data that it needs has arrived, and before it changes the
    matrix.
    """

    matrix: LocalMatrix
    grid: Grid
    workspace: Workspace
    observer: Observer
    before_step: Callable[[], None]
    before_changes: Callable[[], None]
    _limit: int = 0
    _failure: "MPI.Exception | None" = None

    def panels(self, limit: int) -> Iterator[Panel]:
        """Yield each remaining panel before column `limit`, factored and broadcast.

        The factors satisfy P·[A₁₁; A₂₁] = [L₁₁; L₂₁]·U₁₁. The caller must call `update` for each
        panel, which launches the next. A step is recorded when the caller's loop body ends.
        """
        state, panels, self._limit = self.matrix.state, self.workspace.panels, limit
        steps = range(state.step, -(-limit // self.matrix.plan.block))
        if steps:
            self.begin("panel")
            panels.launch(self.grid, state.step)
            panels.drain()  # No update overlaps the first panel, so every rank waits for it.
        for step in steps:
            self.before_step()
            self.begin("panel")
            panel = panels.receive(self.grid, step)
            yield panel
            state.record_step(panel.start, panel.pivot_rows, panel.lu11.diagonal())
            if self._failure:
                raise self._failure
        self.observer.enter_part("other")

    def begin(self, part: str) -> None:
        """Tell the observer that the named part of the current step is starting."""
        self.observer.enter_part(part, self.matrix.state.step)

    def swap(self, panel: Panel, columns: slice) -> Reals:
        """Apply the panel's interchanges to the local `columns`, and return the pivot rows.

        The result has the entries of those rows in `columns`, on every process row. Collective.
        """
        self.begin("swap")
        self.workspace.swaps.fetch(self.grid.along_column, panel, columns)
        self.before_changes()
        return self.workspace.swaps.apply(panel, columns)

    def solve_triangular(self, panel: Panel, pivot_rows: Reals) -> None:
        """Overwrite `pivot_rows` with L₁₁⁻¹·`pivot_rows`, using the panel's L₁₁."""
        self.begin("triangular solve")
        solve_unit_lower(panel.lu11, pivot_rows)

    def update(
        self, panel: Panel, pivot_rows: Reals, columns: slice, ends_in_triangle: bool = False
    ) -> None:
        """Subtract L₂₁·`pivot_rows` from the local `columns` of the rows below the panel.

        Any next panel is updated and factored first, so that its broadcast overlaps the rest of the
        update. `ends_in_triangle` says that the last block of `pivot_rows` is lower triangular.
        """
        self.begin("update")
        matrix, next_step = self.matrix, self.matrix.state.step + 1
        subtract_product = self.workspace.multiplier.subtract
        below = matrix.local[matrix.rows.span(panel.stop), columns]
        ahead = slice(0, 0)
        if panel.stop < self._limit:
            if matrix.columns.owns(panel.stop) and not self.grid.is_spare:
                span = matrix.columns.span(*matrix.plan.panel_columns(next_step))
                ahead = slice(span.start - columns.start, span.stop - columns.start)
                subtract_product(below[:, ahead], panel.l21, pivot_rows[:, ahead])
            self.observer.enter_part("panel", next_step)
            with self._deferring_mpi_failure():
                self.workspace.panels.launch(self.grid, next_step)
            self.begin("update")

        left, right = slice(0, ahead.start), slice(ahead.stop, None)
        pause = self._progress if self.grid.along_row.size > 1 else None
        subtract_product(below[:, left], panel.l21, pivot_rows[:, left], pause=pause)
        subtract_product(below[:, right], panel.l21, pivot_rows[:, right], ends_in_triangle, pause)

    def _progress(self) -> None:
        if not self._failure:
            with self._deferring_mpi_failure():
                self.workspace.progress()

    @contextmanager
    def _deferring_mpi_failure(self) -> Iterator[None]:
        """Catch an MPI failure and keep it until the step ends.

        A half-updated matrix could not be recovered.
        """
        try:
            yield
        except MPI.Exception as failure:
            self._failure = failure
