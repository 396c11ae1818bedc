"""Reader for a plain table of hardware counts, with a header and a row per burst or interval."""

import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.counters.rows import application_from_filename, check_event_count
from solvemeter.analysis.formats.text.delimited import column_names, read_columns
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.traces.events import INSTRUCTIONS
from solvemeter.errors import InputError

_MIN_VALUES = {"seconds": 0, "concurrency": 1}
_TOTAL = r"(?i)^(grand |sub)?totals?:?$"


def recognises(line: str) -> bool:
    """Return whether a line may be the header of a counter table, as it names PAPI_TOT_INS."""
    return INSTRUCTIONS in line.upper()


def read(path: Path, context: ImportContext, application: str | None) -> Iterator[pl.DataFrame]:
    """Yield the rows of a plain counter table in frames, dropping rows of totals.

    `application` names the program if the table has no `application` column. The default is taken
    from the file's name. Giving both `application` and that column raises `InputError`.
    """
    names = column_names(path, INSTRUCTIONS.lower())
    events = {name.lower(): event for name in names if (event := _event_named(name))}
    check_event_count(len(events), path)
    metadata = ("application", *_MIN_VALUES)
    if ignored := [name for name in names if name and name.lower() not in (*metadata, *events)]:
        context.notes.append(f"{path.name}: columns that are not used: {', '.join(ignored)}")
    has_applications = "application" in map(str.lower, names)
    if application and has_applications:
        raise InputError(f"{path} has an application column; leave --application out")

    numbers = dict.fromkeys(events, 0) | _MIN_VALUES
    for rows in read_columns(path, ["application"], [*numbers], context, metadata):
        if has_applications:
            is_total = rows["application"].str.contains(_TOTAL).fill_null(False)
            context.dropped["rows of totals"] += int(is_total.sum())
            rows = rows.filter(~is_total)
        else:
            rows = rows.with_columns(
                application=pl.lit(application or application_from_filename(path))
            )
        is_unnamed = pl.col("application").is_null()
        rows = context.reject_rows(rows, path, is_unnamed, pl.lit("the row names no application"))
        for name, minimum in numbers.items():
            cause = pl.lit(f"{events.get(name, name)} is below {minimum}")
            rows = context.reject_rows(rows, path, pl.col(name) < minimum, cause)
        if len(rows):
            counts = {event: pl.col(column) for column, event in events.items()}
            yield rows.select(
                "application", "line", "seconds", node_concurrency="concurrency", **counts
            )


def _event_named(column: str) -> str | None:
    """Return the hardware event that a column name denotes, or None if it is not an event.

    An event is a PAPI preset in upper or lower case, or a native name that contains a colon.
    """
    if re.fullmatch(r"(?i)PAPI_\w+", column):
        return column.upper()
    return column if re.fullmatch(r"[\w.-]+:[\w.:=-]+", column) else None
