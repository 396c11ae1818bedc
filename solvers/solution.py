"""The result of a solve: x, its verification, and the error for an x that fails."""

import math
from dataclasses import dataclass

from solvemeter.kernels.arrays import Reals

#: HPL's limit on the scaled residual.
RESIDUAL_LIMIT = 16.0
#: The relative errors at which x has no correct digit, and at which it has fewer than two.
NO_DIGIT, FEW_DIGITS = 0.1, 0.01


def right_digits(error: float) -> int:
    """Count the correct decimal digits that a relative error implies, up to the 16 of a double.

    >>> right_digits(3e-9), right_digits(0.1), right_digits(math.inf), right_digits(0)
    (8, 0, 0, 16)
    """
    return min(16, math.floor(-math.log10(max(error, 1e-17)))) if error < NO_DIGIT else 0


@dataclass(frozen=True)
class Verification:
    """The errors of a solution x, and whether x passes its check.

    Each error is the worst over the right-hand sides, and is infinite instead of NaN. All norms are
    the infinity norm, and ε is the unit roundoff of x: 6·10⁻⁸ in single precision, and 1.1·10⁻¹⁶ in
    double and mixed precision.

    x passes if its backward errors are below their limits and `error` is below 0.1, so that at
    least one digit is right. For a `GeneratedSystem`, only the backward errors count.

    Attributes
    ----------
    residual : float
        HPL's scaled residual, which is `backward_error` divided by n·ε. It must be below 16.
    relative_error : float or None
        The error `‖x - x*‖ / ‖x*‖`, if the system knows its exact solution `x*`.
    backward_error : float or None
        The normwise backward error, ‖b - Ax‖ / (‖A‖·‖x‖ + ‖b‖).
    backward_error_limit : float or None
        The value that `backward_error` must stay below, which is √ε.
    row_backward_error : float or None
        The backward error by rows: the largest |b - Ax| / (|A|·|x| + |b|) of any equation. It is
        None if `is_projected` is true.
    row_backward_error_limit : float or None
        The value that `row_backward_error` must stay below. It is √ε, or lower for a generated
        system in single precision.
    error_estimate : float or None
        An estimate of `‖x - x*‖ / ‖x‖`, which needs no known solution. A generated system has none.
    is_benchmark : bool
        Whether only the backward errors decide if x passes, as for a generated system.
    is_projected : bool
        Whether the errors were estimated from random projections of the scaled matrix, without
        reading A again. `Factors.solve` and solves in place check x in this way.
    cause : str or None
        Why x failed and what would solve the system, where that is known.
    relative_residual : float or None
        For an iterative solver, ‖b - Ax‖₂ / ‖b‖₂, computed from the system's own entries.
    rtol : float or None
        The value that `relative_residual` must not exceed. It replaces the limits on the scaled
        residual and on the backward errors.
    problem : str or None
        What is wrong with the value that a user's solver returned, if it is not a usable x.

    Examples
    --------
    >>> from mpi4py import MPI
    >>> from solvemeter import GeneratedSystem, solve
    >>> verification = solve(GeneratedSystem(100), MPI.COMM_SELF).verification
    >>> verification.passed, verification.failure, verification.right_digits >= 8
    (True, None, True)
    """

    residual: float
    relative_error: float | None
    backward_error: float | None = None
    backward_error_limit: float | None = None
    row_backward_error: float | None = None
    row_backward_error_limit: float | None = None
    error_estimate: float | None = None
    is_benchmark: bool = False
    is_projected: bool = False
    cause: str | None = None
    relative_residual: float | None = None
    rtol: float | None = None
    problem: str | None = None

    @property
    def passed(self) -> bool:
        """Whether x passes its check."""
        return self.failure is None

    @property
    def error(self) -> float | None:
        """The `relative_error` of x if the exact solution is known, or else `error_estimate`."""
        return self.error_estimate if self.relative_error is None else self.relative_error

    @property
    def right_digits(self) -> int | None:
        """The number of correct leading digits in x's largest entry, or None without an `error`.

        Smaller entries of x may have fewer correct digits.
        """
        return None if self.error is None else right_digits(self.error)

    @property
    def failure(self) -> str | None:
        """A message that says why x fails its check, or None if x passes."""
        symptom = self.backward_failure
        if symptom is None and not self.is_benchmark and self.right_digits == 0:
            verb = "may have" if self.relative_error is None else "has"
            symptom = f"x {verb} no right digit ({self._describe_error()})"
        return f"{symptom}: {self.cause}" if symptom and self.cause else symptom

    @property
    def backward_failure(self) -> str | None:
        """A message that names the backward error that is past its limit, or None if none is."""
        if self.problem:
            return self.problem
        if self.residual == math.inf:
            return "x or its residual is not finite"
        if self.rtol is not None and self.relative_residual is not None:
            failure = f"the relative residual is {self.relative_residual:.3g}, above {self.rtol:g}"
            return None if self.relative_residual <= self.rtol else failure
        for name, value, limit in (
            ("scaled residual", self.residual, RESIDUAL_LIMIT),
            ("backward error", self.backward_error, self.backward_error_limit),
            ("backward error by rows", self.row_backward_error, self.row_backward_error_limit),
        ):
            if value is not None and limit and not value < limit:
                name = f"estimated {name}" if self.is_projected else name
                return f"the {name} is {value:.3g}, not below {limit:.3g}"
        return None

    @property
    def caveat(self) -> str | None:
        """A warning if x passes with fewer than two correct digits, and otherwise None."""
        if not self.passed or self.error is None or self.error < FEW_DIGITS:
            return None
        return (
            f"x solves a nearby system, but fewer than 2 of its digits are right "
            f"({self._describe_error()})"
        )

    def _describe_error(self) -> str:
        kind = "estimated" if self.relative_error is None else "relative"
        return f"its {kind} error is {self.error:.2g}"


