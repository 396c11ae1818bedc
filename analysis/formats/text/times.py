"""Times and dates in their usual spellings, as Unix seconds.

Local times in the hour that repeats when clocks go back.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import pairwise, product
from pathlib import Path
from typing import Any, Literal
from zoneinfo import ZoneInfo

import polars as pl
from dateutil import parser

from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.errors import InputError

_DOUBT = "jobs with a time in a repeated hour that fits both ways; the earlier is taken"
# Clocks go back by at least twice this. A log's own times and durations differ by less.
_SLACK_SECONDS = 900


def with_fitting_times(
    jobs: pl.DataFrame,
    times: tuple[str, ...],
    run_seconds: pl.Expr,
    job_id: pl.Expr,
    reading: Reading,
) -> tuple[pl.DataFrame, pl.Series]:
    """Of each time's two readings, take the one that fits the job. Also returns where both do.

    `times` are in the order of events. The last two are the job's start and its end.
    """
    is_doubtful = pl.repeat(False, len(jobs), eager=True)
    laters = [name + LATER for name in times if name + LATER in jobs.columns]
    if not laters:
        return jobs, is_doubtful
    affected = jobs.with_row_index("place").filter(pl.any_horizontal(pl.col(laters).is_not_null()))
    affected = affected.with_columns(ran=run_seconds, called=job_id)
    fits = [list(_best_fits(job, times)) for job in affected.iter_rows(named=True)]
    for index, name in enumerate(times):
        chosen = pl.Series([best[0][index] for best in fits], dtype=pl.Float64)
        jobs = jobs.with_columns(jobs[name].clone().scatter(affected["place"], chosen))
    doubtful = affected.filter(pl.Series([len(best) > 1 for best in fits], dtype=pl.Boolean))
    reading.doubt(_DOUBT, doubtful["called"])
    return jobs.drop(laters), is_doubtful.scatter(doubtful["place"], True)


def _best_fits(job: dict[str, Any], times: tuple[str, ...]) -> Iterator[tuple[float | None, ...]]:
    """The earliest comes first."""

    def misfit_seconds(moments: tuple[float | None, ...]) -> float:
        known = [moment for moment in moments if moment is not None]
        backwards = sum(max(first - second, 0) for first, second in pairwise(known))
        *_, start, end = moments
        if start is None or end is None or job["ran"] is None:
            return backwards
        return backwards + abs(end - start - job["ran"])

    readings = (dict.fromkeys([job[name], job.get(name + LATER) or job[name]]) for name in times)
    misfits = {moments: misfit_seconds(moments) for moments in product(*readings)}
    least = min(misfits.values())
    # Where something fits exactly, what is out of order by minutes is no rival.
    slack = min(least, _SLACK_SECONDS)
    return (moments for moments, misfit in misfits.items() if misfit <= least + slack)


#: After a column's name: the second moment that its local time can mean, where there is one.
LATER = " later"

# Polars reads these in bulk. Any other spelling is left to dateutil.
_COMMON_SPELLINGS = ("%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S", "%Y%m%d%H%M%S")
_PAST_THE_HOUR = r":([0-5]\d)(?::([0-6]\d(?:\.\d+)?))?"
_AMBIGUOUS = r"^(\d\d?)[/-]\d\d?[/-]\d{4}"
_EARLIEST_SECONDS, _LATEST_SECONDS = 10**8, 5 * 10**9  # From 1973 to 2128.
_Fold = Literal["earliest", "latest"]


def with_times(
    frame: pl.DataFrame, columns: Sequence[str], path: Path, reading: Reading
) -> pl.DataFrame:
    """Turn text columns into Unix seconds. 0 and -1 stand for unknown.

    In an hour that repeats, a time is the earlier one, and a `LATER` column has the other.
    """
    for name in columns:
        _settle_date_order(frame[name], reading)
    for name in columns:
        text = frame[name]
        number = text.cast(pl.Float64, strict=False)
        seconds = _from_epoch(number)
        is_given = text.is_not_null() & ~number.is_in([0.0, -1.0]).fill_null(False)
        if (is_given & seconds.is_null()).any():
            dated = _from_dates(text.set(~is_given, None), path, reading, "earliest")
            seconds = seconds.fill_null(dated)
            if _meets_a_clock_change(dated, reading.time_zone):
                later = _from_dates(text.set(~is_given, None), path, reading, "latest")
                frame = frame.with_columns(
                    later.set(later.eq_missing(dated), None).alias(name + LATER)
                )
        cause = pl.format(f"cannot read '{{}}' as a time in {reading.time_zone}", name)
        frame = frame.with_columns(parsed=seconds)
        frame = reading.without(frame, path, is_given & seconds.is_null(), cause)
        frame = frame.with_columns(pl.col("parsed").alias(name)).drop("parsed")
    return frame


def _from_epoch(number: pl.Series) -> pl.Series:
    """Seconds, or milliseconds, within the plausible years."""
    scaled = (pl.lit(number) / scale for scale in (1, 1000))
    plausible = (pl.when(s.is_between(_EARLIEST_SECONDS, _LATEST_SECONDS)).then(s) for s in scaled)
    return pl.select(pl.coalesce(plausible)).to_series()


def _settle_date_order(text: pl.Series, reading: Reading) -> None:
    if reading.date_order is None and text.drop_nulls().head(1).str.contains(r"^\d\d?[/-]\d").any():
        for order, pattern in (
            ("dmy", r"^(1[3-9]|[23]\d)[/-]"),
            ("mdy", r"^\d\d?[/-](1[3-9]|[23]\d)"),
        ):
            if text.str.contains(pattern).any():
                reading.date_order = order


def _meets_a_clock_change(seconds: pl.Series, zone: str) -> bool:
    def offset(hour: float) -> timedelta | None:
        return datetime.fromtimestamp(hour * 3600, ZoneInfo(zone)).utcoffset()

    return any(offset(hour) != offset(hour + 3) for hour in (seconds // 3600).drop_nulls().unique())


def _from_dates(text: pl.Series, path: Path, reading: Reading, fold: _Fold) -> pl.Series:
    zone, seconds = reading.time_zone, pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
    for spelling in _COMMON_SPELLINGS:
        if text.drop_nulls().head(1).str.to_datetime(spelling, strict=False).count():
            times = text.str.to_datetime(spelling, time_unit="ms", strict=False, cache=False)
            seconds = _unix_seconds(times, zone, fold)
    rest = text.set(seconds.is_not_null(), None)
    if rest.count():
        # dateutil is slow, so it sees each hour once, and the minutes and seconds are added.
        hours = rest.str.replace(_PAST_THE_HOUR, ":00")
        distinct = hours.drop_nulls().unique()
        if reading.date_order is None and distinct.str.contains(_AMBIGUOUS).any():
            raise InputError(
                f"{path} has dates such as {rest.filter(rest.str.contains(_AMBIGUOUS))[0]!r}, "
                "which may be day or month first; say which with --date-order"
            )
        moments = [_parse_hour(hour, reading.date_order) for hour in distinct]
        naive = pl.Series([m if m and not m.tzinfo else None for m in moments], dtype=pl.Datetime)
        with_offset = [m.timestamp() if m and m.tzinfo else None for m in moments]
        starts = _unix_seconds(naive, zone, fold).fill_null(
            pl.Series(with_offset, dtype=pl.Float64)
        )
        past = rest.str.extract_groups(_PAST_THE_HOUR).struct.unnest().cast(pl.Float64).fill_null(0)
        start = hours.replace_strict(distinct, starts, default=None)
        seconds = seconds.fill_null(start + 60 * past["1"] + past["2"].round(3))
    is_plausible = seconds.is_between(_EARLIEST_SECONDS, _LATEST_SECONDS).fill_null(False)
    return seconds.set(~is_plausible, None)


@lru_cache(100_000)
def _parse_hour(text: str, date_order: str | None) -> datetime | None:
    """None unless it has a clock and a whole date, whose year has four digits."""
    leading = re.match(r"(\d\d?)([/.-])\d\d?\2\d{4}", text)
    is_day_first = bool(leading and (leading[2] == "." or date_order == "dmy"))
    text = re.sub(r"^([^:]*)-(\d\d:)", r"\1 \2", text)  # Else the clock is taken for an offset.
    try:
        # What the text leaves out comes from the default, so then two defaults disagree.
        with warnings.catch_warnings(action="error"):
            moment, other = (
                parser.parse(text, default=default, dayfirst=is_day_first)
                for default in (datetime(2000, 1, 1), datetime(2004, 3, 3, 3))
            )
    except (ValueError, OverflowError, Warning):
        return None
    # Where the order that was asked for is impossible, dateutil takes the other.
    is_swapped = leading and int(leading[1]) != (moment.day if is_day_first else moment.month)
    is_whole = moment == other and str(moment.year) in text and ":00:" not in text
    return moment if is_whole and not is_swapped else None


def _unix_seconds(local: pl.Series, zone: str, fold: _Fold) -> pl.Series:
    times = local.dt.replace_time_zone(zone, ambiguous=fold, non_existent="null")
    return times.dt.epoch("ms") / 1000
