"""The control flow that LU and IMe share: load, protect, eliminate, solve and verify.

After a loss of ranks, the driver recovers and continues, as often as necessary.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

import numpy as np

from solvemeter.errors import InputError, UnrecoverableError
from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution.local_matrix import FactorisationState, LocalMatrix
from solvemeter.solvers.elimination.equilibration import equation_norms, equilibrate
from solvemeter.solvers.elimination.pipeline import Workspace
from solvemeter.solvers.garbage import collecting_garbage
from solvemeter.solvers.methods.factorisation import Elimination, Factorisation
from solvemeter.solvers.methods.final_solve import FinalSolver, SinglePrecisionFailed
from solvemeter.solvers.methods.refinement import DoublePrecisionCopy
from solvemeter.solvers.observer import Observer, SimulatedLoss
from solvemeter.solvers.resilience.disk import has_fallback
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.loading import load_system
from solvemeter.solvers.systems.rhs import DerivedSystem
from solvemeter.solvers.verification.checking import Inverse

_Outcome = Solution | InputError | UnrecoverableError


class PanelMethod(Elimination):
    """The base class of LU and IMe, whose solves a `Driver` runs."""

    def solve(
        self, system: System, group: ProcessGroup, observer: Observer, verified: bool
    ) -> Solution:
        return Driver(self, system, group, observer).solve(verified=verified)


class _Status(Enum):
    """The status of one rank's data: not loaded yet, intact, or lost in a fault."""

    NOT_LOADED = auto()
    INTACT = auto()
    LOST = auto()


