"""A plain table of counters, with a header and a row for each burst or interval."""

import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.counters.rows import application_in_name, require_few_events
from solvemeter.analysis.formats.text.delimited import column_names, read_headed
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.traces.events import INSTRUCTIONS
from solvemeter.errors import InputError

_LEAST_VALUES = {"seconds": 0, "concurrency": 1}
_TOTAL = r"(?i)^(grand |sub)?totals?:?$"


def recognises(line: str) -> bool:
    """Return whether the line may be a table's header."""
    return INSTRUCTIONS in line.upper()


def read(path: Path, reading: Reading, application: str | None) -> Iterator[pl.DataFrame]:
    """Yield the table's rows. `application` is for a table that has no such column."""
    names = column_names(path, INSTRUCTIONS.lower())
    events = {name.lower(): event for name in names if (event := _event_named(name))}
    require_few_events(len(events), path)
    facts = ("application", *_LEAST_VALUES)
    if ignored := [name for name in names if name and name.lower() not in (*facts, *events)]:
        reading.notes.append(f"{path.name}: columns that are not used: {', '.join(ignored)}")
    has_applications = "application" in map(str.lower, names)
    if application and has_applications:
        raise InputError(f"{path} names its applications; leave --application out")

    numbers = dict.fromkeys(events, 0) | _LEAST_VALUES
    for rows in read_headed(path, ["application"], [*numbers], reading, facts):
        if has_applications:
            is_total = rows["application"].str.contains(_TOTAL).fill_null(False)
            reading.dropped["rows of totals"] += int(is_total.sum())
            rows = rows.filter(~is_total)
        else:
            rows = rows.with_columns(application=pl.lit(application or application_in_name(path)))
        is_unnamed = pl.col("application").is_null()
        rows = reading.without(rows, path, is_unnamed, pl.lit("it names no application"))
        for name, least in numbers.items():
            cause = pl.lit(f"{events.get(name, name)} is below {least}")
            rows = reading.without(rows, path, pl.col(name) < least, cause)
        if len(rows):
            counts = {event: pl.col(column) for column, event in events.items()}
            yield rows.select(
                "application", "line", "seconds", node_concurrency="concurrency", **counts
            )


def _event_named(column: str) -> str | None:
    """Return a column's event: a PAPI preset in any case, or a native name with a colon."""
    if re.fullmatch(r"(?i)PAPI_\w+", column):
        return column.upper()
    return column if re.fullmatch(r"[\w.-]+:[\w.:=-]+", column) else None
