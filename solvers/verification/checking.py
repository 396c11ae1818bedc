"""The check of x against the system, and its refinement with the kept factors where necessary.

The error of x is A⁻¹·r, for the residual r = b - A·x. The factors give that error to a digit or
more if they are close to A's exact factors, which a solve for random right-hand sides (the probes)
tests. If they are not, the estimate says that no digit is assured, and `solvers/diagnosis.py` runs
a second solve.

Every rank holds all vectors. Rank 0 takes the decisions, since different CPUs round differently.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.solution import (
    FEW_DIGITS,
    NO_DIGIT,
    RESIDUAL_LIMIT,
    Solution,
    Verification,
    is_large_growth,
)
from solvemeter.solvers.systems.base import System, probe_vectors
from solvemeter.solvers.verification.anomalies import Anomaly, Expectation
from solvemeter.solvers.verification.residuals import (
    DOUBLE_ROUNDOFF,
    Residuals,
    Scales,
    compute_residuals,
    multiply,
    norms,
    normwise_errors,
    ratios,
    row_error_limit,
    row_errors,
    unit_roundoff,
)

#: Factors that solve with a larger relative error than this cannot confirm any digit of x.
_TRUSTED_INVERSE_ERROR = 0.25
#: Factors of a singular matrix solve with an error of about 1, and almost never below this.
SUSPECT_INVERSE_ERROR = 1e-4
#: An x that is this accurate, where rounding should have left no digit, shows exact input.
_LUCKY_ERROR = 1e-6
_PROBES, _ROUNDING_SAMPLES, _MAX_STEPS, _TRIAL_STEPS = 2, 3, 10, 3


@dataclass(frozen=True)
class Inverse:
    """A function that solves the scaled system for a new right-hand side, with the scales it uses.

    Every rank passes all of the right-hand side to `solve`, and gets all of the solution.
    """

    scales: Scales
    solve: Callable[[Doubles], Doubles]
    #: The largest entry of the factors. None turns off the error estimate: a benchmark needs none,
    #: and without kept factors `solve` is a whole new solve, too expensive except for refinement.
    pivot_growth: float | None = None


@np.errstate(all="ignore")
def check_and_refine(
    system: System,
    solution: Solution,
    inverse: Inverse,
    comm: Comm,
    observer: Observer,
    expectation: Expectation | None = None,
) -> Solution:
    """Return the solution with its verification, refining x while it is in doubt. Collective.

    x is in doubt if a backward error or its estimated error is past a threshold. Refinement stops
    if it stalls, or after `_MAX_STEPS`. The best x is returned, even if it fails. Raises `Anomaly`
    instead if there is an `expectation`, and it rules out the residual of the first x.
    """
    checker = _Checker(system, inverse, comm)
    first = best = latest = checker.check_with_probes(solution.x)
    if expectation and expectation.rules_out(first.scaled_error, inverse.pivot_growth):
        raise Anomaly(first.scaled_error, first.residuals)
    steps = stalls = 0
    while best.doubt >= 1 and latest.is_finite and stalls < 2 and steps < _MAX_STEPS:
        observer.enter_phase("refine")
        latest, steps = checker.check(latest.corrected_x()), steps + 1
        stalls = 0 if latest.doubt < best.doubt / 2 else stalls + 1
        best = min(best, latest, key=lambda candidate: candidate.doubt)
    observer.enter_phase("verify")
    if best is not first:
        observer.note(f"x was refined, because {first.describe_doubt()}")
    return replace(
        solution,
        x=best.x,
        verification=best.verification(is_refined=best is not first),
        refinement_steps=solution.refinement_steps + steps,
        pivot_growth=inverse.pivot_growth,
        inverse_error=checker.inverse_error,
        least_condition=checker.least_condition,
    )


@np.errstate(all="ignore")
def check_backward_errors(system: System, x: Reals, scales: Scales, comm: Comm) -> Verification:
    """Verify x without factors, and therefore without an estimate of its error. Collective."""
    return _Checker(system, Inverse(scales, lambda b: b), comm).check(x).verification()


def has_accurate_factors(solution: Solution) -> bool:
    """Return whether a solution's factors solved random right-hand sides to an error below 25%.

    The result is False if the factors were not tested, as for a generated system.
    """
    return _is_trusted(solution.inverse_error)


def has_reliable_estimate(solution: Solution, max_condition: float) -> bool:
    """Return whether the estimate of x's error can be trusted without a second solve.

    The factors must be accurate, and the solution's `least_condition` below `max_condition`. Past a
    condition number near 1/ε, factors can be accurate for random right-hand sides and still miss a
    large error in x.
    """
    return has_accurate_factors(solution) and (solution.least_condition or 0) < max_condition


def max_trusted_condition(dtype: DTypeLike) -> float:
    """Return the condition number, 0.1/ε, from which error estimates in `dtype` are unreliable."""
    return 0.1 / unit_roundoff(np.dtype(dtype))


def check_without_x(system: System, solution: Solution, pivot_growth: float | None) -> Solution:
    """Attach a failing verification to a solution that has no usable x, as after a zero pivot."""
    check = Verification(np.inf, None, np.inf, is_benchmark=system.is_benchmark)
    return replace(solution, verification=check, pivot_growth=pivot_growth)


def _is_trusted(inverse_error: float | None) -> bool:
    return inverse_error is not None and inverse_error < _TRUSTED_INVERSE_ERROR


class _Checker:
    """The data that all checks of one solve share: the system, its factors, and their accuracy."""

    def __init__(self, system: System, inverse: Inverse, comm: Comm) -> None:
        self.system, self.inverse, self.comm = system, inverse, comm
        self.known_solution = collectively(comm, system.known_solution)
        self.inverse_error: float | None = None
        self.least_condition: float | None = None

    def check(self, x: Reals) -> "_Candidate":
        residuals = compute_residuals(self.system, self.inverse.scales, self._scale(x), self.comm)
        return _Candidate(self, x, residuals)

    def check_with_probes(self, x: Reals) -> "_Candidate":
        """Check x and, in the same pass, how well the factors solve for random right-hand sides.

        The test of the factors sets `inverse_error` and `least_condition`. It is skipped if the
        inverse has no `pivot_growth`.
        """
        if self.inverse.pivot_growth is None:
            return self.check(x)
        system, inverse = self.system, self.inverse
        probes = probe_vectors(system.size, _PROBES)
        both = np.hstack([self._scale(x), inverse.solve(probes)])
        residuals = compute_residuals(system, inverse.scales, both, self.comm, probes)
        probed = residuals.columns(slice(system.nrhs, None))
        correction = inverse.solve(probed.residual)
        self.inverse_error = self._largest_ratio(correction, probed.x)
        self.least_condition = self._bound_condition(probed)
        if self.trusts_factors and self.least_condition >= max_trusted_condition(np.float64):
            slowest = self._slowest_convergence(probed.residual, correction)
            self.inverse_error = max(self.inverse_error, slowest)
        return _Candidate(self, x, residuals.columns(slice(system.nrhs)))

    @property
    def trusts_factors(self) -> bool:
        return _is_trusted(self.inverse_error)

    def _bound_condition(self, probed: Residuals) -> float:
        """Return a lower bound on the condition number, from the solutions for the random probes.

        The bound is the largest ‖A‖·‖y‖ / ‖A·y‖ of some vectors y that A nearly annihilates. It
        holds for any y, however bad the factors are.
        """
        y, images = probed.x, probed.b - probed.residual
        if (self.inverse_error or 0) >= SUSPECT_INVERSE_ERROR:
            # If A is singular, this removes from y all that is not in its null space.
            cleaned = y - self.inverse.solve(images)
            high, low = self._multiply(cleaned)
            y, images = np.hstack([y, cleaned]), np.hstack([images, high + low])
        bounds = probed.row_norms.max() * ratios(norms(y), norms(images))
        is_usable = np.isfinite(norms(y)) & np.isfinite(norms(images))
        return self.comm.bcast(float(bounds[is_usable].max(initial=1)))

    def _slowest_convergence(self, residual: Doubles, correction: Doubles) -> float:
        """Refine the probes' solutions, and return the largest ratio of successive corrections.

        The ratio is of the later to the earlier, so 1 or more means no convergence. If those
        solutions are huge, they can hide a direction that the factors get wrong. That direction
        shows once the rest has converged.
        """
        slowest = 0.0
        for _ in range(_TRIAL_STEPS):
            high, low = self._multiply(correction)
            residual = (residual - high) - low
            previous, correction = correction, self.inverse.solve(residual)
            slowest = max(slowest, self._largest_ratio(correction, previous))
        return slowest

    def _multiply(self, vectors: Doubles) -> tuple[Doubles, Doubles]:
        return multiply(self.system, self.inverse.scales, vectors, vectors[:, :0], self.comm)[:2]

    def _largest_ratio(self, vectors: Doubles, references: Doubles) -> float:
        return self.comm.bcast(float(ratios(norms(vectors), norms(references)).max()))

    def _scale(self, x: Reals) -> Doubles:
        """Convert x to the unknowns of the scaled system, with one column per right-hand side."""
        columns = np.asarray(x, np.float64).reshape(self.system.size, self.system.nrhs)
        return columns / self.inverse.scales.unknowns[:, None]


class _Candidate:
    """A candidate for x during refinement, with its errors. Construction is collective."""

    def __init__(self, checker: _Checker, x: Reals, residuals: Residuals) -> None:
        self._checker, self.x, self.residuals = checker, x, residuals
        system, inverse = checker.system, checker.inverse
        self._roundoff = roundoff = unit_roundoff(x.dtype)
        self._unknown_scales = inverse.scales.unknowns[:, None]
        self._x_norms = norms(residuals.x * self._unknown_scales)

        # After large pivot growth, equations with tiny terms get no allowance.
        guard = 0 if is_large_growth(inverse.pivot_growth, system.size) else roundoff**0.25
        errors = (
            normwise_errors(residuals, inverse.scales).max(),
            row_errors(residuals, guard).max(),
            self._relative_size(self._correction) if checker.inverse_error is not None else 0,
            normwise_errors(
                replace(residuals, original_row_norms=residuals.row_norms), Scales.ones(system.size)
            ).max(),
        )
        agreed = checker.comm.bcast(list(map(float, errors)))
        self._normwise, self._by_rows, self._change, self.scaled_error = agreed
        self._row_limit = row_error_limit(system.size, roundoff, system.is_benchmark)

    @property
    def is_finite(self) -> bool:
        return self._normwise < np.inf

    @property
    def doubt(self) -> float:
        """The largest ratio of one of x's errors to its threshold. From 1 on, x is refined."""
        return max(error / threshold for error, threshold in self._doubts().values())

    def describe_doubt(self) -> str:
        """Return a phrase that gives the error of x that is furthest past its threshold."""
        doubts = self._doubts()
        name = max(doubts, key=lambda name: doubts[name][0] / doubts[name][1])
        return f"its {name} was {doubts[name][0]:.2g}"

    def corrected_x(self) -> Reals:
        return ((self.residuals.x + self._correction) * self._unknown_scales).astype(self.x.dtype)

    def verification(self, is_refined: bool = False) -> Verification:
        system, known = self._checker.system, self._checker.known_solution
        relative_error = None
        if known is not None:
            differences = np.reshape(self.x, (system.size, system.nrhs)) - known
            relative_error = float(ratios(norms(differences), norms(known)).max())
        verification = Verification(
            residual=self._normwise / self._roundoff / system.size,
            relative_error=relative_error,
            backward_error=self._normwise,
            backward_error_limit=self._roundoff**0.5,
            row_backward_error=self._by_rows,
            row_backward_error_limit=self._row_limit,
            error_estimate=self._estimate_error(is_refined),
            is_benchmark=system.is_benchmark,
        )
        return self._checker.comm.bcast(verification)

    def _doubts(self) -> dict[str, tuple[float, float]]:
        """Map the name of each error of x to its value and the threshold at which x is refined."""
        system = self._checker.system
        stable = min(RESIDUAL_LIMIT * system.size * self._roundoff, self._roundoff**0.5)
        row_threshold = self._row_limit if system.is_benchmark else stable
        return {
            "backward error": (self._normwise, stable),
            "backward error by rows": (self._by_rows, row_threshold),
            "estimated error": (self._change if self._checker.trusts_factors else 0, FEW_DIGITS),
        }

    @cached_property
    def _correction(self) -> Doubles:
        return self._checker.inverse.solve(self.residuals.residual)

    def _estimate_error(self, is_refined: bool) -> float | None:
        inverse_error = self._checker.inverse_error
        if inverse_error is None:
            return None
        if not self._checker.trusts_factors:
            return max(self._change, inverse_error)
        uncertainty = self._uncertainty(DOUBLE_ROUNDOFF)
        if uncertainty >= NO_DIGIT and self._change < _LUCKY_ERROR and not is_refined:
            # Rounding should have left no digit, so A and b must be exact.
            uncertainty = self._uncertainty(0)
        minimum = self._roundoff if self.residuals.residual.any() else 0
        return max(self._change / (1 - inverse_error), uncertainty, minimum)

    def _uncertainty(self, data_error: float) -> float:
        """Estimate the part of x's error that the refinement correction cannot show.

        A and b are known only to a relative `data_error`, so digits of x that depend on that error
        are meaningless. The solve for the correction has rounding errors too. An equation that x
        satisfies exactly, as in a system of integers, is taken to be exact.
        """
        residuals, solve = self.residuals, self._checker.inverse.solve
        of_data = data_error * residuals.terms
        of_correction = self._roundoff * (abs(residuals.residual) + self._change * residuals.terms)
        roundings = np.where(residuals.residual == 0, 0, of_data + of_correction)
        signs = np.sign(probe_vectors(len(roundings), _ROUNDING_SAMPLES))
        return max(self._relative_size(solve(roundings * each[:, None])) for each in signs.T)

    def _relative_size(self, change: Doubles) -> float:
        """Return ‖change‖∞ / ‖x‖∞ in the original unknowns, for the worst right-hand side.

        `change` is given in the scaled unknowns.
        """
        return float(ratios(norms(change * self._unknown_scales), self._x_norms).max())
