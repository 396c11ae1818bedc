"""The backward errors of x, and their limits. They say whether x solves a nearby system."""

from typing import Any

import numpy as np

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.checks.residuals import Residuals
from solvemeter.solvers.checks.scales import Scales


def unit_roundoff(dtype: np.dtype[Any]) -> float:
    return float(np.finfo(dtype).eps) / 2


DOUBLE_ROUNDOFF = unit_roundoff(np.dtype(np.float64))


def normwise_errors(residuals: Residuals, scales: Scales) -> Doubles:
    """Return ‖b - Ax‖ / (‖A‖·‖x‖ + ‖b‖) of the original system, for each right-hand side."""
    # A common factor cancels, and this one keeps the norms of a huge matrix from overflowing.
    weights = scales.equations.min() / scales.equations
    a_norm = (residuals.original_row_norms * weights).max()
    x_norms = norms(residuals.x * scales.unknowns[:, None])
    sizes = a_norm * x_norms + norms(residuals.b * weights[:, None])
    errors = ratios(norms(residuals.residual * weights[:, None]), sizes)
    return np.where(np.isfinite(sizes), errors, np.inf)


def row_errors(residuals: Residuals, guard: float) -> Doubles:
    """Return the backward error of Oettli and Prager, for each right-hand side.

    An equation of a sparse system may have only zeros among its terms, which no rounded x meets
    to any digit. As Arioli, Demmel and Duff advise, such an equation is measured against its norm
    times that of x. Here its terms count as at least the share `guard` of that product.
    """
    least_terms = guard * np.outer(residuals.row_norms, norms(residuals.x))
    return ratios(abs(residuals.residual), np.maximum(residuals.terms, least_terms)).max(axis=0)


def row_error_limit(size: int, roundoff: float, is_benchmark: bool) -> float:
    """Return the backward error by rows from which x fails.

    In single precision, √ε would pass a generated system's x with a wrong entry. The rounding
    errors of those systems are known to stay far below n·ε/4, so that is their limit.
    """
    limit: float = roundoff**0.5
    if is_benchmark:
        return min(limit, max(size, 1000) * unit_roundoff(np.dtype(np.float32)) / 4)
    return limit


def norms(vectors: Doubles) -> Doubles:
    """Return the infinity norm of each column. NaN becomes infinite."""
    return np.nan_to_num(abs(vectors).max(axis=0), nan=np.inf, posinf=np.inf)


def ratios(errors: Doubles, sizes: Doubles) -> Doubles:
    """Divide errors by sizes, so that 0/0 is zero and any other NaN is infinite."""
    return np.where(errors == 0, 0, np.nan_to_num(errors / sizes, nan=np.inf, posinf=np.inf))
