"""The driver of LU and IMe, which puts their state into the recovery loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.methods.factorisation import Elimination, Factorisation
from solvemeter.solvers.methods.mixed import MixedPrecision, RefinedSingle
from solvemeter.solvers.methods.one_precision import DenseSolve, OnePrecision
from solvemeter.solvers.observer import ROLLED_BACK, Observer
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.resilience.recovery import RecoveryLoop
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.rhs import DerivedSystem
from solvemeter.solvers.verification.anomalies import Anomaly
from solvemeter.solvers.verification.checking import Inverse, check_and_refine, check_without_x
from solvemeter.solvers.verification.residuals import Scales


class PanelMethod(Elimination):
    """The base class of LU and IMe, whose solves a `Driver` runs."""

    def solve(
        self,
        system: System,
        plan: DensePlan,
        group: ProcessGroup,
        observer: Observer,
        verified: bool,
    ) -> Solution:
        solve = DenseSolve(self, system, plan, group, observer)
        solution = Driver(solve).solve(verified=verified)
        if not verified or solution.verification:
            return solution
        observer.enter_phase("verify")
        return group.run_collective(partial(self._check_without_factors, solve, solution))

    def _check_without_factors(self, solve: DenseSolve, solution: Solution, comm: Comm) -> Solution:
        """Verify x when no complete factors were kept, so each refinement step is a new solve.

        A silent error is removed by a new solve too.
        """
        system, plan, observer = solve.system, solve.plan, solve.observer
        if solution.has_zero_pivot:
            return check_without_x(system, solution, None)
        scales = Scales.for_check(system, comm)

        def solve_anew(scaled_b: Doubles) -> Doubles:
            derived = DerivedSystem(system, scaled_b / scales.equations[:, None])
            x = self.solve_unprotected(derived, comm, plan.precision, plan.pivoting)
            return x / scales.unknowns[:, None]

        inverse = Inverse(scales, solve_anew)
        expectation = comm.bcast(solve.expectation(plan.dtype, solution.was_recovered))
        try:
            return check_and_refine(system, solution, inverse, comm, observer, expectation)
        except Anomaly:
            observer.suspect_error(plan.steps)
        observer.enter_phase("recover")
        x = self.solve_unprotected(system, comm, plan.precision, plan.pivoting)
        observer.enter_phase("verify")
        observer.settle_error(ROLLED_BACK)
        return check_and_refine(system, replace(solution, x=x), inverse, comm, observer)


class Driver:
    """One LU or IMe factorisation, which solves for any number of right-hand sides in turn."""

    def __init__(self, solve: DenseSolve) -> None:
        self.system, self.plan, self.method = solve.system, solve.plan, solve.method
        self.group, self.observer, self._solve = solve.group, solve.observer, solve
        is_mixed = solve.plan.is_mixed
        self._state = MixedPrecision(solve) if is_mixed else OnePrecision(solve, solve.plan)
        self._loop = RecoveryLoop(self._state, solve.group, solve.observer, solve.watch)

    @property
    def factorisation(self) -> Factorisation:
        return self._current.factorisation

    def solve(self, rhs: Doubles | None = None, verified: bool = False) -> Solution:
        """Solve for `rhs`, or by default for the right-hand sides loaded with the matrix.

        A later call reuses the factors of the first. The process group must be assembled before
        each call. Collective.
        """
        self._solve.rhs, self._solve.verified, self._solve.unchecked = rhs, verified, None
        return self._loop.run()

    def request_fallback(self) -> bool:
        """Make the next solve fall back on double precision, and return whether it can."""
        if not isinstance(current := self._current, RefinedSingle):
            return False
        current.must_fall_back = True
        return True

    @contextmanager
    def inverse(self) -> Iterator[Inverse]:
        """Yield an `Inverse`, which solves the scaled system with the finished factors.

        The observer does not see these solves. The process group is assembled before the block and
        concluded after it. Collective.
        """
        self.group.assemble()
        yield self._current.inverse()
        self.group.conclude(None)

    @property
    def _current(self) -> OnePrecision:
        return self._state.current if isinstance(self._state, MixedPrecision) else self._state
