"""Choosing a time zone, and converting Unix times to it."""

import os
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl

from solvemeter.errors import InputError


def is_zone(name: str) -> bool:
    """Return whether both Python and Polars know a time zone of this name."""
    try:
        ZoneInfo(name)
        pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(name)
    except (KeyError, ValueError, OSError, pl.exceptions.PolarsError):
        return False
    return True


def choose_zone(given: str | None = None) -> str:
    """Return the name of the time zone to use: the given one, else this machine's, else UTC.

    Raises `InputError` if the given name is not a time zone.
    """
    if given and not is_zone(given):
        raise InputError(f"there is no time zone {given!r}; give a name such as Europe/Rome")
    linked = str(Path("/etc/localtime").resolve()).partition("zoneinfo/")[2]
    names = (given, os.environ.get("TZ", "").lstrip(":"), linked)
    return next((name for name in names if name and is_zone(name)), "UTC")


def local_time(unix_seconds: pl.Expr, zone: str) -> pl.Expr:
    """Convert a column of Unix times in seconds to datetimes in the given time zone."""
    milliseconds = (unix_seconds * 1000).cast(pl.Int64)
    return milliseconds.cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(zone)
