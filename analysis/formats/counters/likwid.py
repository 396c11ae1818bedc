"""Reader for LIKWID's CSV output, with a row per event group, marker region and hardware thread.

The file is a series of tables, each under a line that begins with TABLE. A group's "Raw" table has
a row per event and a column per thread. Its "Metric" table has the run time. The "STAT" tables have
only statistics over the threads, and are dropped.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.counters.rows import (
    CounterRow,
    check_event_count,
    match_presets,
    to_frames,
)
from solvemeter.analysis.formats.text.delimited import split_fields
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.text import numbered_lines

_TITLE = re.compile(r'\s*"?(?:TABLE|STRUCT)"? *([,;\t|])')
_GROUP = re.compile(
    r"TABLE,(?:Region (.*),)?Group \d+ (Raw|Metric)( STAT)?(?:,.*?(?:,(\d{1,6}))?)?"
)
_COUNTER = re.compile(r"[A-Z][A-Z0-9_]*(:\S*)?")
_CORE_COUNTER = re.compile(r"(FIXC|PMC)\d+")
#: These registers give joules, degrees, volts and fractions of pipeline slots instead of counts.
_NOT_A_COUNT = re.compile(r"(PWR|TMP|VTG|TMA)\d")
_NUMBER = re.compile(r"-?\d+([.,]\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_UNKNOWN = ("", "-", "nan", "-nan", "inf", "-inf", "nil")
_RUN_TIMES = ("Runtime (RDTSC) [s]", "RDTSC Runtime [s]")
_WRAPPED = 2.0**63  # LIKWID prints a negative difference of two readings as 1.844674e+19.

_Values = list[float | None]


@dataclass
class _Group:
    """The per-thread counts and run times of a LIKWID event group, in a region or a whole run."""

    line: int
    region: str | None
    rows_declared: int
    rows_read: int = 0
    threads: list[str] = field(default_factory=list)
    seconds: _Values = field(default_factory=list)
    counts: dict[tuple[str, str], _Values] = field(default_factory=dict)  # By event and counter.


def recognises(line: str) -> bool:
    """Return whether the line begins a TABLE or STRUCT section of LIKWID's output."""
    return bool(_TITLE.match(line))


def cpu_of(path: Path) -> str | None:
    """Return the CPU model that a LIKWID file names above its first table, or None."""
    for _, fields in _split_lines(path):
        if fields[0] == "CPU name:":
            return ", ".join(fields[1:]) or None
        if fields[0] == "TABLE":
            break
    return None


def read(path: Path, context: ImportContext, application: str) -> Iterator[pl.DataFrame]:
    """Yield the counter rows of `likwid-perfctr -O` or `likwid-mpirun -O` output, in frames."""
    rows = (
        row for group in _read_groups(path, context) for row in _group_rows(group, path, context)
    )
    return to_frames(rows, path, application)


def _split_lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and fields of each line of a LIKWID file, from its first section on.

    A section begins with TABLE or STRUCT. Empty lines, and empty fields at the end of a line, are
    left out.
    """
    separator = ""
    for number, line in numbered_lines(path):
        if title := _TITLE.match(line):
            separator = title[1]
        fields = split_fields(line, separator) if separator else []
        while fields and not fields[-1]:
            fields.pop()
        if fields:
            yield number, fields


def _read_groups(path: Path, context: ImportContext) -> Iterator[_Group]:
    """Yield each event group of a LIKWID file, once its Raw and Metric tables have been read."""
    group, table = None, ""
    for number, fields in _split_lines(path):
        if fields[0] in ("TABLE", "STRUCT"):
            title = _GROUP.fullmatch(",".join(fields))
            table = title[2] if title and not title[3] else ""
            if title and table == "Raw":
                yield from [group] if group else []
                group = _Group(number, title[1], int(title[4] or 0))
            elif title and title[3]:
                context.dropped["tables of statistics over the threads"] += 1
            elif not title and fields[0] == "TABLE":
                context.reject_line(
                    path, number, "the table is neither the Raw nor the Metric table of a group"
                )
        elif group and table:
            try:
                _read_row(group, table, fields)
            except ValueError as error:
                context.reject_line(path, number, str(error))
    if group and table == "Raw" and group.rows_read < group.rows_declared:
        context.reject_line(path, group.line, "the file ends inside the table that starts here")
    elif group:
        yield group


def _read_row(group: _Group, table: str, fields: list[str]) -> None:
    """Add one line of a LIKWID Raw or Metric table to `group`.

    `table` is "Raw" or "Metric". Raises `ValueError` if the line's values are malformed.
    Unrecognised lines are ignored, since they may be the output of the measured program.
    """
    name, *cells = fields
    if table == "Raw" and fields[:2] == ["Event", "Counter"]:
        group.threads = cells[1:]
    elif table == "Raw" and group.threads and cells and _COUNTER.fullmatch(cells[0]):
        group.rows_read += 1
        values = _parse_cells(cells[1:])
        if len(values) != len(group.threads):
            raise ValueError(f"expected {len(group.threads)} values, but found {len(values)}")
        if name in _RUN_TIMES:
            group.seconds = group.seconds or values
        elif name != "Region calls":
            group.counts[name, cells[0]] = values
    elif name in _RUN_TIMES:
        group.seconds = group.seconds or _parse_cells(cells)


def _parse_cells(cells: list[str]) -> _Values:
    """Parse LIKWID's cells as numbers, with None for unknown, negative or wrapped-around values.

    Raises `ValueError` for a cell with any other text.
    """
    values: _Values = []
    for cell in cells:
        if cell.lower() not in _UNKNOWN and not _NUMBER.fullmatch(cell):
            raise ValueError(f"{cell[:40]!r} is not a number")
        value = None if cell.lower() in _UNKNOWN else float(cell.replace(",", "."))
        values.append(value if value is not None and 0 <= value < _WRAPPED else None)
    return values


def _group_rows(group: _Group, path: Path, context: ImportContext) -> Iterator[CounterRow]:
    """Yield a counter row for each hardware thread of a LIKWID event group.

    Events are named as PAPI presets where they have one. Those that are not counts, such as energy
    and temperature, are left out with a note.
    """
    if not group.threads:
        context.reject_line(
            path, group.line, "the table has no line that starts with Event,Counter"
        )
    check_event_count(len(group.counts), path)
    # An option on a counter, as in PMC0:EDGEDETECT, changes what its event counts.
    presets = match_presets(
        name for name, counter in group.counts if _CORE_COUNTER.fullmatch(counter)
    )
    columns: dict[str, _Values] = {}
    for (name, counter), values in group.counts.items():
        if _NOT_A_COUNT.match(counter):
            context.note_names("events that are not counts, left out", [name])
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
