"""One table on its way from entries to factors, with its buffers, protection and checkpoints."""

import time
from abc import abstractmethod

import numpy as np

from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import Table
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.elimination.equilibration import power_of_two_scales
from solvemeter.solvers.elimination.pipeline import Pipeline, Workspace
from solvemeter.solvers.methods.base import Method
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience import schedule
from solvemeter.solvers.resilience.disk import DiskCheckpoints
from solvemeter.solvers.resilience.process_group import Team
from solvemeter.solvers.resilience.protection import Protection


class Elimination(Method):
    """A method that eliminates one panel a step, and can be recovered between any two.

    Its solutions are those of the table's scaled system, as parts that add up over the ranks.
    """

    protection: type[Protection]

    @abstractmethod
    def eliminate(self, table: Table, pipeline: Pipeline) -> None:
        """Take the steps from the table's own to the last."""

    @abstractmethod
    def solve_carried(self, table: Table, grid: Grid) -> Reals:
        """For the right-hand sides that went through the elimination."""

    @abstractmethod
    def solve_further(self, table: Table, grid: Grid, b: Reals) -> Reals:
        """From the kept factors, in O(n²), for a `b` that every rank has."""

    def keeps_factors(self, plan: Plan) -> bool:
        """Return whether an elimination by this plan leaves what `solve_further` needs."""
        return plan.keeps_factors

    @abstractmethod
    def live_blocks(self, table: Table) -> list[Reals]:
        """What the rest of the solve still reads, and so what a checkpoint on disk holds."""


class Factorisation:
    """Every method is collective over the team's grid, spares included."""

    def __init__(
        self, method: Elimination, table: Table, team: Team, observer: Observer, is_fallback: bool
    ) -> None:
        self.table, self._method, self._team, self._observer = table, method, team, observer
        self.protection = (method.protection if table.plan.tolerance else Protection)(table)
        self.workspace: Workspace | None = None
        self.is_finished = False
        self.disk = None
        if team.plan.checkpointing.directory is not None:
            self.disk = DiskCheckpoints(team.plan, method.live_blocks, is_fallback)

    @property
    def has_whole_factors(self) -> bool:
        return self._method.keeps_factors(self.table.plan) and self.table.ledger.has_whole_factors

    def allocate(self) -> None:
        """Before any timed phase, where it can be."""
        if self.workspace is None and self._team.grid.position:
            has_catch_ups = self._method.catch_ups(self.table.plan) > 0
            self.workspace = Workspace(self.table, self._team.grid.is_spare, has_catch_ups)
        self.protection.allocate()

    def keep_only_factors(self) -> None:
        self.workspace, self.protection = None, Protection(self.table)

    def wipe(self) -> None:
        self.table.wipe()
        self.protection.wipe()
        if self.workspace:
            self.workspace.wipe()

    def eliminate(self) -> None:
        table, team, ledger = self.table, self._team, self.table.ledger
        self._checkpoint_due = schedule.first_checkpoint_step(table.plan, ledger.step)
        self._worked_since = ledger.step, time.perf_counter()
        if self.workspace:
            confirm = team.confirm if self.protection.needs_lockstep else lambda: None
            hooks = self._observer, self._between_steps, confirm
            self._method.eliminate(table, Pipeline(table, team.grid, self.workspace, *hooks))
            self.workspace.drain()
        while ledger.step < table.plan.steps:  # A spare outside the grid joins the checkpoints.
            self._between_steps()
            ledger.step += 1
        self._between_steps()
        pivots = team.grid.comm.bcast((ledger.smallest_pivot, ledger.largest_pivot))
        self.smallest_pivot, self.largest_pivot = pivots
        self.is_finished = True

    def solve_carried(self) -> Doubles:
        """The scaled system's x, on every rank."""
        grid, plan = self._team.grid, self.table.plan
        x = np.zeros((plan.size, plan.nrhs))
        if not grid.is_spare and plan.nrhs:
            x += self._method.solve_carried(self.table, grid)
        messages.reduce_to_all(grid.comm, x)
        return x

    def solve_further(self, b: Doubles, in_double: bool = False) -> Doubles:
        """The scaled system's x, on every rank. It computes as the factors do, or `in_double`."""
        grid, x = self._team.grid, np.zeros(b.shape)
        # Single precision could not hold every b.
        scales = power_of_two_scales(abs(b).max(axis=0))
        if grid.position:
            rounded = np.ascontiguousarray(
                b * scales, float if in_double else self.table.plan.dtype
            )
            x += self._method.solve_further(self.table, grid, rounded)
        messages.reduce_to_all(grid.comm, x)
        return x / scales

    def _between_steps(self) -> None:
        plan, step = self.table.plan, self.table.ledger.step
        self._team.detect_failures()
        if plan.takes_checkpoints and self._checkpoint_due <= step < plan.steps:
            self._checkpoint(step)
        self._observer.reach_step(step, plan.steps)

    def _checkpoint(self, step: int) -> None:
        team, halfway = self._team, self._observer.reach_middle_of_checkpoint
        team.synchronise()
        self._observer.enter_phase("checkpoint")
        began = time.perf_counter()
        if self.disk:
            self.protection.checkpoint(team.grid, lambda: None)
            if cause := self.disk.write(self.table, team.grid, halfway):
                self._observer.miss_checkpoint(step, cause)
        else:
            self.protection.checkpoint(team.grid, halfway)
        team.synchronise()
        self.protection.commit()

        previous_step, work_began = self._worked_since
        due = schedule.next_checkpoint_step(
            self.table.plan, previous_step, step, began - work_began, time.perf_counter() - began
        )
        self._checkpoint_due = team.grid.comm.bcast(due)
        self._worked_since = step, time.perf_counter()
        self._observer.enter_phase("solve")
