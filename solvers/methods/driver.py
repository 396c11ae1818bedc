"""What LU and IMe share: load, protect, eliminate, and recover as often as it takes."""

import time
from abc import abstractmethod
from enum import Enum, auto

import numpy as np

from solvemeter.errors import InputError, SingularMatrixError, UnrecoverableError
from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.table import Ledger, Table
from solvemeter.solvers.elimination.pipeline import Pipeline, Workspace
from solvemeter.solvers.methods.base import Method
from solvemeter.solvers.observer import Observer, SimulatedLoss
from solvemeter.solvers.resilience import schedule
from solvemeter.solvers.resilience.disk import DiskCheckpoints
from solvemeter.solvers.resilience.protection import Protection
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.loading import load_system

_Outcome = Solution | InputError | SingularMatrixError | UnrecoverableError


class PanelMethod(Method):
    """A method that eliminates one panel a step, and can be recovered between any two."""

    protection: type[Protection]

    def prepare(self, table: Table, grid: Grid) -> None:
        """Change the loaded table before it is protected."""

    @abstractmethod
    def eliminate(self, table: Table, pipeline: Pipeline) -> None:
        """Take the steps from the table's own to the last."""

    @abstractmethod
    def own_part_of_solution(self, table: Table, grid: Grid) -> Doubles:
        """x is the sum of these over the compute ranks."""

    @abstractmethod
    def live_blocks(self, table: Table) -> list[Reals]:
        """What the rest of the solve still reads, and so what a checkpoint on disk holds."""

    def solve(self, system: System, team: Team, observer: Observer) -> Solution:
        # An overflow shows as a failed residual; a warning from every rank would add nothing.
        with np.errstate(all="ignore"):
            outcome = team.conclude(_Solve(self, system, team, observer).run())
        if isinstance(outcome, Solution):
            return outcome
        raise outcome or UnrecoverableError("every rank that knew the solution was lost")


class _State(Enum):
    NOT_LOADED = auto()
    WHOLE = auto()
    LOST = auto()