@dataclass(frozen=True)
class Solution:
    """The result of a solve, which is the same on every rank.

    `pivot_growth`, `inverse_error` and `least_condition` are measured while x is verified. They are
    None for a generated system, and where the check did not need them.

    Attributes
    ----------
    x : numpy.ndarray
        The solution, with shape `(size, nrhs)`. Its type is `float32` in single precision, and
        `float64` in double and mixed precision.
    pivot_ratio : float or None
        The magnitude of the smallest pivot divided by that of the largest. It is None for a solver
        that reports no pivots.
    was_recovered : bool
        Whether the solve recovered from a loss of ranks.
    verification : Verification or None
        The errors of x, or None after `verified=False`.
    refinement_steps : int
        The number of solves with the factors after the first, spent on refining x.
    has_single_factors : bool
        Whether x came from single-precision factors. It is false for a mixed-precision solve that
        fell back on double precision.
    pivot_growth : float or None
        The largest entry of the factors, with A scaled so that its own largest entry is between 1/2
        and 1.
    inverse_error : float or None
        The relative error with which the factors solve for random right-hand sides.
    least_condition : float or None
        A proven lower bound on the condition number of the scaled matrix.
    was_repaired : bool
        Whether x was repaired after a silent error in its factors.
    iterations : int or None
        The number of iterations of an iterative solver, without any that a rollback discarded.
    nonzeros : int or None
        The number of stored entries of a matrix that was kept sparse.
    operations : float or None
        The floating-point operations that a user's solver has counted for itself.

    Examples
    --------
    >>> from mpi4py import MPI
    >>> from solvemeter import GeneratedSystem, solve
    >>> solution = solve(GeneratedSystem(100, nrhs=3), MPI.COMM_SELF, precision="mixed")
    >>> solution.x.shape, solution.has_single_factors, solution.was_recovered
    ((100, 3), True, False)
    """

    x: Reals
    pivot_ratio: float | None = None
    was_recovered: bool = False
    verification: Verification | None = None
    refinement_steps: int = 0
    has_single_factors: bool = False
    pivot_growth: float | None = None
    inverse_error: float | None = None
    least_condition: float | None = None
    was_repaired: bool = False
    iterations: int | None = None
    nonzeros: int | None = None
    operations: float | None = None

    @property
    def has_zero_pivot(self) -> bool:
        """Whether the elimination met a pivot that is exactly zero, in which case x is NaN."""
        return self.pivot_ratio == 0


class VerificationError(ArithmeticError):
    """The x of a solve failed its verification.

    The error is raised on every rank. Its message is `verification.failure`.

    Parameters
    ----------
    solution : Solution
        The solution that failed, which must have a verification.

    Attributes
    ----------
    solution : Solution
        The solution with the x that failed.
    verification : Verification
        The errors of that x, and the cause of the failure.
    """

    def __init__(self, solution: Solution) -> None:
        assert solution.verification
        super().__init__(solution)
        self.solution, self.verification = solution, solution.verification

    def __str__(self) -> str:
        return self.verification.failure or ""

    def __repr__(self) -> str:
        return f"VerificationError({str(self)!r})"


def pivot_ratio(smallest: float, largest: float) -> float:
    """Divide the smallest pivot by the largest. The ratio is zero only if a pivot is."""
    return max(smallest / largest, math.ulp(0)) if smallest and largest else 0.0


def is_large_growth(growth: float | None, size: int) -> bool:
    """Return whether the pivot growth is far larger than that of a random matrix of this size.

    The threshold is 16·`size`. A growth of None, which was not measured, is not large.
    """
    return growth is not None and not growth < 16 * size
