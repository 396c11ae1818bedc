"""Ratios of after to before, with intervals that hold for a whole table together.

What a clock that counts whole seconds leaves unknown.

Such a time is the difference of two time stamps. A duration of 1.2 s reads as 1 s four times in
five, and as 2 s otherwise. Equal readings therefore show less noise than there is, and no number of
them takes their median closer than half a second to the truth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
import polars as pl
from scipy.optimize import brentq
from scipy.special import digamma, fdtrc, polygamma

from solvemeter.analysis.uncertainty import MISS_CHANCE, Estimate, median_of_repetitions

#: The durations that a scheduler or another program may have given in whole seconds.
CLOCKED = ("solve_seconds", "runtime_seconds", "turnaround_seconds", "wait_seconds")
_OUR_SOURCES = ("run", "campaign")


def reading_of(column: str) -> str:
    """Name the column that has a time as it was read, if that was in whole seconds."""
    return f"{column}_reading"


def whole_readings(column: str) -> pl.Expr:
    """Select a configuration's times if they are in whole seconds. A reading may be 0.

    Our own clocks count nanoseconds, so one whole number from them is taken for chance.
    """
    time = pl.col(column)
    is_foreign = ~pl.col("source").is_in(_OUR_SOURCES).any()
    is_whole = ((time % 1 == 0) & (time >= 0)).all() & (is_foreign | (time.count() > 1))
    return pl.when(is_whole.over("configuration")).then(time).alias(reading_of(column))


def _reach_of_readings(column: str) -> pl.Expr:
    """Give the seconds by which the truth may lie beyond a configuration's readings, at 95%.

    If it lies d seconds beyond them, all n of them miss it with a chance of (1 - d)ⁿ.
    """
    count = pl.col(reading_of(column)).count().over("configuration")
    return (1 - (MISS_CHANCE / 2) ** (1 / count)).clip(lower_bound=0.5)


def with_moved_readings(jobs: pl.DataFrame, side: int) -> pl.DataFrame:
    """Move each time in whole seconds down (`side` -1) or up (1), or leave it as read (0)."""
    moved = {}
    for column in CLOCKED:
        step = side * _reach_of_readings(column)
        moved[column] = (
            (pl.col(reading_of(column)) + step).clip(lower_bound=0).fill_null(pl.col(column))
        )
    power = pl.col("mean_power_watts")  # It is the energy over the runtime.
    moved_power = power * (pl.col("runtime_seconds") / moved["runtime_seconds"])
    return jobs.with_columns(**moved, mean_power_watts=moved_power.fill_null(power))


def median_between(
    values: Sequence[float], at_shortest: Sequence[float], at_longest: Sequence[float]
) -> Estimate:
    """Give a figure's median, with an interval that holds for the shortest and longest times."""
    ends: list[float] = []
    for moved in (values, at_shortest, at_longest):
        middle = median_of_repetitions(moved)
        ends += moved if middle.low is None or middle.high is None else (middle.low, middle.high)
    return Estimate(median(values), min(ends), max(ends))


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
