"""Getting x from a finished factorisation, and checking it with the same factors."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.elimination.equilibration import equation_norms, largest_entry
from solvemeter.solvers.methods.factorisation import Factorisation
from solvemeter.solvers.methods.refinement import MOST_REFINED_CONDITION, Original, Refinement
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.process_group import Team
from solvemeter.solvers.solution import Solution, pivot_ratio
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.verification.checking import (
    Inverse,
    check_and_refine,
    check_without_x,
    is_vouched_for,
    most_trusted_condition,
)
from solvemeter.solvers.verification.residuals import Scales

#: Unknowns whose scales differ by more than this are each refined to their own size.
_LIKE_SCALES = 4
_DISTRUST = "single-precision factors could not vouch for x"


class SinglePrecisionFailed(Exception):
    """A mixed solve has to fall back. Its arguments are the cause and the steps spent."""


@dataclass
class Answering:
    """Solves with finished factors. In a mixed solve, `original` is the double-precision matrix.

    With `distrusts_single`, a mixed solve falls back without trying. Every method is collective.
    """

    team: Team
    observer: Observer
    was_recovered: bool = False
    distrusts_single: bool = False

    def answer(
        self, factors: Factorisation, original: Original | None, rhs: Doubles | None
    ) -> Solution:
        """Solve for `rhs`, or else for the right-hand sides that were loaded with the matrix."""
        plan, ledger = factors.table.plan, factors.table.ledger
        # Like LAPACK, elimination goes on past a zero pivot, which keeps the spares in step.
        if original and factors.smallest_pivot == 0:
            raise SinglePrecisionFailed("a pivot vanished in single precision", 0)
        if original and self.distrusts_single:
            raise SinglePrecisionFailed(_DISTRUST, 0)

        b = None if rhs is None else rhs * ledger.equation_scales[:, None]
        steps = ledger.refinement_steps
        if original:
            x, steps = self._refine(factors, original, b)
        elif factors.smallest_pivot == 0:
            x = np.full((plan.size, plan.nrhs) if b is None else b.shape, np.nan)
        else:
            x = factors.solve_carried() if b is None else factors.solve_further(b)
        return Solution(
            (x * ledger.unknown_scales[:, None]).astype(self.team.plan.dtype),
            pivot_ratio(factors.smallest_pivot, factors.largest_pivot),
            self.was_recovered,
            refinement_steps=steps,
            has_single_factors=plan.precision == "single",
        )

    def check(
        self, factors: Factorisation, original: Original | None, system: System, solution: Solution
    ) -> Solution:
        """Give the solution its verdict, refining x if it is in doubt."""
        comm, inverse = self.team.grid.comm, self.inverse(factors, original, system)
        if solution.has_zero_pivot:
            return check_without_x(system, solution, inverse.pivot_growth)
        plain = replace(inverse, solve=factors.solve_further)
        if not original:
            return check_and_refine(system, solution, plain, comm, self.observer)
        # Single-precision factors mostly suffice for the check, at a fifth of the cost.
        attempts = (plain, most_trusted_condition(np.float32)), (inverse, MOST_REFINED_CONDITION)
        for attempt, most_condition in attempts:
            solution = check_and_refine(system, solution, attempt, comm, self.observer)
            assert solution.verification
            is_trusted = system.is_benchmark or is_vouched_for(solution, most_condition)
            if solution.verification.passed and is_trusted:
                return solution
        raise SinglePrecisionFailed(_DISTRUST, solution.refinement_steps)

    def inverse(self, factors: Factorisation, original: Original | None, system: System) -> Inverse:
        """Wrap the factors for the checks. Those of a mixed solve come with their refinement."""
        ledger, grid = factors.table.ledger, self.team.grid
        scales = Scales(ledger.equation_scales, ledger.unknown_scales)
        growth = None if system.is_benchmark else largest_entry(factors.table, grid)
        if not original:
            return Inverse(scales, factors.solve_further, growth)
        refinement = self._refinement(factors, original)

        def solve_and_refine(b: Doubles) -> Doubles:
            x = replace(refinement).run(b)
            return np.full(b.shape, np.nan) if x is None else x

        return Inverse(scales, solve_and_refine, growth)

    def _refine(
        self, factors: Factorisation, original: Original, b: Doubles | None
    ) -> tuple[Doubles, int]:
        b = original.rhs(self.team.grid) if b is None else b
        if not b.size:
            return b, 0
        self.observer.enter_phase("refine")
        refinement = self._refinement(factors, original)
        if (x := refinement.run(b)) is None:
            cause = f"refinement stalled after {refinement.steps} steps"
            raise SinglePrecisionFailed(cause, refinement.steps)
        return x, refinement.steps

    def _refinement(self, factors: Factorisation, original: Original) -> Refinement:
        grid, ledger = self.team.grid, factors.table.ledger
        scaled_norms = None
        if ledger.unknown_scales.max() > _LIKE_SCALES * ledger.unknown_scales.min():
            scaled_norms = equation_norms(original.table, grid, np.ones(len(ledger.unknown_scales)))
        multiply = partial(original.multiply, grid)
        return Refinement(multiply, factors.solve_further, ledger, scaled_norms, grid.comm)
