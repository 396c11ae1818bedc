"""The test whether the residual of a dense solve is larger than rounding can make it."""

from dataclasses import dataclass

import numpy as np

from solvemeter.solvers.solution import RESIDUAL_LIMIT, is_large_growth
from solvemeter.solvers.verification.residuals import Residuals

_SMALLEST_SIZE = 16


class Anomaly(Exception):
    """A signal that only a silent error explains the residual of x. Every rank raises it.

    `symptom` is the normwise backward error of the scaled system.
    """

    def __init__(self, symptom: float, residuals: Residuals) -> None:
        super().__init__(symptom)
        self.symptom, self.residuals = symptom, residuals


@dataclass(frozen=True)
class Expectation:
    """The facts about a solve that bound its backward error.

    `roundoff` is the unit roundoff of the arithmetic that decides the error. `is_inexact` says that
    a recovery has amplified the rounding errors.
    """

    size: int
    roundoff: float
    is_benchmark: bool
    is_inexact: bool

    def rules_out(self, error: float, pivot_growth: float | None) -> bool:
        """Return whether rounding cannot have caused a backward error of the scaled system.

        The pivots of a benchmark's matrix grow little, so it needs no `pivot_growth`. Any other
        matrix may grow or overflow by itself, and then the result is False.
        """
        if not np.isfinite(error) and (self.is_inexact or not self.is_benchmark):
            return False
        if not self.is_benchmark and (
            pivot_growth is None or is_large_growth(pivot_growth, self.size)
        ):
            return False
        limit = RESIDUAL_LIMIT * max(self.size, _SMALLEST_SIZE) * self.roundoff
        # In single precision, HPL's limit is too lax for a large system.
        limit = min(limit, self.roundoff**0.5) * max(1, (pivot_growth or 0) / self.size)
        return not error < (max(limit, self.roundoff ** (1 / 3)) if self.is_inexact else limit)
