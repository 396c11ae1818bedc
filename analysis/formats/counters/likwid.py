"""LIKWID's CSV as rows: one for each group, marker region and hardware thread.

The file is a series of tables, each under a line that begins with TABLE. A group's table "Raw" has
an event in each row and a thread in each column. Its table "Metric" has the run time. The tables
"STAT" hold only sums and means over the threads.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.counters.rows import (
    CounterRow,
    frames_of,
    presets_among,
    require_few_events,
)
from solvemeter.analysis.formats.text.delimited import fields_of
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.text import numbered_lines

_TITLE = re.compile(r'\s*"?(?:TABLE|STRUCT)"? *([,;\t|])')
_GROUP = re.compile(
    r"TABLE,(?:Region (.*),)?Group \d+ (Raw|Metric)( STAT)?(?:,.*?(?:,(\d{1,6}))?)?"
)
_COUNTER = re.compile(r"[A-Z][A-Z0-9_]*(:\S*)?")
_CORE_COUNTER = re.compile(r"(FIXC|PMC)\d+")
#: These give joules, degrees, volts and shares of the pipeline's slots.
_NO_COUNTER = re.compile(r"(PWR|TMP|VTG|TMA)\d")
_NUMBER = re.compile(r"-?\d+([.,]\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_UNKNOWN = ("", "-", "nan", "-nan", "inf", "-inf", "nil")
_RUN_TIMES = ("Runtime (RDTSC) [s]", "RDTSC Runtime [s]")
_WRAPPED = 2.0**63  # LIKWID prints a negative difference of two readings as 1.844674e+19.

Values = list[float | None]


@dataclass
class _Group:
    """What the tables of one group say about one region, or about the whole run."""

    line: int
    region: str | None
    rows_declared: int
    rows_read: int = 0
    threads: list[str] = field(default_factory=list)
    seconds: Values = field(default_factory=list)
    counts: dict[tuple[str, str], Values] = field(default_factory=dict)  # By event and counter.


def recognises(line: str) -> bool:
    """Return whether the line begins one of LIKWID's tables."""
    return bool(_TITLE.match(line))


def cpu_of(path: Path) -> str | None:
    """Return the CPU's name, which LIKWID gives above its first table."""
    for _, fields in _split_lines(path):
        if fields[0] == "CPU name:":
            return ", ".join(fields[1:]) or None
        if fields[0] == "TABLE":
            break
    return None


def read(path: Path, reading: Reading, application: str) -> Iterator[pl.DataFrame]:
    """Yield the rows of a file of `likwid-perfctr -O` or `likwid-mpirun -O`."""
    rows = (row for group in _groups(path, reading) for row in _rows_of(group, path, reading))
    return frames_of(rows, path, application)


def _split_lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the fields of each line from the first table on, without the padding at its end."""
    separator = ""
    for number, line in numbered_lines(path):
        if title := _TITLE.match(line):
            separator = title[1]
        fields = fields_of(line, separator) if separator else []
        while fields and not fields[-1]:
            fields.pop()
        if fields:
            yield number, fields


def _groups(path: Path, reading: Reading) -> Iterator[_Group]:
    group, table = None, ""
    for number, fields in _split_lines(path):
        if fields[0] in ("TABLE", "STRUCT"):
            title = _GROUP.fullmatch(",".join(fields))
            table = title[2] if title and not title[3] else ""
            if title and table == "Raw":
                yield from [group] if group else []
                group = _Group(number, title[1], int(title[4] or 0))
            elif title and title[3]:
                reading.dropped["tables of statistics over the threads"] += 1
            elif not title and fields[0] == "TABLE":
                reading.reject(path, number, "the table is not a group's Raw or Metric")
        elif group and table:
            try:
                _read_row(group, table, fields)
            except ValueError as error:
                reading.reject(path, number, str(error))
    if group and table == "Raw" and group.rows_read < group.rows_declared:
        reading.reject(path, group.line, "the file ends inside the table that starts here")
    elif group:
        yield group


def _read_row(group: _Group, table: str, fields: list[str]) -> None:
    """Add one line of a table to its group. Any other line may be the measured program's own."""
    name, *cells = fields
    if table == "Raw" and fields[:2] == ["Event", "Counter"]:
        group.threads = cells[1:]
    elif table == "Raw" and group.threads and cells and _COUNTER.fullmatch(cells[0]):
        group.rows_read += 1
        values = _numbers(cells[1:])
        if len(values) != len(group.threads):
            raise ValueError(f"expected {len(group.threads)} values, but found {len(values)}")
        if name in _RUN_TIMES:
            group.seconds = group.seconds or values
        elif name != "Region calls":
            group.counts[name, cells[0]] = values
    elif name in _RUN_TIMES:
        group.seconds = group.seconds or _numbers(cells)


def _numbers(cells: list[str]) -> Values:
    values: Values = []
    for cell in cells:
        if cell.lower() not in _UNKNOWN and not _NUMBER.fullmatch(cell):
            raise ValueError(f"{cell[:40]!r} is not a number")
        value = None if cell.lower() in _UNKNOWN else float(cell.replace(",", "."))
        values.append(value if value is not None and 0 <= value < _WRAPPED else None)
    return values


def _rows_of(group: _Group, path: Path, reading: Reading) -> Iterator[CounterRow]:
    if not group.threads:
        reading.reject(path, group.line, "the table has no line that starts with Event,Counter")
    require_few_events(len(group.counts), path)
    # An option on a counter, as in PMC0:EDGEDETECT, changes what its event counts.
    presets = presets_among(
        name for name, counter in group.counts if _CORE_COUNTER.fullmatch(counter)
    )
    columns: dict[str, Values] = {}
    for (name, counter), values in group.counts.items():
        if _NO_COUNTER.match(counter):
            reading.doubt("events that are no counts, and so are not used", [name])
        elif _CORE_COUNTER.fullmatch(counter):
            column = presets.get(name, f"likwid::{name}")
            columns[f"likwid::{name}:{counter}" if column in columns else column] = values
        else:
            # One thread reads the uncore for its whole socket, and the others print 0.
            is_shared = len(values) > 1 and not _CORE_COUNTER.match(counter)
            known = [value or None for value in values] if is_shared else values
            columns[f"likwid::{name}:{counter}"] = known
    has_seconds = len(group.seconds) == len(group.threads)
    for index, thread in enumerate(group.threads):
        counts = {column: values[index] for column, values in columns.items()}
        seconds = group.seconds[index] if has_seconds else None
        yield CounterRow(group.line, seconds, thread, group.region, counts=counts)
