"""From a finished factorisation to x, refined where it has to be."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from solvemeter.errors import SingularMatrixError
from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.checks.refinement import Refinement
from solvemeter.solvers.checks.verification import products, verify
from solvemeter.solvers.methods.factorisation import Elimination, Factorisation
from solvemeter.solvers.methods.original import Original
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.derived import DerivedSystem

_MOST_REPAIRS = 3


class SinglePrecisionFailed(Exception):
    """Its arguments are the cause, and the refinement steps that were spent."""


@dataclass
class Answering:
    """With `distrusts_single`, a mixed solve is told to fall back without trying."""

    method: Elimination
    system: System
    team: Team
    observer: Observer
    verified: bool
    was_recovered: bool = False
    distrusts_single: bool = False

    def answer(
        self, factors: Factorisation, original: Original | None, rhs: Doubles | None
    ) -> Solution:
        """For `rhs`, or else for the right-hand sides that were loaded. Collective."""
        plan, ledger = factors.table.plan, factors.table.ledger
        # Like LAPACK, elimination goes on past a zero pivot, which keeps the spares in step.
        if original and (factors.smallest_pivot == 0 or self.distrusts_single):
            raise SinglePrecisionFailed("a pivot vanished in single precision", 0)
        if factors.smallest_pivot == 0:
            raise SingularMatrixError.at_zero_pivot(plan.precision)

        b = None if rhs is None else rhs * ledger.equation_scales[:, None]
        steps = ledger.refinement_steps
        if original:
            x, steps = self._refine(factors, original, b)
        else:
            x = factors.solve_carried() if b is None else factors.solve_further(b)
        solution = Solution(
            (x * ledger.unknown_scales[:, None]).astype(self.team.plan.dtype),
            factors.smallest_pivot / factors.largest_pivot if factors.largest_pivot else np.nan,
            self.was_recovered,
            refinement_steps=steps,
            has_single_factors=plan.precision == "single",
        )
        is_in_doubt = self.was_recovered and self.method.recovers_inexactly and not original
        if self.verified and is_in_doubt and x.size:
            system = self.system if rhs is None else DerivedSystem(self.system, rhs)
            return self._repair(factors, system, solution)
        return solution

    def _refine(
        self, factors: Factorisation, original: Original, b: Doubles | None
    ) -> tuple[Doubles, int]:
        grid = self.team.grid
        b = original.rhs(grid) if b is None else b
        if not b.size:
            return b, 0
        self.observer.enter_phase("refine")
        multiply = partial(original.multiply, grid)
        refinement = Refinement(multiply, factors.solve_further, factors.table.ledger, grid.comm)
        if (x := refinement.run(b)) is None:
            cause = f"refinement stalled after {refinement.steps} steps"
            raise SinglePrecisionFailed(cause, refinement.steps)
        return x, refinement.steps

    def _repair(self, factors: Factorisation, system: System, solution: Solution) -> Solution:
        """A recovery may have amplified the rounding errors: check x, and refine it if it fails."""
        comm, x, steps = self.team.grid.comm, solution.x, 0
        self.observer.enter_phase("verify")
        first_check = check = verify(system, x, comm)
        while not check.passed and steps < _MOST_REPAIRS:
            self.observer.enter_phase("refine")
            ax, b, _ = products(system, x, comm)
            x, steps = (x + self._correction(factors, b - ax)).astype(x.dtype), steps + 1
            self.observer.enter_phase("verify")
            check = verify(system, x, comm)
        if steps:
            residual = first_check.residual
            self.observer.note(f"recovery left a residual of {residual:.3g}, so x was refined")
        steps += solution.refinement_steps
        return replace(solution, x=x, verification=check, refinement_steps=steps)

    def _correction(self, factors: Factorisation, residual: Doubles) -> Reals:
        ledger = factors.table.ledger
        if not ledger.has_retired_rows:
            system, precision = DerivedSystem(self.system, residual), self.team.plan.precision
            return self.method.solve_plainly(system, self.team.grid.comm, precision)
        scaled = factors.solve_further(residual * ledger.equation_scales[:, None])
        return scaled * ledger.unknown_scales[:, None]
