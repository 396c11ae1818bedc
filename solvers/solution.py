"""What a solve returns: x, and the verdict on it."""

import math
from dataclasses import dataclass

from solvemeter.kernels.arrays import Reals

RESIDUAL_LIMIT = 16.0
#: The relative errors from which x has no right digit, and fewer than two.
NO_DIGIT, FEW_DIGITS = 0.1, 0.01


def right_digits(error: float) -> int:
    """Count the decimal digits that a relative error leaves right, up to the 16 of a double.

    >>> right_digits(3e-9), right_digits(0.1), right_digits(math.inf), right_digits(0)
    (8, 0, 0, 16)
    """
    return min(16, math.floor(-math.log10(max(error, 1e-17)))) if error < NO_DIGIT else 0


@dataclass(frozen=True)
class Verification:
    """The verdict on x. Each figure is the worst over the right-hand sides, and never NaN.

    Attributes
    ----------
    backward_error : float
        The normwise backward error, ‖b - Ax‖ / (‖A‖·‖x‖ + ‖b‖), in the infinity norm.
    residual : float
        HPL's scaled residual, which is the normwise backward error over n·ε.
    row_backward_error : float or None
        The backward error by rows: the largest |b - Ax| / (|A|·|x| + |b|) of any equation.
    relative_error : float or None
        ‖x - x*‖ / ‖x*‖, where the system knows its solution x*.
    error_estimate : float or None
        An estimate of ‖x - x*‖ / ‖x‖. A generated system has none.
    is_benchmark : bool
        Whether the system is a generated one, which is judged by its backward errors alone.
    is_projected : bool
        Whether the figures were estimated from random projections of A, without reading A again.
    cause : str or None
        Why x failed, and what would solve the system, where that is known.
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

    @property
    def passed(self) -> bool:
        return self.failure is None

    @property
    def error(self) -> float | None:
        """The relative error of x where the solution is known, and otherwise its estimate."""
        return self.error_estimate if self.relative_error is None else self.relative_error

    @property
    def right_digits(self) -> int | None:
        """How many leading digits of x's largest entry are right, judging by `error`."""
        return None if self.error is None else right_digits(self.error)

    @property
    def failure(self) -> str | None:
        """Why x does not pass, or None if it does."""
        symptom = self.backward_failure
        if symptom is None and not self.is_benchmark and self.right_digits == 0:
            verb = "may have" if self.relative_error is None else "has"
            symptom = f"x {verb} no right digit ({self._describe_error()})"
        return f"{symptom}: {self.cause}" if symptom and self.cause else symptom

    @property
    def backward_failure(self) -> str | None:
        """Which backward error is above its limit, or None if x solves a nearby system."""
        if self.residual == math.inf:
            return "x or its residual is not finite"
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
        """A warning for an x that passes with fewer than two right digits, or None."""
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
    """The result of a solve, the same on every rank.

    Attributes
    ----------
    x : ndarray
        One column for each right-hand side, in the solve's precision.
    pivot_ratio : float
        The smallest pivot over the largest.
    verification : Verification or None
        The verdict on x, unless the solve was not `verified`.
    refinement_steps : int
        The solves with the factors that followed the first.
    has_single_factors : bool
        Whether x came from factors in single precision. A mixed solve that fell back has not.
    pivot_growth : float or None
        The largest entry of the factors, where A was scaled so that its own is just below 1.
    inverse_error : float or None
        The relative error with which the factors solve for random right-hand sides.
    least_condition : float or None
        A proven lower bound of the scaled matrix's condition number.

    The last three are measured by the check of a system that is not generated.
    """

    x: Reals
    pivot_ratio: float
    was_recovered: bool = False
    verification: Verification | None = None
    refinement_steps: int = 0
    has_single_factors: bool = False
    pivot_growth: float | None = None
    inverse_error: float | None = None
    least_condition: float | None = None

    @property
    def has_zero_pivot(self) -> bool:
        """Whether the elimination met a pivot that is exactly zero. Then x is NaN."""
        return self.pivot_ratio == 0


class VerificationError(ArithmeticError):
    """A solve's x failed its check. Every rank raises this.

    `verification` has the figures and the cause, and `solution` has the x that failed.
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
    """Return whether the factors grew far more than those of a random matrix do."""
    return growth is not None and not growth < 16 * size