class _Solve:
    def __init__(self, method: PanelMethod, system: System, team: Team, observer: Observer) -> None:
        self.method, self.system, self.team, self.observer = method, system, team, observer
        self.plan, self.was_recovered = team.plan, False
        self.state = _State.LOST if team.is_replacement else _State.NOT_LOADED
        self.disk = None
        if self.plan.checkpointing.directory is not None:
            self.disk = DiskCheckpoints(self.plan, method.live_blocks)
        self.workspace: Workspace | None = None
        self.abandoned_workspaces: list[Workspace | None] = []

    def run(self) -> _Outcome | None:
        try:
            if not self.team.await_rank():
                return None
            self.observer.enter_phase("recover" if self.team.is_replacement else "generate")
            self.table = Table(self.plan, self.team.grid.position)
            protection_type = self.method.protection if self.plan.tolerance else Protection
            self.protection = protection_type(self.table)
            while (outcome := self._attempt()) is None:
                self.team.await_rank()
        except UnrecoverableError as error:
            return error
        self.observer.enter_phase("verify")
        return outcome

    def _attempt(self) -> _Outcome | None:
        """Run until the end, or until ranks are lost."""
        try:
            try:
                outcome = self._reach_outcome()
            except SimulatedLoss as loss:
                self._simulate_loss(loss)
                return None
            self.team.synchronise()
        except Exception as failure:
            if not self.team.is_process_failure(failure):
                raise
            self.observer.enter_phase("recover")
            # Messages that were under way may still arrive in its buffers.
            self.abandoned_workspaces.append(self.workspace)
            self.workspace = None
            self.team.regroup()
            return None
        return outcome

    def _reach_outcome(self) -> _Outcome:
        if self.workspace is None and self.team.grid.position:
            self.workspace = Workspace(self.table)
        states = self.team.grid.comm.allgather(self.state)
        lost = [rank for rank, state in enumerate(states) if state is _State.LOST]
        if lost:
            self.observer.lose_ranks(lost)
        try:
            if _State.NOT_LOADED in states:
                self._start()
            else:
                self._recover(lost)
            if lost:
                self.observer.recover_at(self.table.ledger.step)
            self.observer.enter_phase("solve")
            return self._eliminate()
        except (InputError, SingularMatrixError, UnrecoverableError) as error:
            return error

    def _start(self) -> None:
        """The only place that reads the input."""
        table, grid, observer = self.table, self.team.grid, self.observer
        observer.enter_phase("generate")
        table.ledger = Ledger.blank(self.plan.size)
        resumed = self.disk and self.disk.open(self.system, table, grid, observer)
        if resumed:
            observer.resume_at(table.ledger.step)
        else:
            load_system(self.system, self.plan, grid, table.local)
        if self.disk and self.plan.checkpointing.force and not resumed:
            self.disk.clear(grid)  # Only now, so that bad input costs no checkpoint.
        self.team.synchronise()

        observer.enter_phase("encode" if self.plan.tolerance else "solve")
        if not resumed:
            self.method.prepare(table, grid)
        if self.plan.tolerance:
            self.protection.encode(grid)
            self.team.synchronise()
            self.protection.commit()
        self.state = _State.WHOLE

    def _recover(self, lost: list[int]) -> None:
        self.protection.recover(self.team.grid, lost)
        self.team.synchronise()
        self.state, self.was_recovered = _State.WHOLE, True
        self.protection.renew(self.team.grid, lost, self.team.confirm)

    def _eliminate(self) -> Solution:
        table, grid, plan = self.table, self.team.grid, self.plan
        self.checkpoint_due = schedule.first_checkpoint_step(plan, table.ledger.step)
        self.worked_since = table.ledger.step, time.perf_counter()
        if self.workspace:
            confirm = self.team.confirm if self.protection.needs_lockstep else lambda: None
            pipeline = Pipeline(table, grid, self.workspace, self._between_steps, confirm)
            self.method.eliminate(table, pipeline)
        else:
            for step in range(table.ledger.step, plan.steps + 1):
                table.ledger.step = step
                self._between_steps()

        # Like LAPACK, elimination goes on past a zero pivot, which keeps the spares in step.
        smallest, largest = grid.comm.bcast(
            (table.ledger.smallest_pivot, table.ledger.largest_pivot)
        )
        if smallest == 0:
            raise SingularMatrixError.at_zero_pivot(plan.precision)
        x = np.zeros((plan.size, plan.nrhs))
        if not grid.is_spare:
            x = self.method.own_part_of_solution(table, grid)
        messages.reduce_to_all(grid.comm, x)
        pivot_ratio = smallest / largest if largest else np.nan
        return Solution(x.astype(plan.dtype), pivot_ratio, self.was_recovered)

    def _between_steps(self) -> None:
        step = self.table.ledger.step
        self.team.detect_failures()
        if self.plan.takes_checkpoints and self.checkpoint_due <= step < self.plan.steps:
            self._checkpoint(step)
        self.observer.reach_step(step, self.plan.steps)

    def _checkpoint(self, step: int) -> None:
        grid, halfway = self.team.grid, self.observer.reach_middle_of_checkpoint
        self.team.synchronise()
        self.observer.enter_phase("checkpoint")
        began = time.perf_counter()
        if self.disk:
            self.protection.checkpoint(grid, lambda: None)
            self.disk.write(self.table, grid, halfway)
        else:
            self.protection.checkpoint(grid, halfway)
        self.team.synchronise()
        self.protection.commit()

        previous_step, work_began = self.worked_since
        due = schedule.next_checkpoint_step(
            self.plan, previous_step, step, began - work_began, time.perf_counter() - began
        )
        self.checkpoint_due = grid.comm.bcast(due)
        self.worked_since = step, time.perf_counter()
        self.observer.enter_phase("solve")

    def _simulate_loss(self, loss: SimulatedLoss) -> None:
        """The process stands in for its own replacement."""
        self.observer.enter_phase("inject")
        if self.workspace:
            self.workspace.panels.drain()
        if self.team.rank in loss.ranks:
            self.state = _State.LOST
            for state in (self.table, self.workspace, self.protection):
                if state:
                    state.wipe()
        self.team.synchronise()
        self.observer.enter_phase("recover")
