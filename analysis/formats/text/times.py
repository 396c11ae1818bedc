"""Times and dates in their usual spellings, as Unix seconds."""

import os
from collections.abc import Sequence
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl

from solvemeter.analysis.errors import DataError
from solvemeter.analysis.formats.text.reading import Reading

_DATES = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d-%b-%Y",
    "%d %b %Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
)
_AMBIGUOUS_DATES = {"mdy": ("%m/%d/%Y", "%m-%d-%Y"), "dmy": ("%d/%m/%Y", "%d-%m-%Y")}
# Whole seconds come first: they are read much faster.
_CLOCKS = (
    " %H:%M:%S",
    "T%H:%M:%S",
    " %H:%M:%S%.f",
    "T%H:%M:%S%.f",
    "-%H:%M:%S",
    " %H:%M",
    " %I:%M:%S %p",
    " %I:%M %p",
)
_OTHERS = (
    "%a %b %d %H:%M:%S %Y",
    "%Y%m%d%H%M%S",
    "%Y-%m-%dT%H:%M:%S%.f%#z",
    "%Y-%m-%d %H:%M:%S%.f%#z",
)
_EARLIEST_SECONDS, _LATEST_SECONDS = 10**8, 5 * 10**9  # From 1973 to 2128.


def is_zone(name: str) -> bool:
    try:
        ZoneInfo(name)
        pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(name)
    except (KeyError, ValueError, OSError, pl.exceptions.PolarsError):
        return False
    return True


def choose_zone(given: str | None = None) -> str:
    """The name of a time zone: that given, or this machine's."""
    if given and not is_zone(given):
        raise DataError(f"there is no time zone {given!r}; give a name such as Europe/Rome")
    linked = str(Path("/etc/localtime").resolve()).partition("zoneinfo/")[2]
    names = (given, os.environ.get("TZ", "").lstrip(":"), linked)
    return next((name for name in names if name and is_zone(name)), "UTC")


def local_time(unix_seconds: pl.Expr, zone: str) -> pl.Expr:
    return (
        (unix_seconds * 1000)
        .cast(pl.Int64)
        .cast(pl.Datetime("ms", "UTC"))
        .dt.convert_time_zone(zone)
    )


def with_times(
    frame: pl.DataFrame, columns: Sequence[str], path: Path, reading: Reading
) -> pl.DataFrame:
    """Turn text columns into Unix seconds. 0 and -1 stand for unknown."""
    for name in columns:
        _settle_date_order(frame[name], reading)
    for name in columns:
        text = frame[name]
        number = text.cast(pl.Float64, strict=False)
        seconds = _from_epoch(number)
        is_given = text.is_not_null() & ~number.is_in([0.0, -1.0]).fill_null(False)
        if (is_given & seconds.is_null()).any():
            seconds = seconds.fill_null(_from_dates(text.set(~is_given, None), path, reading))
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


def _from_dates(text: pl.Series, path: Path, reading: Reading) -> pl.Series:
    """Each spelling that occurs is found from one example, and then read in bulk."""
    text = text.str.replace_all("  ", " ", literal=True)
    dates = (*_DATES, *_AMBIGUOUS_DATES.get(reading.date_order or "", ()))
    spellings = [*(date + clock for date in dates for clock in _CLOCKS), *_OTHERS]
    seconds = pl.repeat(None, len(text), dtype=pl.Float64, eager=True)
    examples = text.drop_nulls().head(50)
    if reading.date_order is None and examples.str.contains(r"^\d\d?[/-]\d\d?[/-]\d{4}").any():
        raise DataError(
            f"{path} has dates such as {examples[0]!r}, which may be day or month first; "
            "say which with --date-order"
        )
    for spelling in spellings:
        if _parse(examples, spelling, reading.time_zone).is_not_null().any():
            seconds = seconds.fill_null(_parse(text, spelling, reading.time_zone))
            examples = text.filter(seconds.is_null()).drop_nulls().head(50)
        if examples.is_empty():
            break
    return seconds


def _parse(text: pl.Series, spelling: str, zone: str) -> pl.Series:
    times = text.str.to_datetime(spelling, time_unit="ms", strict=False, cache=False)
    if not spelling.endswith("z"):
        times = times.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
    seconds = times.dt.epoch("ms") / 1000
    return seconds.set(
        ~seconds.is_between(_EARLIEST_SECONDS, _LATEST_SECONDS).fill_null(False), None
    )
