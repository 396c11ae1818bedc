"""Time zones."""

import os
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl

from solvemeter.errors import InputError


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
        raise InputError(f"there is no time zone {given!r}; give a name such as Europe/Rome")
    linked = str(Path("/etc/localtime").resolve()).partition("zoneinfo/")[2]
    names = (given, os.environ.get("TZ", "").lstrip(":"), linked)
    return next((name for name in names if name and is_zone(name)), "UTC")


def local_time(unix_seconds: pl.Expr, zone: str) -> pl.Expr:
    milliseconds = (unix_seconds * 1000).cast(pl.Int64)
    return milliseconds.cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(zone)
