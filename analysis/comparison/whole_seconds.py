"""The uncertainty of times that a clock recorded in whole seconds.

A time in whole seconds is the difference of two time stamps. A duration of 1.2 s reads as 1 s four
times in five, and as 2 s otherwise. Equal readings therefore show less noise than there is, and
however many there are, their median may be half a second from the true duration.
"""

from collections.abc import Sequence
from statistics import median

import polars as pl

from solvemeter.analysis.uncertainty import MISS_CHANCE, Estimate, median_of_repetitions

#: The durations that a scheduler or another program may have given in whole seconds.
WHOLE_SECOND_COLUMNS = ("solve_seconds", "runtime_seconds", "turnaround_seconds", "wait_seconds")
_OWN_SOURCES = ("run", "campaign")


def reading_column(column: str) -> str:
    """Return the name of the helper column that holds a time's readings in whole seconds."""
    return f"{column}_reading"


def whole_readings(column: str) -> pl.Expr:
    """Select a time column where it was recorded in whole seconds, and null elsewhere.

    That is where all of a configuration's values are whole numbers, which may be 0. solvemeter's
    own clocks count nanoseconds, so a single whole number from them is treated as a coincidence.
    The result is named by `reading_column`.
    """
    time = pl.col(column)
    is_foreign = ~pl.col("source").is_in(_OWN_SOURCES).any()
    is_whole = ((time % 1 == 0) & (time >= 0)).all() & (is_foreign | (time.count() > 1))
    return pl.when(is_whole.over("configuration")).then(time).alias(reading_column(column))


def _clock_error_seconds(column: str) -> pl.Expr:
    """Return how many seconds the true time may lie beyond a configuration's readings, at 95%.

    The readings are times in whole seconds, and the result is at least 0.5. If the true time lies d
    seconds beyond them, all n readings miss it with a probability of (1 - d)ⁿ.
    """
    count = pl.col(reading_column(column)).count().over("configuration")
    return (1 - (MISS_CHANCE / 2) ** (1 / count)).clip(lower_bound=0.5)


def with_shifted_readings(jobs: pl.DataFrame, side: int) -> pl.DataFrame:
    """Shift each whole-second time by its possible error: down (`side` -1), up (1) or not (0).

    `jobs` must already have the columns of `whole_readings`. The mean power is adjusted to the
    shifted runtime.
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
    times that the clock's readings allow. The interval covers the intervals of all three medians,
    or the values themselves where a median has none.
    """
    ends: list[float] = []
    for moved in (values, at_shortest, at_longest):
        middle = median_of_repetitions(moved)
        ends += moved if middle.low is None or middle.high is None else (middle.low, middle.high)
    return Estimate(median(values), min(ends), max(ends))
