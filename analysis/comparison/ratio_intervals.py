"""Confidence intervals that hold for all the ratios of a `diff` together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma, fdtrc, polygamma

from solvemeter.analysis.uncertainty import Estimate

# This is below the promised 5%, to allow for noise that is not quite log-normal.
_FALSE_ALARM_CHANCE = 0.035
# However alike the variances look, a few may differ, so a row borrows at most this many
# degrees of freedom from the table.
_MAX_BORROWED_FREEDOM = 150
_OUTLIER_CHANCE = 0.01
_ITERATIONS = 20


@dataclass(frozen=True)
class Moments:
    """The means, variances and counts of one metric's logarithm, before and after a change.

    Each array has a row for each configuration, and columns for before and after. `min_variances`
    has one value for each row: the variance that rounding to whole seconds may hide.
    """

    means: np.ndarray
    variances: np.ndarray
    counts: np.ndarray
    min_variances: np.ndarray


def table_ratios(*families: Sequence[Moments]) -> list[Estimate]:
    """Return each row's ratio of after to before, with 95% intervals that hold for all together.

    A family is a list of metrics, such as those of whole jobs or those of phases. The ratios come
    in the order of family, metric and row. Bonferroni's rule divides the probability of a false
    alarm evenly among the families, and then among the rows of each. A program's many phases
    therefore take little statistical power from the test of its whole time.
    """
    differences = [
        [row for moments in metrics for row in zip(*_differences(moments), strict=True)]
        for metrics in families
    ]
    tests = [sum(freedom > 0 for *_, freedom in rows) for rows in differences]
    chance_per_family = _FALSE_ALARM_CHANCE / max(1, sum(count > 0 for count in tests))
    return [
        Estimate.of_logarithm(mean, error, freedom, chance_per_family / max(1, count))
        for rows, count in zip(differences, tests, strict=True)
        for mean, error, freedom in rows
    ]


def _differences(moments: Moments) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's mean after minus before, its standard error and its degrees of freedom.

    A row is a configuration, and the means are those of logarithms. The error uses the two sides'
    pooled variance, shrunk towards that of the other rows.
    """
    counts, freedoms = moments.counts, (moments.counts - 1).sum(axis=1)
    pooled = ((counts - 1) * np.nan_to_num(moments.variances)).sum(axis=1) / np.maximum(freedoms, 1)
    pooled, freedoms = _moderated(np.maximum(pooled, moments.min_variances), freedoms)
    # Equal values need not have quite equal means, once they are rounded.
    errors = np.sqrt(pooled * (1 / counts).sum(axis=1)) + 1e-12
    return moments.means[:, 1] - moments.means[:, 0], errors, freedoms


def _moderated(variances: np.ndarray, freedoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shrink each variance towards the others, and return them with their new degrees of freedom.

    Five repetitions estimate a variance poorly, but a whole table estimates it well. Smyth's method
    (doi:10.2202/1544-6115.1027) measures how alike the variances are, and shrinks them accordingly.
    A row with no degrees of freedom gains none.
    """
    is_known = (freedoms > 0) & (variances > 0)
    if is_known.sum() < 2:
        return variances, freedoms
    halves = freedoms[is_known] / 2
    logarithms = np.log(variances[is_known]) - digamma(halves) + np.log(halves)
    excess = logarithms.var(ddof=1) - polygamma(1, halves).mean()
    borrowed = min(_MAX_BORROWED_FREEDOM, 2 * halves.sum() - 2 * halves.mean())
    if excess > polygamma(1, borrowed / 2):
        borrowed = 2 * brentq(lambda half: polygamma(1, half) - excess, 1e-6, borrowed / 2)

    # Find the maximum-likelihood common variance. Each row gets the estimate from the other rows,
    # so that its own variance does not count twice.
    known, likeliest = variances[is_known], np.exp(logarithms.mean())
    for _ in range(_ITERATIONS):
        weights = halves * (borrowed + 2 * halves) / (borrowed * likeliest + 2 * halves * known)
        likeliest = weights @ known / weights.sum()
    common = np.full(len(variances), likeliest)
    common[is_known] = (weights @ known - weights * known) / (weights.sum() - weights)

    # A row that is far noisier than the rest, as with faults at varying moments, is not shrunk.
    is_outlier = fdtrc(np.maximum(freedoms, 1), borrowed, variances / common) < _OUTLIER_CHANCE
    gained = np.where(is_outlier | (freedoms == 0), 0, borrowed)
    total = freedoms + gained
    return (freedoms * variances + gained * common) / np.maximum(total, 1), total
