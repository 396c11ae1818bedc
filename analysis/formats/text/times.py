"""Conversion of the dates and times in logs to Unix seconds.

When clocks go back, one hour of local time occurs twice. `parse_times` keeps both meanings of such
a time, and `resolve_ambiguous_times` then picks the one that fits the job's other times.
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

from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.errors import InputError

_AMBIGUOUS_NOTE = (
    "jobs with an ambiguous time in the repeated hour of a clock change; the earlier is taken"
)
# Clocks go back by at least twice this much, whereas the times and the durations in a log disagree
# by less than this.
_SLACK_SECONDS = 900

#: The suffix of an extra column that holds the later meaning of each ambiguous local time.
LATER_SUFFIX = " later"

# Polars parses these formats in bulk. Any other format is left to dateutil.
_COMMON_FORMATS = ("%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S", "%Y%m%d%H%M%S")
_MINUTES_AND_SECONDS = r":([0-5]\d)(?::([0-6]\d(?:\.\d+)?))?"
_DAY_OR_MONTH_FIRST = r"^(\d\d?)[/-]\d\d?[/-]\d{4}"
_EARLIEST_SECONDS, _LATEST_SECONDS = 10**8, 5 * 10**9  # From 1973 to 2128.
_Fold = Literal["earliest", "latest"]


def parse_times(
    frame: pl.DataFrame, columns: Sequence[str], path: Path, context: ImportContext
) -> pl.DataFrame:
    """Convert text columns of dates or Unix times to Unix seconds, rejecting unreadable rows.

    A rejected row raises `InputError`, or is skipped if `context.skip_malformed` is set. The values
    0 and -1 become null. Local times are in the context's time zone. A time in the hour that
    repeats when clocks go back gets its earlier meaning, and the later meaning goes into an extra
    column whose name ends in `LATER_SUFFIX`.

    An unset `context.date_order` is set if the dates reveal whether day or month comes first. If
    they leave that ambiguous, `InputError` is raised even with `skip_malformed`.
    """
    for name in columns:
        _infer_date_order(frame[name], context)
    for name in columns:
        text = frame[name]
        number = text.cast(pl.Float64, strict=False)
        seconds = _from_epoch(number)
        is_given = text.is_not_null() & ~number.is_in([0.0, -1.0]).fill_null(False)
        if (is_given & seconds.is_null()).any():
            dated = _from_dates(text.set(~is_given, None), path, context, "earliest")
            seconds = seconds.fill_null(dated)
            if _is_near_clock_change(dated, context.time_zone):
                later = _from_dates(text.set(~is_given, None), path, context, "latest")
                frame = frame.with_columns(
                    later.set(later.eq_missing(dated), None).alias(name + LATER_SUFFIX)
                )
        cause = pl.format(f"cannot read '{{}}' as a time in {context.time_zone}", name)
        frame = frame.with_columns(parsed=seconds)
        frame = context.reject_rows(frame, path, is_given & seconds.is_null(), cause)
        frame = frame.with_columns(pl.col("parsed").alias(name)).drop("parsed")
    return frame


def resolve_ambiguous_times(
    jobs: pl.DataFrame,
    times: tuple[str, ...],
    run_seconds: pl.Expr,
    job_id: pl.Expr,
    context: ImportContext,
) -> tuple[pl.DataFrame, pl.Series]:
    """Choose the meaning of each local time that falls in the repeated hour of a clock change.

    The choice is the one that best fits the order of the job's times and its `run_seconds`. `times`
    names the time columns in chronological order, ending with the job's start and end.

    Returns the jobs without the `LATER_SUFFIX` columns, and a mask of the jobs for which several
    choices fit. Those jobs get the earliest choice, and are named in a note.
    """
    is_ambiguous = pl.repeat(False, len(jobs), eager=True)
    later_columns = [name + LATER_SUFFIX for name in times if name + LATER_SUFFIX in jobs.columns]
    if not later_columns:
        return jobs, is_ambiguous
    affected = jobs.with_row_index("position").filter(
        pl.any_horizontal(pl.col(later_columns).is_not_null())
    )
    affected = affected.with_columns(_run_seconds=run_seconds, _job_id=job_id)
    fits = [list(_best_fits(job, times)) for job in affected.iter_rows(named=True)]
    for index, name in enumerate(times):
        chosen = pl.Series([best[0][index] for best in fits], dtype=pl.Float64)
        jobs = jobs.with_columns(jobs[name].clone().scatter(affected["position"], chosen))
    undecided = affected.filter(pl.Series([len(best) > 1 for best in fits], dtype=pl.Boolean))
    context.note_names(_AMBIGUOUS_NOTE, undecided["_job_id"])
    return jobs.drop(later_columns), is_ambiguous.scatter(undecided["position"], True)


def _best_fits(job: dict[str, Any], times: tuple[str, ...]) -> Iterator[tuple[float | None, ...]]:
    """Return the combinations of meanings of a job's ambiguous times that are most consistent.

    A combination is consistent if its times are in order and match the job's run time. The earliest
    combination comes first.
    """

    def misfit_seconds(moments: tuple[float | None, ...]) -> float:
        known = [moment for moment in moments if moment is not None]
        backwards = sum(max(first - second, 0) for first, second in pairwise(known))
        *_, start, end = moments
        if start is None or end is None or job["_run_seconds"] is None:
            return backwards
        return backwards + abs(end - start - job["_run_seconds"])

    candidates = (
        dict.fromkeys([job[name], job.get(name + LATER_SUFFIX) or job[name]]) for name in times
    )
    misfits = {moments: misfit_seconds(moments) for moments in product(*candidates)}
    smallest = min(misfits.values())
    # Near-ties count as equally good. If a combination fits exactly, however, one that is out of
    # order by only a few minutes is not an alternative.
    slack = min(smallest, _SLACK_SECONDS)
    return (moments for moments, misfit in misfits.items() if misfit <= smallest + slack)


def _from_epoch(number: pl.Series) -> pl.Series:
    """Convert Unix times in seconds or milliseconds to seconds. Implausible years become null."""
    scaled = (pl.lit(number) / scale for scale in (1, 1000))
    plausible = (pl.when(s.is_between(_EARLIEST_SECONDS, _LATEST_SECONDS)).then(s) for s in scaled)
    return pl.select(pl.coalesce(plausible)).to_series()


def _infer_date_order(text: pl.Series, context: ImportContext) -> None:
    """Set the context's `date_order`, if it is unset and the days above 12 all show one order."""
    if context.date_order is None and text.drop_nulls().head(1).str.contains(r"^\d\d?[/-]\d").any():
        patterns = {"dmy": r"^(1[3-9]|[23]\d)[/-]", "mdy": r"^\d\d?[/-](1[3-9]|[23]\d)"}
        orders = [order for order, pattern in patterns.items() if text.str.contains(pattern).any()]
        if len(orders) == 1:
            context.date_order = orders[0]


