"""Confidence intervals for a table of ratios, and for times that are in whole seconds.

`table_ratios` gives intervals that hold for all ratios of a `diff` together.

A time in whole seconds is the difference of two time stamps. A duration of 1.2 s reads as 1 s four
times in five, and as 2 s otherwise. Equal readings therefore show less noise than there is, and
however many there are, their median may be half a second from the true duration.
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
WHOLE_SECOND_COLUMNS = ("solve_seconds", "runtime_seconds", "turnaround_seconds", "wait_seconds")
_OWN_SOURCES = ("run", "campaign")

# This is below the promised 5%, to allow for noise that is not quite log-normal.
_FALSE_ALARM_CHANCE = 0.035
# However alike the variances look, a few may differ, so a row borrows at most this many
# degrees of freedom from the table.
_MOST_BORROWED_FREEDOM = 150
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
    """Return each row's difference of means, its standard error, and the degrees of freedom."""
    counts, freedoms = moments.counts, (moments.counts - 1).sum(axis=1)
    pooled = ((counts - 1) * np.nan_to_num(moments.variances)).sum(axis=1) / np.maximum(freedoms, 1)
    pooled, freedoms = _moderated(np.maximum(pooled, moments.min_variances), freedoms)
    # Equal values need not have quite equal means, once they are rounded.
    errors = np.sqrt(pooled * (1 / counts).sum(axis=1)) + 1e-12
    return moments.means[:, 1] - moments.means[:, 0], errors, freedoms


def _moderated(variances: np.ndarray, freedoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shrink each row's variance towards the table's, and return it with its degrees of freedom.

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
    borrowed = min(_MOST_BORROWED_FREEDOM, 2 * halves.sum() - 2 * halves.mean())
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


def reading_column(column: str) -> str:
    """Return the name of the helper column that holds a time's readings in whole seconds."""
    return f"{column}_reading"


def whole_readings(column: str) -> pl.Expr:
    """Build a time's helper column: its values if its configuration's are all whole, else null.

    A reading may be 0. solvemeter's own clocks count nanoseconds, so a single whole number from
    them is treated as a coincidence.
    """
    time = pl.col(column)
    is_foreign = ~pl.col("source").is_in(_OWN_SOURCES).any()
    is_whole = ((time % 1 == 0) & (time >= 0)).all() & (is_foreign | (time.count() > 1))
    return pl.when(is_whole.over("configuration")).then(time).alias(reading_column(column))


def _clock_error_seconds(column: str) -> pl.Expr:
    """Return how many seconds the true time may lie beyond a configuration's readings, at 95%.

    If the true time lies d seconds beyond them, all n readings miss it with a probability of (1 -
    d)ⁿ.
    """
    count = pl.col(reading_column(column)).count().over("configuration")
    return (1 - (MISS_CHANCE / 2) ** (1 / count)).clip(lower_bound=0.5)


def with_shifted_readings(jobs: pl.DataFrame, side: int) -> pl.DataFrame:
    """Shift each whole-second time by its possible error: down (`side` -1), up (1) or not (0).

    The mean power is adjusted to the shifted runtime.
    """
    moved = {}
    for column in WHOLE_SECOND_COLUMNS:
        step = side * _clock_error_seconds(column)
        moved[column] = (
            (pl.col(reading_column(column)) + step).clip(lower_bound=0).fill_null(pl.col(column))
        )
    power = pl.col("mean_power_watts")  # Mean power is energy divided by runtime.
    moved_power = power * (pl.col("runtime_seconds") / moved["runtime_seconds"])
    return jobs.with_columns(**moved, mean_power_watts=moved_power.fill_null(power))


def median_with_clock_error(
    values: Sequence[float], at_shortest: Sequence[float], at_longest: Sequence[float]
) -> Estimate:
    """Return the median of `values`, with an interval that allows for times in whole seconds.

    `at_shortest` and `at_longest` are the same metric, computed from the shortest and the longest
    times that the clock's readings allow. The interval covers all three.
    """
    ends: list[float] = []
    for moved in (values, at_shortest, at_longest):
        middle = median_of_repetitions(moved)
        ends += moved if middle.low is None or middle.high is None else (middle.low, middle.high)
    return Estimate(median(values), min(ends), max(ends))
