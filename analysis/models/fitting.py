"""The cost fit and the interval quantile that the job model and the IPC model share."""

import numpy as np
from scipy.optimize import nnls

#: The fraction of new cases that a prediction interval should contain.
_COVERAGE = 0.9
_ROUNDS, _MIN_ERROR = 15, 0.01


def fit_costs(
    terms: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None, rounds: int = _ROUNDS
) -> np.ndarray:
    """Return the non-negative costs that minimise the absolute relative error of `terms @ costs`.

    `terms` has a column for each cost, and a row for each of the `values`, which must be positive.
    `weights` weights the rows. The method is iteratively reweighted least squares: the first round
    is least squares of the relative errors, and each later round divides a row's weight by its
    error.
    """
    weights = np.ones(len(values)) if weights is None else weights
    relative = terms / values[:, None]
    scales = np.where(relative.any(axis=0), relative.max(axis=0), 1)
    relative, errors = relative / scales, np.ones(len(values))
    for _ in range(rounds):
        roots = np.sqrt(weights / np.maximum(errors, _MIN_ERROR))
        costs = nnls(relative * roots[:, None], roots, maxiter=100 * len(scales))[0]
        errors = abs(relative @ costs - 1)
    return costs / scales


def covering_quantile(errors: np.ndarray, cases: int, weights: np.ndarray | None = None) -> float:
    """Return the bound that the error of a new case should stay below with 90% probability.

    The bound is the conformal quantile of the observed `errors`, which come from `cases`
    independent cases and may have a weight each. The fewer cases there are, the higher the
    quantile; with fewer than nine, the bound is the largest error.

    >>> covering_quantile(np.arange(1.0, 20), 19), covering_quantile(np.arange(1.0, 6), 5)
    (18.0, 5.0)
    """
    level = min(1, _COVERAGE * (cases + 1) / cases - 1e-12)
    return float(np.quantile(errors, level, weights=weights, method="inverted_cdf"))