class Driver:
    """The controller of one LU or IMe solve, which loads, eliminates and recovers from lost ranks.

    A solve in place works in `own_array`, which holds this rank's part of Aᵀ. A mixed solve has a
    `double_copy` of the matrix in addition to its single-precision `factorisation`. If it falls
    back on double precision, that copy becomes the matrix of a new factorisation.
    """

    factorisation: Factorisation

    def __init__(
        self,
        method: Elimination,
        system: System,
        group: ProcessGroup,
        observer: Observer,
        own_array: Reals | None = None,
    ) -> None:
        self.method, self.system, self.group, self.observer = method, system, group, observer
        self.plan, self._own_array = group.plan, own_array
        self.final_solver = FinalSolver(group, observer)
        self.double_copy: DoublePrecisionCopy | None = None
        self._status = _Status.LOST if group.is_replacement else _Status.NOT_LOADED
        self._has_fallen_back: bool | None = None  # Unknown until the matrices are allocated.
        self._abandoned_workspaces: list[Workspace | None] = []
        self._unchecked: Solution | None = None
        # The collector runs only while the system, which may be the user's own code, is read.
        self._collects_garbage = gc.isenabled()

    def solve(self, rhs: Doubles | None = None, verified: bool = False) -> Solution:
        """Solve for `rhs`, or by default for the right-hand sides loaded with the matrix.

        With `verified`, x is also checked and refined if necessary, provided that the whole factors
        are kept. A later call reuses the factors of the first. Raises `UnrecoverableError` if lost
        ranks cannot be recovered. The process group must be assembled before each call. Collective.
        """
        self._unchecked = None
        # An overflow shows as a failed residual; a warning from every rank would add nothing.
        with np.errstate(all="ignore"), collecting_garbage(False):
            outcome = self.group.conclude(self._attempt_until_done(rhs, verified))
        if isinstance(outcome, Solution):
            return outcome
        raise outcome or UnrecoverableError("every rank that knew the solution was lost")

    @contextmanager
    def inverse(self) -> Iterator[Inverse]:
        """Yield an `Inverse`, which solves the scaled system with the finished factors.

        The observer does not see these solves. The process group is assembled before the block and
        concluded after it. Collective.
        """
        self.group.assemble()
        yield self.final_solver.inverse(self.factorisation, self.double_copy, self.system)
        self.group.conclude(None)

    def _attempt_until_done(self, rhs: Doubles | None, verified: bool) -> _Outcome | None:
        """Repeat `_attempt` until it returns a solution or an error.

        Returns None on a standby process that was never needed.
        """
        try:
            if not self.group.await_rank():
                return None
            if self._status is not _Status.INTACT:
                self.observer.enter_phase("recover" if self.group.is_replacement else "generate")
            was_interrupted = False
            while (outcome := self._attempt(rhs, verified, was_interrupted)) is None:
                was_interrupted = True
                self.group.await_rank()
        except UnrecoverableError as error:
            return error
        self.observer.enter_phase("verify")
        return outcome

    def _attempt(
        self, rhs: Doubles | None, verified: bool, was_interrupted: bool
    ) -> _Outcome | None:
        """Run the solve and return its solution or error, or None if a loss interrupts it.

        Before None is returned, the lost ranks are wiped (a simulated loss) or replaced (a death).
        The next attempt, with `was_interrupted` set, recovers their data.
        """
        outcome: _Outcome
        try:
            try:
                self._load_or_recover(was_interrupted)
                outcome = self._eliminate_and_solve(rhs, verified)
            except (InputError, UnrecoverableError) as error:
                outcome = error
            except SimulatedLoss as loss:
                self._simulate_loss(loss)
                return None
            self.group.synchronise()
        except Exception as failure:
            if not self.group.is_process_failure(failure):
                raise
            if self._unchecked:  # Every survivor has x, so they can check it without the factors.
                self.group.dissolve()
                return self._unchecked
            self.observer.enter_phase("recover")
            if self._has_fallen_back is not None:
                # Messages that were under way may still arrive in the old buffers.
                self._abandoned_workspaces.append(self.factorisation.workspace)
                self.factorisation.workspace = None
            self.group.regroup()
            return None
        return outcome

    def _load_or_recover(self, was_interrupted: bool) -> None:
        """Give every rank valid data, by loading the system or by recovering the lost ranks."""
        own = self._status, self._has_fallen_back
        statuses, fallbacks = zip(*self.group.grid.comm.allgather(own), strict=True)
        lost = [rank for rank, status in enumerate(statuses) if status is _Status.LOST]
        if lost:
            self.observer.lose_ranks(lost)
        if _Status.NOT_LOADED in statuses:
            self._start()
        elif lost or was_interrupted:
            self._recover(lost, any(fallbacks))
        if lost:
            self.observer.recover_at(self.factorisation.matrix.state.step)

    def _eliminate_and_solve(self, rhs: Doubles | None, verified: bool) -> Solution:
        """Finish the elimination and compute x, falling back on double precision if necessary."""
        while True:
            self.observer.enter_phase("solve")
            if not self.factorisation.is_finished:
                self.factorisation.eliminate()
            try:
                solution = self.final_solver.solve(self.factorisation, self.double_copy, rhs)
                return self._check(solution, rhs) if verified else solution
            except SinglePrecisionFailed as failure:
                cause, refinement_steps = failure.args
            self._fall_back(refinement_steps)
            self.observer.note(f"{cause}, so the matrix was factored again in double precision")

    def _check(self, solution: Solution, rhs: Doubles | None) -> Solution:
        if not self.factorisation.has_whole_factors:
            return solution
        self.group.synchronise()
        self._unchecked = solution
        self.observer.enter_phase("verify")
        system = self.system if rhs is None else DerivedSystem(self.system, rhs)
        with collecting_garbage(self._collects_garbage):
            return self.final_solver.check(self.factorisation, self.double_copy, system, solution)

    def _allocate(self, has_fallen_back: bool) -> None:
        """Allocate the matrices and buffers that this rank lacks, and mark the factors unfinished.

        `has_fallen_back` says whether a mixed solve has switched to double precision. If that
        differs from what this rank holds, its matrices are replaced.
        """
        plan, grid = self.plan, self.group.grid
        if self._has_fallen_back is not has_fallen_back:
            self.double_copy = None
            if plan.is_mixed and not has_fallen_back:
                position = None if grid.is_spare else grid.position
                self.double_copy = DoublePrecisionCopy(
                    LocalMatrix(plan.in_double(), position, self._own_array)
                )
                matrix = LocalMatrix(plan.in_single(), grid.position)
            else:
                matrix_plan = plan.in_double() if has_fallen_back else plan
                matrix = LocalMatrix(matrix_plan, grid.position, self._own_array)
            self.factorisation = self._factorisation_of(matrix, has_fallen_back)
            self._has_fallen_back = has_fallen_back
        self.factorisation.allocate()
        self.factorisation.is_finished = False

    def _factorisation_of(self, matrix: LocalMatrix, is_fallback: bool) -> Factorisation:
        return Factorisation(self.method, matrix, self.group, self.observer, is_fallback)

    def _start(self) -> None:
        """Load the system or a checkpoint, scale the matrix, and set up its protection.

        This is the only place where the elimination reads its input.
        """
        self.observer.enter_phase("generate")
        with collecting_garbage(self._collects_garbage):
            resumed = self._load()
        self.group.synchronise()

        self.observer.enter_phase("encode" if self.plan.tolerance else "solve")
        self._prepare(resumed)
        if self.plan.tolerance:
            protection = self.factorisation.protection
            if self.double_copy:
                self.double_copy.encode(self.group.grid, protection)
            protection.encode(self.group.grid)
            self.group.synchronise()
            protection.commit()
        self._status = _Status.INTACT

    def _load(self) -> bool:
        """Fill the local matrix, and return whether it was resumed from a checkpoint on disk.

        The matrix is allocated first. With `Checkpointing.force`, the checkpoints on disk are
        deleted unless one was resumed.
        """
        grid, options = self.group.grid, self.plan.checkpointing
        resumes_fallback = self.plan.is_mixed and options.resume and has_fallback(self.plan, grid)
        self._allocate(resumes_fallback)
        matrix, disk = self.factorisation.matrix, self.factorisation.disk
        matrix.state = FactorisationState.initial(self.plan.size)
        resumed = bool(disk and disk.open(self.system, matrix, grid, self.observer))
        if resumed:
            self.observer.resume_at(matrix.state.step)
        if resumes_fallback:
            self.observer.note("the resumed solve had already fallen back on double precision")

        if self.double_copy:
            self.double_copy.matrix.state = FactorisationState.initial(
                self.plan.size, matrix.state.system_fingerprint
            )
            matrix = self.double_copy.matrix
        if not self.plan.is_in_place and (self.double_copy or not resumed):
            load_system(self.system, matrix.plan, grid, matrix.local)
        if disk and options.force and not resumed:
            disk.clear(grid)  # After loading, so that bad input destroys no checkpoint.
        return resumed

    def _prepare(self, resumed: bool) -> None:
        """Equilibrate the loaded matrix, and round it to single precision for a mixed solve.

        A benchmark's matrix is equilibrated only for a mixed solve, or for a protection that
        recovers inexactly. A matrix that was `resumed` from a checkpoint is already prepared, so
        only a mixed solve's double-precision copy is scaled then.
        """
        matrix, grid = self.factorisation.matrix, self.group.grid
        if self.double_copy:
            equilibrate(self.double_copy.matrix, grid)
        if resumed:
            return
        if self.double_copy:
            self.double_copy.round_into(matrix, grid)
        elif not self.plan.is_benchmark or (self.plan.tolerance and self.method.recovers_inexactly):
            equilibrate(matrix, grid)
        if self.double_copy or self.plan.is_in_place:
            weights = 1 / matrix.state.unknown_scales
            matrix.state.equation_norms = equation_norms(matrix, grid, weights)

    def _recover(self, lost: list[int], has_fallen_back: bool) -> None:
        self._allocate(has_fallen_back)
        protection, grid = self.factorisation.protection, self.group.grid
        protection.recover(grid, lost)
        if self.double_copy:
            self.double_copy.recover(grid, protection, lost)
        self.group.synchronise()
        self._status, self.final_solver.was_recovered = _Status.INTACT, True
        protection.renew(grid, lost, self.group.confirm)

    def _fall_back(self, refinement_steps: int) -> None:
        """Replace a mixed solve's single-precision factorisation with a new one in double.

        The new matrix is not eliminated yet, and its state records the `refinement_steps` already
        spent. The single-precision matrix stays protected until all ranks agree that the new one
        is.
        """
        assert self.double_copy
        grid = self.group.grid
        self.observer.enter_phase("encode" if self.plan.tolerance else "solve")
        own_array = None if grid.is_spare else self.double_copy.matrix.local
        matrix = LocalMatrix(self.plan.in_double(), grid.position, own_array)
        matrix.state = self.factorisation.matrix.state.before_elimination()
        matrix.state.refinement_steps = refinement_steps
        in_double = self._factorisation_of(matrix, is_fallback=True)
        in_double.protection.encode(grid)
        self.group.synchronise()
        self.factorisation, self.double_copy, self._has_fallen_back = in_double, None, True
        in_double.allocate()
        in_double.protection.commit()

    def _simulate_loss(self, loss: SimulatedLoss) -> None:
        """Wipe this rank's data if the loss names it. The process then acts as its replacement."""
        self.observer.enter_phase("inject")
        if self.factorisation.workspace:
            self.factorisation.workspace.drain()
        if self.group.rank in loss.ranks:
            self._status = _Status.LOST
            self.factorisation.wipe()
            if self.double_copy:
                self.double_copy.wipe()
        self.group.synchronise()
        self.observer.enter_phase("recover")
