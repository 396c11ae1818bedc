"""What the models of jobs and of bursts share: sums of costs, and intervals."""

import numpy as np
from scipy.optimize import nnls

#: Of every interval.
COVERAGE = 0.9
_ROUNDS, _LEAST_ERROR = 15, 0.01


def fit_costs(
    terms: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None, rounds: int = _ROUNDS
) -> np.ndarray:
    """Non-negative costs, such that `terms @ costs` has the least absolute relative error.

    The first round is least squares. Each later one weighs a row down by its error.
    """
    weights = np.ones(len(values)) if weights is None else weights
    relative = terms / values[:, None]
    scales = np.where(relative.any(axis=0), relative.max(axis=0), 1)
    relative, errors = relative / scales, np.ones(len(values))
    for _ in range(rounds):
        roots = np.sqrt(weights / np.maximum(errors, _LEAST_ERROR))
        costs = nnls(relative * roots[:, None], roots, maxiter=100 * len(scales))[0]
        errors = abs(relative @ costs - 1)
    return costs / scales


def covering_quantile(errors: np.ndarray, cases: int, weights: np.ndarray | None = None) -> float:
    """What the error of one more case should stay below, given those of independent `cases`.

    It is the conformal quantile, which lies the higher the fewer cases there are.

    >>> covering_quantile(np.arange(1.0, 20), 19), covering_quantile(np.arange(1.0, 6), 5)
    (18.0, 5.0)
    """
    level = min(1, COVERAGE * (cases + 1) / cases - 1e-12)
    return float(np.quantile(errors, level, weights=weights, method="inverted_cdf"))
