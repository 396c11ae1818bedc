"""A configuration's noise, judged with help from the others' (doi:10.2202/1544-6115.1027).

Five repetitions say little about a variance, and a whole table says much. Smyth's method finds how
alike the table's variances are, and draws each towards the common one by just that much.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma, fdtrc, polygamma

# However alike the variances look, a few may differ, so the table counts for no more than this.
_MOST_BORROWED_FREEDOM = 30
_OUTLIER_CHANCE = 0.01


def moderated(variances: np.ndarray, freedoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Better variances, and their degrees of freedom. A row that has none gains none."""
    is_known = (freedoms > 0) & (variances > 0)
    if is_known.sum() < 2:
        return variances, freedoms
    halves = freedoms[is_known] / 2
    logarithms = np.log(variances[is_known]) - digamma(halves) + np.log(halves)
    excess = logarithms.var(ddof=1) - polygamma(1, halves).mean()
    borrowed = min(_MOST_BORROWED_FREEDOM, 2 * halves.sum() - 2 * halves.mean())
    if excess > polygamma(1, borrowed / 2):
        borrowed = 2 * brentq(lambda half: polygamma(1, half) - excess, 1e-6, borrowed / 2)
    common = np.exp(logarithms.mean() + digamma(borrowed / 2) - np.log(borrowed / 2))

    # One that is far noisier than the rest, as with faults at changing moments, stands alone.
    is_outlier = fdtrc(np.maximum(freedoms, 1), borrowed, variances / common) < _OUTLIER_CHANCE
    shares = np.where(is_outlier | (freedoms == 0), 0, borrowed)
    total = freedoms + shares
    return (freedoms * variances + shares * common) / np.maximum(total, 1), total
