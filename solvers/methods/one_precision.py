"""The protected state of an LU or IMe solve in one precision."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.local_matrix import FactorisationState, LocalMatrix
from solvemeter.solvers.elimination.equilibration import equation_norms, equilibrate, largest_entry
from solvemeter.solvers.garbage import collecting_garbage
from solvemeter.solvers.methods.factorisation import Elimination, Factorisation
from solvemeter.solvers.methods.repair import repair
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.resilience.recovery import ProtectedState
from solvemeter.solvers.resilience.silent_errors import ErrorWatch, RollBack
from solvemeter.solvers.solution import Solution, is_large_growth, pivot_ratio
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.loading import load_system
from solvemeter.solvers.systems.rhs import DerivedSystem
from solvemeter.solvers.verification.anomalies import Anomaly, Expectation
from solvemeter.solvers.verification.checking import Inverse, check_and_refine, check_without_x
from solvemeter.solvers.verification.residuals import Scales, unit_roundoff


@dataclass
class DenseSolve:
    """The context of one LU or IMe solve, which a mixed solve's two factorisations share.

    A solve in place works in `own_array`, which holds this rank's part of Aᵀ. `rhs` has the
    right-hand sides to solve for, or is None for those loaded with the matrix. With `verified`, x
    is checked and refined if necessary, provided that the whole factors are kept.
    """

    method: Elimination
    system: System
    plan: DensePlan
    group: ProcessGroup
    observer: Observer
    own_array: Reals | None = None
    rhs: Doubles | None = None
    verified: bool = False
    was_recovered: bool = False
    #: The solution while it is being verified, from the moment that every rank has it.
    unchecked: Solution | None = None
    #: The garbage collector runs only while the system, which may be the user's own code, is read.
    collects_garbage: bool = field(default_factory=gc.isenabled)

    def __post_init__(self) -> None:
        self.watch = ErrorWatch(self.group, self.observer)

    def expectation(self, dtype: np.dtype[Any], was_recovered: bool) -> Expectation | None:
        """Return what bounds the backward error in this precision, or None to suspect nothing."""
        is_inexact = was_recovered and self.method.recovers_inexactly
        facts = self.plan.size, unit_roundoff(dtype), self.plan.is_benchmark, is_inexact
        return Expectation(*facts) if self.watch.is_active else None


class OnePrecision(ProtectedState):
    """A matrix that is scaled, protected and factored in one precision, and the x that it gives.

    `plan` is the plan of that matrix. `is_fallback` says that it is a mixed solve's second one.
    """

    def __init__(self, solve: DenseSolve, plan: DensePlan, is_fallback: bool = False) -> None:
        self.solve, self.plan, self._is_fallback = solve, plan, is_fallback
        self.group, self.observer, self.watch = solve.group, solve.observer, solve.watch
        self._factorisation: Factorisation | None = None
        self._is_resumed = False

    @property
    def factorisation(self) -> Factorisation:
        assert self._factorisation
        return self._factorisation

    @property
    def step(self) -> int:
        return self.factorisation.matrix.state.step

    @property
    def can_reload(self) -> bool:
        return not self.plan.is_in_place

    def load(self, resumes: bool) -> bool:
        """Fill the local matrix, and return whether it was resumed from a checkpoint on disk.

        With `Checkpointing.force`, the checkpoints on disk are deleted unless one was resumed.
        """
        self.allocate()
        system, grid = self.solve.system, self.group.grid
        matrix, disk = self.factorisation.matrix, self.factorisation.disk
        with collecting_garbage(self.solve.collects_garbage):
            fingerprint = system.fingerprint(grid.comm) if disk else ""
            self._is_resumed = bool(
                disk and disk.open(system, fingerprint, grid, self.observer, resumes)
            )
            if not self._is_resumed:
                matrix.state = FactorisationState.initial(self.plan.size)
            matrix.state.system_fingerprint = fingerprint
            self._read_input()
        if disk and self.plan.checkpointing.force and not self._is_resumed:
            disk.clear(grid)  # After loading, so that bad input destroys no checkpoint.
        return self._is_resumed

    def encode(self) -> None:
        self._scale()
        if self.plan.tolerance:
            self.factorisation.protection.encode(self.group.grid)
            self.group.synchronise()
            self.factorisation.protection.commit()

    def advance(self) -> Solution:
        self.observer.enter_phase("solve")
        if not self.factorisation.is_finished:
            self.factorisation.eliminate()
        solve, solution = self.solve, self._solution()
        if not (solve.verified and self.factorisation.matrix.state.has_whole_factors):
            self.watch.pass_check()
            return solution
        self.group.synchronise()
        solve.unchecked = solution
        self.observer.enter_phase("verify")
        system = solve.system if solve.rhs is None else DerivedSystem(solve.system, solve.rhs)
        with collecting_garbage(solve.collects_garbage):
            solution = self._check_or_repair(system, solution)
        self.watch.pass_check()
        return solution

    def rebuild(self, lost: Sequence[int]) -> None:
        self.allocate()
        self.factorisation.protection.recover(self.group.grid, lost)
        self.solve.was_recovered = True

    def roll_back(self) -> bool:
        if not self.factorisation.protection.has_checkpoint:
            return False
        self.allocate()
        self.factorisation.protection.recover(self.group.grid, [])
        return True

    def renew(self, lost: Sequence[int]) -> None:
        self.factorisation.protection.renew(self.group.grid, lost, self.group.confirm)

    def wipe(self) -> None:
        self.factorisation.wipe()

    def drain_messages(self) -> None:
        if self.factorisation.workspace:
            self.factorisation.workspace.drain()

    def abandon_messages(self) -> None:
        if self._factorisation:
            self.group.abandon(self._factorisation.workspace)
            self._factorisation.workspace = None

    def salvage(self) -> Solution | None:
        return self.solve.unchecked  # The survivors can check it without the factors.

    def allocate(self) -> None:
        """Allocate the matrix and the buffers that this rank lacks, to eliminate it anew."""
        if self._factorisation is None:
            self.adopt(self._new_matrix())
        self.factorisation.allocate()
        self.factorisation.is_finished = False

    def adopt(self, matrix: LocalMatrix) -> None:
        """Make an existing local matrix the one that this state factors."""
        solve = self.solve
        self._factorisation = Factorisation(
            solve.method,
            matrix,
            solve.plan,
            self.group,
            self.observer,
            self.watch,
            self._is_fallback,
        )

    def inverse(self) -> Inverse:
        """Return an `Inverse` that solves the scaled system with the finished factors."""
        matrix, is_benchmark = self.factorisation.matrix, self.solve.system.is_benchmark
        scales = Scales(matrix.state.equation_scales, matrix.state.unknown_scales)
        growth = None if is_benchmark else largest_entry(matrix, self.group.grid)
        return Inverse(scales, self.factorisation.solve_further, growth)

    def _new_matrix(self) -> LocalMatrix:
        return LocalMatrix(self.plan, self.group.grid.position, self.solve.own_array)

    def _read_input(self) -> None:
        if not (self.plan.is_in_place or self._is_resumed):
            local = self.factorisation.matrix.local
            load_system(self.solve.system, self.plan, self.group.grid, local)

    def _scale(self) -> None:
        """Equilibrate the loaded matrix, unless it came from a checkpoint and is already scaled.

        A benchmark's matrix is equilibrated only for a protection that recovers inexactly.
        """
        if self._is_resumed:
            return
        plan = self.plan
        if not plan.is_benchmark or (plan.tolerance and self.solve.method.recovers_inexactly):
            equilibrate(self.factorisation.matrix, self.group.grid)
        if plan.is_in_place:
            self._measure_equations()

    def _measure_equations(self) -> None:
        matrix = self.factorisation.matrix
        weights = 1 / matrix.state.unknown_scales
        matrix.state.equation_norms = equation_norms(matrix, self.group.grid, weights)

    def _solution(self) -> Solution:
        """Compute x from the finished factors, and return it as an unverified solution."""
        factors, rhs = self.factorisation, self.solve.rhs
        state = factors.matrix.state
        x, steps = self._scaled_x(None if rhs is None else rhs * state.equation_scales[:, None])
        return Solution(
            (x * state.unknown_scales[:, None]).astype(self.solve.plan.dtype),
            pivot_ratio(factors.smallest_pivot, factors.largest_pivot),
            self.solve.was_recovered,
            refinement_steps=steps,
            has_single_factors=self.plan.precision == "single",
        )

    def _scaled_x(self, b: Doubles | None) -> tuple[Doubles, int]:
        """Solve the scaled system for `b`, and return x and the refinement steps spent so far.

        If `b` is None, it is the one loaded with the matrix. A zero pivot gives an x of NaN.
        """
        factors = self.factorisation
        # Like LAPACK, the elimination continues past a zero pivot, which keeps the spares in step.
        if factors.smallest_pivot == 0:
            x = np.full((self.plan.size, self.plan.nrhs) if b is None else b.shape, np.nan)
        else:
            x = factors.solve_carried() if b is None else factors.solve_further(b)
        return x, factors.matrix.state.refinement_steps

    def _check_or_repair(self, system: System, solution: Solution) -> Solution:
        """Verify x, and repair it or raise `RollBack` if a silent error has spoilt it."""
        comm = self.group.grid.comm
        try:
            expectation = self.solve.expectation(solution.x.dtype, solution.was_recovered)
            checked = self._check(system, solution, expectation)
        except Anomaly as anomaly:
            if self.watch.suspects(self.step, anomaly.symptom):
                self.observer.enter_phase("repair")
                repaired = repair(system, solution, self.factorisation, anomaly.residuals, comm)
                solution = repaired or self._give_up()
                self.observer.enter_phase("verify")
            checked = self._check(system, solution, None)
        check = checked.verification
        assert check
        if checked.was_repaired and check.backward_failure:
            self._give_up()
        if check.backward_failure and self._may_be_spoilt(checked.pivot_growth):
            self._replay_if_suspected(check.residual)
        return checked

    def _check(self, system: System, solution: Solution, expected: Expectation | None) -> Solution:
        """Return the solution with its verification, refining x if its accuracy is in doubt."""
        inverse, comm = self.inverse(), self.group.grid.comm
        if solution.has_zero_pivot:
            return check_without_x(system, solution, inverse.pivot_growth)
        return check_and_refine(system, solution, inverse, comm, self.observer, expected)

    def _may_be_spoilt(self, pivot_growth: float | None) -> bool:
        """Return whether a failed solve may owe its failure to a flip that made an entry huge.

        A hard matrix can grow by itself, and only solving again tells the two apart. That would
        also undo a recovery's rounding errors, which in single precision can make a solve fail.
        """
        is_inexact = self.solve.was_recovered and self.solve.method.recovers_inexactly
        if self.plan.is_in_place or (is_inexact and self.plan.precision == "single"):
            return False
        return self.plan.is_benchmark or is_large_growth(pivot_growth, self.plan.size)

    def _replay_if_suspected(self, symptom: float) -> None:
        if self.watch.suspects(self.step, symptom):
            self._give_up()

    def _give_up(self) -> NoReturn:
        self.solve.unchecked = None
        raise RollBack
