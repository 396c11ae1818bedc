"""Ratios of after to before, with intervals that hold for a whole table together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma, fdtrc, polygamma

from solvemeter.analysis.uncertainty import Estimate

# Under the promised 5%, to leave room for noise that is not quite log-normal.
_FALSE_ALARM_CHANCE = 0.035
# However alike the variances look, a few may differ, so the table counts for no more than this.
_MOST_BORROWED_FREEDOM = 150
_OUTLIER_CHANCE = 0.01
_ITERATIONS = 20


@dataclass(frozen=True)
class Moments:
    """Of one metric's logarithm: a row for each configuration, and columns for before and after.

    `least_variances`, one a row, are those that rounding may hide.
    """

    means: np.ndarray
    variances: np.ndarray
    counts: np.ndarray
    least_variances: np.ndarray


def table_ratios(*families: Sequence[Moments]) -> list[Estimate]:
    """Give every row's ratio, in the order of the families, their metrics and their rows.

    The chance of a false alarm is shared out by Bonferroni's rule: evenly among the families, and
    then among the rows of each. A program's many phases thus cost its whole time little power.
    """
    differences = [
        [row for moments in metrics for row in zip(*_differences(moments), strict=True)]
        for metrics in families
    ]
    tests = [sum(freedom > 0 for *_, freedom in rows) for rows in differences]
    chance_of_a_family = _FALSE_ALARM_CHANCE / max(1, sum(count > 0 for count in tests))
    return [
        Estimate.of_logarithm(mean, error, freedom, chance_of_a_family / max(1, count))
        for rows, count in zip(differences, tests, strict=True)
        for mean, error, freedom in rows
    ]


def _differences(moments: Moments) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With their standard errors, and the degrees of freedom of those."""
    counts, freedoms = moments.counts, (moments.counts - 1).sum(axis=1)
    pooled = ((counts - 1) * np.nan_to_num(moments.variances)).sum(axis=1) / np.maximum(freedoms, 1)
    pooled, freedoms = _moderated(np.maximum(pooled, moments.least_variances), freedoms)
    # Equal values need not have quite equal means, once they are rounded.
    errors = np.sqrt(pooled * (1 / counts).sum(axis=1)) + 1e-12
    return moments.means[:, 1] - moments.means[:, 0], errors, freedoms


def _moderated(variances: np.ndarray, freedoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Better variances, and their degrees of freedom. A row that has none gains none.

    Five repetitions say little about a variance, and a whole table says much. Smyth's method finds
    how alike the table's variances are, and draws each towards the common one by just that much:
    doi:10.2202/1544-6115.1027.
    """
    is_known = (freedoms > 0) & (variances > 0)
    if is_known.sum() < 2:
        return variances, freedoms
    halves = freedoms[is_known] / 2
    logarithms = np.log(variances[is_known]) - digamma(halves) + np.log(halves)
    excess = logarithms.var(ddof=1) - polygamma(1, halves).mean()
    borrowed = min(_MOST_BORROWED_FREEDOM, 2 * halves.sum() - 2 * halves.mean())
    if excess > polygamma(1, borrowed / 2):
        borrowed = 2 * brentq(lambda half: polygamma(1, half) - excess, 1e-6, borrowed / 2)

    # The likeliest common variance. Each row takes that of the others, or it would count twice.
    known, likeliest = variances[is_known], np.exp(logarithms.mean())
    for _ in range(_ITERATIONS):
        weights = halves * (borrowed + 2 * halves) / (borrowed * likeliest + 2 * halves * known)
        likeliest = weights @ known / weights.sum()
    common = np.full(len(variances), likeliest)
    common[is_known] = (weights @ known - weights * known) / (weights.sum() - weights)

    # One that is far noisier than the rest, as with faults at changing moments, stands alone.
    is_outlier = fdtrc(np.maximum(freedoms, 1), borrowed, variances / common) < _OUTLIER_CHANCE
    shares = np.where(is_outlier | (freedoms == 0), 0, borrowed)
    total = freedoms + shares
    return (freedoms * variances + shares * common) / np.maximum(total, 1), total