def _is_near_clock_change(seconds: pl.Series, zone: str) -> bool:
    """Return whether any of the Unix times is up to three hours before a clock change in `zone`."""

    def offset(hour: float) -> timedelta | None:
        return datetime.fromtimestamp(hour * 3600, ZoneInfo(zone)).utcoffset()

    return any(offset(hour) != offset(hour + 3) for hour in (seconds // 3600).drop_nulls().unique())


def _from_dates(text: pl.Series, path: Path, context: ImportContext, fold: _Fold) -> pl.Series:
    """Parse dates with a time of day into Unix seconds. Invalid or implausible ones become null.

    `fold` selects the "earliest" or "latest" meaning of a local time that occurs twice. Raises
    `InputError` if day and month cannot be told apart and the context has no `date_order`.
    """
    zone, seconds = context.time_zone, pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
    for time_format in _COMMON_FORMATS:
        if text.drop_nulls().head(1).str.to_datetime(time_format, strict=False).count():
            times = text.str.to_datetime(time_format, time_unit="ms", strict=False, cache=False)
            seconds = _unix_seconds(times, zone, fold)
    rest = text.set(seconds.is_not_null(), None)
    if rest.count():
        # dateutil is slow, so it parses each distinct hour once. Minutes and seconds are added
        # later.
        hours = rest.str.replace(_MINUTES_AND_SECONDS, ":00")
        distinct = hours.drop_nulls().unique()
        if context.date_order is None and distinct.str.contains(_DAY_OR_MONTH_FIRST).any():
            example = rest.filter(rest.str.contains(_DAY_OR_MONTH_FIRST))[0]
            raise InputError(
                f"{path} has dates such as {example!r}, which may be day or month first; say which "
                "with --date-order"
            )
        moments = [_parse_hour(hour, context.date_order) for hour in distinct]
        naive = pl.Series([m if m and not m.tzinfo else None for m in moments], dtype=pl.Datetime)
        with_offset = [m.timestamp() if m and m.tzinfo else None for m in moments]
        starts = _unix_seconds(naive, zone, fold).fill_null(
            pl.Series(with_offset, dtype=pl.Float64)
        )
        past = (
            rest.str.extract_groups(_MINUTES_AND_SECONDS)
            .struct.unnest()
            .cast(pl.Float64)
            .fill_null(0)
        )
        start = hours.replace_strict(distinct, starts, default=None)
        seconds = seconds.fill_null(start + 60 * past["1"] + past["2"].round(3))
    is_plausible = seconds.is_between(_EARLIEST_SECONDS, _LATEST_SECONDS).fill_null(False)
    return seconds.set(~is_plausible, None)


@lru_cache(100_000)
def _parse_hour(text: str, date_order: str | None) -> datetime | None:
    """Parse a date and time whose minutes were set to 00, or return None if it is not valid.

    The text must have a time of day, a day, a month and a four-digit year, and must be valid in the
    given `date_order`. A date written with points has the day first.
    """
    leading = re.match(r"(\d\d?)([/.-])\d\d?\2\d{4}", text)
    is_day_first = bool(leading and (leading[2] == "." or date_order == "dmy"))
    # dateutil would read a time of day that follows a hyphen as a UTC offset.
    text = re.sub(r"^([^:]*)-(\d\d:)", r"\1 \2", text)
    try:
        # dateutil fills missing parts from `default`, so two different defaults reveal them.
        with warnings.catch_warnings(action="error"):
            moment, other = (
                parser.parse(text, default=default, dayfirst=is_day_first)
                for default in (datetime(2000, 1, 1), datetime(2004, 3, 3, 3))
            )
    except (ValueError, OverflowError, Warning):
        return None
    # dateutil silently swaps day and month if the requested order gives no valid date.
    is_swapped = leading and int(leading[1]) != (moment.day if is_day_first else moment.month)
    is_complete = moment == other and str(moment.year) in text and ":00:" not in text
    return moment if is_complete and not is_swapped else None


def _unix_seconds(local: pl.Series, zone: str, fold: _Fold) -> pl.Series:
    times = local.dt.replace_time_zone(zone, ambiguous=fold, non_existent="null")
    return times.dt.epoch("ms") / 1000
