"""The steps that LU and IMe share: panel, swap, triangular solve and update, with look-ahead."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from solvemeter.kernels._dense import solve_unit_lower
from solvemeter.kernels.arrays import Reals, poison
from solvemeter.kernels.products import Multiplier
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import Table
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.elimination.catch_up import CatchUp
from solvemeter.solvers.elimination.panel import Panel, Panels
from solvemeter.solvers.elimination.swaps import DistributedSwaps, LocalSwaps
from solvemeter.solvers.observer import Observer


class Workspace:
    """Every buffer that the loop needs, allocated before it starts."""

    def __init__(self, table: Table, is_spare: bool, has_catch_ups: bool) -> None:
        self.multiplier = Multiplier(table.plan.dtype)
        self.panels = Panels(table, self.multiplier)
        self.catch_up = CatchUp(table, is_spare, self.multiplier) if has_catch_ups else None
        self.swaps = LocalSwaps(table) if table.plan.grid[0] == 1 else DistributedSwaps(table)

    def progress(self) -> None:
        self.panels.progress()
        if self.catch_up:
            self.catch_up.progress()

    def drain(self) -> None:
        self.panels.drain()
        if self.catch_up:
            self.catch_up.drain()

    def wipe(self) -> None:
        self.panels.wipe()
        self.swaps.wipe()
        poison(self.multiplier.scratch)
        if self.catch_up:
            self.catch_up.wipe()


@dataclass
class Pipeline:
    """One pass from the table's current step to the last.

    `before_step` is called while the table is whole. `before_changes` is called in each step after
    all that it needs has arrived, and before it changes the table.
    """

    table: Table
    grid: Grid
    workspace: Workspace
    observer: Observer
    before_step: Callable[[], None]
    before_changes: Callable[[], None]
    _limit: int = 0
    _failure: "MPI.Exception | None" = None

    def panels(self, limit: int) -> Iterator[Panel]:
        """Each remaining panel before column `limit`, factored: P·[A₁₁; A₂₁] = [L₁₁; L₂₁]·U₁₁."""
        ledger, panels, self._limit = self.table.ledger, self.workspace.panels, limit
        steps = range(ledger.step, -(-limit // self.table.plan.block))
        if steps:
            self.begin("panel")
            panels.launch(self.grid, ledger.step)
            panels.drain()  # Every rank is waiting for this one.
        for step in steps:
            self.before_step()
            self.begin("panel")
            panel = panels.receive(self.grid, step)
            yield panel
            ledger.record_step(panel.start, panel.pivot_rows, panel.lu11.diagonal())
            if self._failure:
                raise self._failure
        self.observer.enter_part("other")

    def begin(self, part: str) -> None:
        """Tell the observer that this part of the current step comes next."""
        self.observer.enter_part(part, self.table.ledger.step)

    def swap(self, panel: Panel, columns: slice) -> Reals:
        """Apply the panel's interchanges to the local `columns`, and return the pivot rows."""
        self.begin("swap")
        self.workspace.swaps.fetch(self.grid.along_column, panel, columns)
        self.before_changes()
        return self.workspace.swaps.apply(panel, columns)

    def solve_triangular(self, panel: Panel, pivot_rows: Reals) -> None:
        """pivot_rows ← L₁₁⁻¹·pivot_rows."""
        self.begin("triangular solve")
        solve_unit_lower(panel.lu11, pivot_rows)

    def update(
        self, panel: Panel, pivot_rows: Reals, columns: slice, ends_in_triangle: bool = False
    ) -> None:
        """Rows below the panel -= L₂₁·pivot_rows. The next panel goes first, and then travels.

        `ends_in_triangle` says that the last block of `pivot_rows` is lower triangular.
        """
        self.begin("update")
        table, next_step = self.table, self.table.ledger.step + 1
        subtract_product = self.workspace.multiplier.subtract
        below = table.local[table.rows.span(panel.stop), columns]
        ahead = slice(0, 0)
        if panel.stop < self._limit:
            if table.columns.owns(panel.stop) and not self.grid.is_spare:
                span = table.columns.span(*table.plan.panel_columns(next_step))
                ahead = slice(span.start - columns.start, span.stop - columns.start)
                subtract_product(below[:, ahead], panel.l21, pivot_rows[:, ahead])
            self.observer.enter_part("panel", next_step)
            with self._finishing_the_step_first():
                self.workspace.panels.launch(self.grid, next_step)
            self.begin("update")

        left, right = slice(0, ahead.start), slice(ahead.stop, None)
        pause = self._progress if self.grid.along_row.size > 1 else None
        subtract_product(below[:, left], panel.l21, pivot_rows[:, left], pause=pause)
        subtract_product(below[:, right], panel.l21, pivot_rows[:, right], ends_in_triangle, pause)

    def _progress(self) -> None:
        if not self._failure:
            with self._finishing_the_step_first():
                self.workspace.progress()

    @contextmanager
    def _finishing_the_step_first(self) -> Iterator[None]:
        """Hold back an MPI failure: a half-updated table could not be recovered."""
        try:
            yield
        except MPI.Exception as failure:
            self._failure = failure
