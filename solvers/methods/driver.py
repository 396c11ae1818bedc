"""What LU and IMe derive from.

What LU and IMe share: load, protect, eliminate, solve, and recover as often as it takes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

import numpy as np

from solvemeter.errors import InputError, UnrecoverableError
from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution.local_matrix import Ledger, Table
from solvemeter.solvers.elimination.equilibration import equation_norms, equilibrate
from solvemeter.solvers.elimination.pipeline import Workspace
from solvemeter.solvers.methods.factorisation import Elimination, Factorisation
from solvemeter.solvers.methods.final_solve import Answering, SinglePrecisionFailed
from solvemeter.solvers.methods.refinement import Original
from solvemeter.solvers.observer import Observer, SimulatedLoss
from solvemeter.solvers.resilience.disk import has_fallback
from solvemeter.solvers.resilience.process_group import Team
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.loading import load_system
from solvemeter.solvers.systems.rhs import DerivedSystem
from solvemeter.solvers.verification.checking import Inverse

_Outcome = Solution | InputError | UnrecoverableError


class _State(Enum):
    NOT_LOADED = auto()
    WHOLE = auto()
    LOST = auto()


class Driver:
    """A solve in place works in `own_array`, which holds this rank's share of Aᵀ.

    A mixed solve has an `original` beside its single-precision `factorisation`. If it falls back,
    the original becomes the table of a new one.
    """

    factorisation: Factorisation

    def __init__(
        self,
        method: Elimination,
        system: System,
        team: Team,
        observer: Observer,
        own_array: Reals | None = None,
    ) -> None:
        self.method, self.system, self.team, self.observer = method, system, team, observer
        self.plan, self._own_array = team.plan, own_array
        self.answering = Answering(team, observer)
        self.original: Original | None = None
        self._state = _State.LOST if team.is_replacement else _State.NOT_LOADED
        self._has_fallen_back: bool | None = None  # Unknown until the tables are allocated.
        self._abandoned_workspaces: list[Workspace | None] = []
        self._unchecked: Solution | None = None

    def solve(self, rhs: Doubles | None = None, verified: bool = False) -> Solution:
        """Solve for `rhs`, or else for the right-hand sides that the plan carries.

        On a team that is assembled anew, a later call uses the factors of the first.
        """
        self._unchecked = None
        # An overflow shows as a failed residual; a warning from every rank would add nothing.
        with np.errstate(all="ignore"):
            outcome = self.team.conclude(self._attempt_until_done(rhs, verified))
        if isinstance(outcome, Solution):
            return outcome
        raise outcome or UnrecoverableError("every rank that knew the solution was lost")

    @contextmanager
    def inverse(self) -> Iterator[Inverse]:
        """Lend out the finished factors, for solves of which the observer is not told."""
        self.team.assemble()
        yield self.answering.inverse(self.factorisation, self.original, self.system)
        self.team.conclude(None)

    def _attempt_until_done(self, rhs: Doubles | None, verified: bool) -> _Outcome | None:
        try:
            if not self.team.await_rank():
                return None
            if self._state is not _State.WHOLE:
                self.observer.enter_phase("recover" if self.team.is_replacement else "generate")
            was_interrupted = False
            while (outcome := self._attempt(rhs, verified, was_interrupted)) is None:
                was_interrupted = True
                self.team.await_rank()
        except UnrecoverableError as error:
            return error
        self.observer.enter_phase("verify")
        return outcome

    def _attempt(
        self, rhs: Doubles | None, verified: bool, was_interrupted: bool
    ) -> _Outcome | None:
        """Run until the end, or until ranks are lost."""
        outcome: _Outcome
        try:
            try:
                self._make_whole(was_interrupted)
                outcome = self._answer(rhs, verified)
            except (InputError, UnrecoverableError) as error:
                outcome = error
            except SimulatedLoss as loss:
                self._simulate_loss(loss)
                return None
            self.team.synchronise()
        except Exception as failure:
            if not self.team.is_process_failure(failure):
                raise
            if self._unchecked:  # Every survivor has x, so they can check it without the factors.
                self.team.dissolve()
                return self._unchecked
            self.observer.enter_phase("recover")
            if self._has_fallen_back is not None:
                # Messages that were under way may still arrive in its buffers.
                self._abandoned_workspaces.append(self.factorisation.workspace)
                self.factorisation.workspace = None
            self.team.regroup()
            return None
        return outcome

    def _make_whole(self, was_interrupted: bool) -> None:
        standing = self._state, self._has_fallen_back
        states, fallbacks = zip(*self.team.grid.comm.allgather(standing), strict=True)
        lost = [rank for rank, state in enumerate(states) if state is _State.LOST]
        if lost:
            self.observer.lose_ranks(lost)
        if _State.NOT_LOADED in states:
            self._start()
        elif lost or was_interrupted:
            self._recover(lost, any(fallbacks))
        if lost:
            self.observer.recover_at(self.factorisation.table.ledger.step)

    def _answer(self, rhs: Doubles | None, verified: bool) -> Solution:
        while True:
            self.observer.enter_phase("solve")
            if not self.factorisation.is_finished:
                self.factorisation.eliminate()
            try:
                solution = self.answering.answer(self.factorisation, self.original, rhs)
                return self._check(solution, rhs) if verified else solution
            except SinglePrecisionFailed as failure:
                cause, refinement_steps = failure.args
            self._fall_back(refinement_steps)
            self.observer.note(f"{cause}, so the matrix was factored again in double precision")

    def _check(self, solution: Solution, rhs: Doubles | None) -> Solution:
        if not self.factorisation.has_whole_factors:
            return solution
        self.team.synchronise()
        self._unchecked = solution
        self.observer.enter_phase("verify")
        system = self.system if rhs is None else DerivedSystem(self.system, rhs)
        return self.answering.check(self.factorisation, self.original, system, solution)

    def _allocate(self, has_fallen_back: bool) -> None:
        """The tables that a rank needs before or after a fallback, unless it has them."""
        plan, grid = self.plan, self.team.grid
        if self._has_fallen_back is not has_fallen_back:
            self.original = None
            if plan.is_mixed and not has_fallen_back:
                position = None if grid.is_spare else grid.position
                self.original = Original(Table(plan.in_double(), position, self._own_array))
                table = Table(plan.in_single(), grid.position)
            else:
                table_plan = plan.in_double() if has_fallen_back else plan
                table = Table(table_plan, grid.position, self._own_array)
            self.factorisation = self._factorisation_of(table, has_fallen_back)
            self._has_fallen_back = has_fallen_back
        self.factorisation.allocate()
        self.factorisation.is_finished = False

    def _factorisation_of(self, table: Table, is_fallback: bool) -> Factorisation:
        return Factorisation(self.method, table, self.team, self.observer, is_fallback)

    def _start(self) -> None:
        """The only place that reads the input."""
        self.observer.enter_phase("generate")
        resumed = self._load()
        self.team.synchronise()

        self.observer.enter_phase("encode" if self.plan.tolerance else "solve")
        self._prepare(resumed)
        if self.plan.tolerance:
            protection = self.factorisation.protection
            if self.original:
                self.original.encode(self.team.grid, protection)
            protection.encode(self.team.grid)
            self.team.synchronise()
            protection.commit()
        self._state = _State.WHOLE

    def _load(self) -> bool:
        """Returns whether the factorisation goes on from a checkpoint on disk."""
        grid, options = self.team.grid, self.plan.checkpointing
        resumes_fallback = self.plan.is_mixed and options.resume and has_fallback(self.plan, grid)
        self._allocate(resumes_fallback)
        table, disk = self.factorisation.table, self.factorisation.disk
        table.ledger = Ledger.blank(self.plan.size)
        resumed = bool(disk and disk.open(self.system, table, grid, self.observer))
        if resumed:
            self.observer.resume_at(table.ledger.step)
        if resumes_fallback:
            self.observer.note("it had fallen back on double precision before it was resumed")

        if self.original:
            self.original.table.ledger = Ledger.blank(
                self.plan.size, table.ledger.system_fingerprint
            )
            table = self.original.table
        if not self.plan.is_in_place and (self.original or not resumed):
            load_system(self.system, table.plan, grid, table.local)
        if disk and options.force and not resumed:
            disk.clear(grid)  # Only now, so that bad input costs no checkpoint.
        return resumed

    def _prepare(self, resumed: bool) -> None:
        table, grid = self.factorisation.table, self.team.grid
        if self.original:
            equilibrate(self.original.table, grid)
        if resumed:
            return
        if self.original:
            self.original.round_into(table, grid)
        elif self.method.recovers_inexactly or not self.plan.is_benchmark:
            equilibrate(table, grid)
        if self.original or self.plan.is_in_place:
            weights = 1 / table.ledger.unknown_scales
            table.ledger.equation_norms = equation_norms(table, grid, weights)

    def _recover(self, lost: list[int], has_fallen_back: bool) -> None:
        self._allocate(has_fallen_back)
        protection, grid = self.factorisation.protection, self.team.grid
        protection.recover(grid, lost)
        if self.original:
            self.original.recover(grid, protection, lost)
        self.team.synchronise()
        self._state, self.answering.was_recovered = _State.WHOLE, True
        protection.renew(grid, lost, self.team.confirm)

    def _fall_back(self, refinement_steps: int) -> None:
        """The single-precision table stays protected until all agree that the original is."""
        assert self.original
        grid = self.team.grid
        self.observer.enter_phase("encode" if self.plan.tolerance else "solve")
        own_array = None if grid.is_spare else self.original.table.local
        table = Table(self.plan.in_double(), grid.position, own_array)
        table.ledger = self.factorisation.table.ledger.before_elimination()
        table.ledger.refinement_steps = refinement_steps
        in_double = self._factorisation_of(table, is_fallback=True)
        in_double.protection.encode(grid)
        self.team.synchronise()
        self.factorisation, self.original, self._has_fallen_back = in_double, None, True
        in_double.allocate()
        in_double.protection.commit()

    def _simulate_loss(self, loss: SimulatedLoss) -> None:
        """The process stands in for its own replacement."""
        self.observer.enter_phase("inject")
        if self.factorisation.workspace:
            self.factorisation.workspace.drain()
        if self.team.rank in loss.ranks:
            self._state = _State.LOST
            self.factorisation.wipe()
            if self.original:
                self.original.wipe()
        self.team.synchronise()
        self.observer.enter_phase("recover")


class PanelMethod(Elimination):
    def solve(self, system: System, team: Team, observer: Observer, verified: bool) -> Solution:
        return Driver(self, system, team, observer).solve(verified=verified)
