"""What a solve returns, and the verdict on it."""

from dataclasses import dataclass

from solvemeter.kernels.arrays import Reals

RESIDUAL_LIMIT = 16.0
_FEW_DIGITS = 0.01


@dataclass(frozen=True)
class Verification:
    """The worst figures over the right-hand sides, in the infinity norm. NaN becomes infinite.

    `backward_error` is ‖Ax - b‖ / (‖A‖·‖x‖ + ‖b‖), and `residual` is HPL's: that over n·ε.
    `relative_error` is ‖x - x*‖ / ‖x*‖, or None where the solution x* is unknown.
    """

    residual: float
    relative_error: float | None
    backward_error: float | None = None
    backward_error_limit: float | None = None
    residual_over_rhs: float | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None

    @property
    def failure(self) -> str | None:
        """HPL's test alone grows laxer with n, until any x passes in single precision."""
        for what, value, limit in (
            ("scaled residual", self.residual, RESIDUAL_LIMIT),
            ("backward error", self.backward_error, self.backward_error_limit),
        ):
            if value is not None and limit and not value < limit:
                return f"the {what} is {value:.3g}, not below {limit:.3g}"
        return None

    @property
    def caveat(self) -> str | None:
        """A sound solve of a matrix that is ill-conditioned for its precision has few digits."""
        what, error = "its relative error", self.relative_error
        if error is None:
            what, error = "the norm of Ax - b over that of b", self.residual_over_rhs
        if not self.passed or error is None or error < _FEW_DIGITS:
            return None
        return (
            f"the solve is sound, but fewer than 2 digits of x may be right ({what} is "
            f"{error:.2g}): the matrix is singular or ill-conditioned in this precision"
        )


@dataclass(frozen=True)
class Solution:
    """`x` has one column per right-hand side, in the solve's precision, and is on every rank.

    `pivot_ratio` is the smallest pivot over the largest; near zero it hints at singularity.
    `verification` is there if the solve was `verified`. `refinement_steps` counts the solves with
    the factors that followed the first. `has_single_factors` is false for a mixed solve that fell
    back on double precision.
    """

    x: Reals
    pivot_ratio: float
    was_recovered: bool = False
    verification: Verification | None = None
    refinement_steps: int = 0
    has_single_factors: bool = False
