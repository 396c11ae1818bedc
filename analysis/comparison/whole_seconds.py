"""What a clock that counts whole seconds leaves unknown.

Such a time is the difference of two time stamps. A duration of 1.2 s reads as 1 s four times in
five, and as 2 s otherwise. Equal readings therefore show less noise than there is, and no number of
them takes their median closer than half a second to the truth.
"""

from collections.abc import Sequence
from statistics import median

import polars as pl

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
