"""Tables of hardware counters, with a row for each burst or interval, as a run's file."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.events import INSTRUCTIONS
from solvemeter.analysis.formats.counted import CheckedCounters
from solvemeter.analysis.formats.text.delimited import column_names, read_headed
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.errors import InputError
from solvemeter.harness.storage.configuration import CountersConfig
from solvemeter.harness.storage.result import ParallelResult, Provenance
from solvemeter.harness.storage.run_file import create_run_file

MOST_EVENTS = 200
_LEAST_VALUES = {"seconds": 0, "concurrency": 1}
_TOTAL = r"(?i)^(grand |sub)?totals?:?$"


def import_tables(
    paths: Sequence[Path], output: Path, reading: Reading, application: str | None = None
) -> None:
    counters, applications = CheckedCounters(), set[str]()
    with create_run_file(output) as writer:
        bursts = writer.tables["bursts"]
        for rows in (block for path in paths for block in _read(path, reading, application)):
            facts = rows.select("application", "line", "seconds", node_concurrency="concurrency")
            events = rows.drop("application", "line", *_LEAST_VALUES)
            counts = counters.columns({each.name: each.to_numpy() for each in events}, len(rows))
            bursts.append({column.name: column.to_numpy() for column in facts} | counts)
            writer.sink.require_sound()
            applications.update(rows["application"].unique())
        if not bursts.rows:
            raise InputError(f"{paths[0]} has no rows under its header")
        writer.add_rows(counters.events("table"))
        counters.add_notes(reading)
        writer.add_account(reading.conclude(bursts.rows))
        result = ParallelResult(
            status="completed",
            bursts=bursts.rows,
            counter_source="table",
            notes=tuple(reading.notes),
        )
        config = CountersConfig(tuple(path.name for path in paths), len(applications))
        writer.add_records(config, Provenance(), result)


def _read(path: Path, reading: Reading, application: str | None) -> Iterator[pl.DataFrame]:
    names = column_names(path, INSTRUCTIONS.lower())
    events = {name.lower(): event for name in names if (event := _event_named(name))}
    if len(events) > MOST_EVENTS:
        raise InputError(f"{path} has {len(events):,} counters, and the limit is {MOST_EVENTS}")
    facts = ("application", *_LEAST_VALUES)
    if ignored := [name for name in names if name and name.lower() not in (*facts, *events)]:
        reading.notes.append(f"{path.name}: columns that are not used: {', '.join(ignored)}")
    if "seconds" not in map(str.lower, names):
        reading.notes.append(f"{path.name} has no column seconds, so its rows weigh by cycles")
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
            rows = rows.with_columns(application=pl.lit(application or path.name.split(".")[0]))
        is_unnamed = pl.col("application").is_null()
        rows = reading.without(rows, path, is_unnamed, pl.lit("it names no application"))
        for name, least in numbers.items():
            cause = pl.lit(f"{events.get(name, name)} is below {least}")
            rows = reading.without(rows, path, pl.col(name) < least, cause)
        if len(rows):
            yield rows.select("line", *facts, *(pl.col(k).alias(e) for k, e in events.items()))


def _event_named(column: str) -> str | None:
    """One of PAPI's presets, in any case, or a native event with its component or its mask."""
    if re.fullmatch(r"(?i)PAPI_\w+", column):
        return column.upper()
    return column if re.fullmatch(r"[\w.-]+:[\w.:=-]+", column) else None
