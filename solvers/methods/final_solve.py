"""The last stage of a solve: computing x from finished factors, and verifying it with them."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.elimination.equilibration import equation_norms, largest_entry
from solvemeter.solvers.methods.factorisation import Factorisation
from solvemeter.solvers.methods.refinement import (
    MAX_REFINED_CONDITION,
    DoublePrecisionCopy,
    Refinement,
)
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.solution import Solution, pivot_ratio
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.verification.checking import (
    Inverse,
    check_and_refine,
    check_without_x,
    has_reliable_estimate,
    max_trusted_condition,
)
from solvemeter.solvers.verification.residuals import Scales

#: If the scales of the unknowns differ by more than this factor, each is refined to its own size.
_SIMILAR_SCALES = 4
_UNCONFIRMED = "single-precision factors could not confirm the accuracy of x"


class SinglePrecisionFailed(Exception):
    """A signal that a mixed solve must fall back on double precision.

    The arguments are the cause and the number of refinement steps that were spent.
    """


@dataclass
class FinalSolver:
    """The stage that computes, refines and verifies x once a factorisation is finished.

    In a mixed solve, the methods take the double-precision matrix as `double_copy`. With
    `must_fall_back`, such a solve raises `SinglePrecisionFailed` without trying its
    single-precision factors. Every method is collective.
    """

    group: ProcessGroup
    observer: Observer
    was_recovered: bool = False
    must_fall_back: bool = False

    def solve(
        self, factors: Factorisation, double_copy: DoublePrecisionCopy | None, rhs: Doubles | None
    ) -> Solution:
        """Compute x from the finished factors, and return it as an unverified `Solution`.

        If `rhs` is None, the right-hand sides are those loaded with the matrix. `rhs` and x belong
        to the original, unscaled system. A zero pivot gives an x of NaN. A mixed solve, which has a
        `double_copy`, refines x, and instead raises `SinglePrecisionFailed` after a zero pivot, if
        refinement stalls, or if `must_fall_back` is set. Collective.
        """
        plan, state = factors.matrix.plan, factors.matrix.state
        # Like LAPACK, the elimination continues past a zero pivot, which keeps the spares in step.
        if double_copy and factors.smallest_pivot == 0:
            raise SinglePrecisionFailed("a pivot vanished in single precision", 0)
        if double_copy and self.must_fall_back:
            raise SinglePrecisionFailed(_UNCONFIRMED, 0)

        b = None if rhs is None else rhs * state.equation_scales[:, None]
        steps = state.refinement_steps
        if double_copy:
            x, steps = self._refine(factors, double_copy, b)
        elif factors.smallest_pivot == 0:
            x = np.full((plan.size, plan.nrhs) if b is None else b.shape, np.nan)
        else:
            x = factors.solve_carried() if b is None else factors.solve_further(b)
        return Solution(
            (x * state.unknown_scales[:, None]).astype(self.group.plan.dtype),
            pivot_ratio(factors.smallest_pivot, factors.largest_pivot),
            self.was_recovered,
            refinement_steps=steps,
            has_single_factors=plan.precision == "single",
        )

    def check(
        self,
        factors: Factorisation,
        double_copy: DoublePrecisionCopy | None,
        system: System,
        solution: Solution,
    ) -> Solution:
        """Return the solution with its verification, refining x if its accuracy is in doubt.

        A mixed solve raises `SinglePrecisionFailed` if x fails or cannot be confirmed.
        """
        comm, inverse = self.group.grid.comm, self.inverse(factors, double_copy, system)
        if solution.has_zero_pivot:
            return check_without_x(system, solution, inverse.pivot_growth)
        plain = replace(inverse, solve=factors.solve_further)
        if not double_copy:
            return check_and_refine(system, solution, plain, comm, self.observer)
        # Single-precision factors mostly suffice for the check, at a fifth of the cost.
        attempts = (plain, max_trusted_condition(np.float32)), (inverse, MAX_REFINED_CONDITION)
        for attempt, max_condition in attempts:
            solution = check_and_refine(system, solution, attempt, comm, self.observer)
            assert solution.verification
            is_trusted = system.is_benchmark or has_reliable_estimate(solution, max_condition)
            if solution.verification.passed and is_trusted:
                return solution
        raise SinglePrecisionFailed(_UNCONFIRMED, solution.refinement_steps)

    def inverse(
        self, factors: Factorisation, double_copy: DoublePrecisionCopy | None, system: System
    ) -> Inverse:
        """Return an `Inverse` that solves the scaled system with these factors.

        In a mixed solve, which has a `double_copy`, it also refines x, and returns NaN if the
        refinement stalls.
        """
        state, grid = factors.matrix.state, self.group.grid
        scales = Scales(state.equation_scales, state.unknown_scales)
        growth = None if system.is_benchmark else largest_entry(factors.matrix, grid)
        if not double_copy:
            return Inverse(scales, factors.solve_further, growth)
        refinement = self._refinement(factors, double_copy)

        def solve_and_refine(b: Doubles) -> Doubles:
            x = replace(refinement).run(b)
            return np.full(b.shape, np.nan) if x is None else x

        return Inverse(scales, solve_and_refine, growth)

    def _refine(
        self, factors: Factorisation, double_copy: DoublePrecisionCopy, b: Doubles | None
    ) -> tuple[Doubles, int]:
        """Solve for `b` by mixed-precision refinement, and return x and the number of steps.

        `b` and x belong to the scaled system. If `b` is None, it is the one loaded with the matrix.
        Raises `SinglePrecisionFailed` if refinement stalls.
        """
        b = double_copy.rhs(self.group.grid) if b is None else b
        if not b.size:
            return b, 0
        self.observer.enter_phase("refine")
        refinement = self._refinement(factors, double_copy)
        if (x := refinement.run(b)) is None:
            cause = f"refinement stalled after {refinement.steps} steps"
            raise SinglePrecisionFailed(cause, refinement.steps)
        return x, refinement.steps

    def _refinement(self, factors: Factorisation, double_copy: DoublePrecisionCopy) -> Refinement:
        grid, state = self.group.grid, factors.matrix.state
        scaled_norms = None
        if state.unknown_scales.max() > _SIMILAR_SCALES * state.unknown_scales.min():
            scaled_norms = equation_norms(
                double_copy.matrix, grid, np.ones(len(state.unknown_scales))
            )
        multiply = partial(double_copy.multiply, grid)
        return Refinement(multiply, factors.solve_further, state, scaled_norms, grid.comm)
