"""Paraver's event types, and the .pcf and .row files that name things."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from solvemeter.analysis.formats.paraver.counter_types import CounterNames, is_counter
from solvemeter.text import numbered_lines

RUNNING = 1
POINT_TO_POINT, COLLECTIVE, OTHER_MPI = 50000001, 50000002, 50000003
MPI_TYPES = range(50000001, 50000006)
#: Extrae's numbers for the commonest calls.
CALLS = {
    **{"MPI_Send": 1, "MPI_Recv": 2, "MPI_Isend": 3, "MPI_Irecv": 4, "MPI_Wait": 5},
    **{"MPI_Waitall": 6, "MPI_Bcast": 7, "MPI_Barrier": 8, "MPI_Reduce": 9, "MPI_Allreduce": 10},
    **{"MPI_Init": 31, "MPI_Finalize": 32, "MPI_Sendrecv": 41},
}
MOST_THREADS = 10**6
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_TYPE_LINE = re.compile(r"\S+\s+(\d{1,18})\s+(.+)")
_VALUE_LINE = re.compile(r"(\d{1,18})\s+(\S+)")


@dataclass
class Labels:
    """The names of a trace's counters, of its MPI calls by number, and of its nodes in order."""

    counters: CounterNames
    calls: dict[int, str]
    nodes: list[str]


def companion(trace: Path, suffix: str) -> Path:
    """Return the file beside a trace that has the trace's name with another suffix."""
    return trace.with_name(re.sub(r"(?i)\.prv$", "", _uncompressed_name(trace)) + suffix)


def trace_files(trace: Path) -> list[Path]:
    """Return the .prv, .pcf and .row that make up a trace of this name."""
    return [companion(trace, suffix) for suffix in (".prv", ".pcf", ".row")]


def is_label_file(path: Path, suffixes: tuple[str, ...] = (".pcf", ".row")) -> bool:
    return _uncompressed_name(path).lower().endswith(suffixes)


def label_files(trace: Path, suffix: str) -> list[Path]:
    """Return the names that a trace's .pcf or .row may have, plain or compressed."""
    if not trace.name:  # A folder such as "." is no trace.
        return []
    return [companion(trace, suffix + compression) for compression in ("", *_COMPRESSIONS)]


def read_labels(trace: Path, given_files: Sequence[Path] = ()) -> Labels:
    """Read the .pcf and .row among `given_files`, or else those beside the trace, if any."""

    def lines_of(suffix: str) -> Iterator[str]:
        paths = [path for path in given_files if is_label_file(path, (suffix,))]
        paths += [path for path in label_files(trace, suffix) if path.exists()]
        lines = numbered_lines(paths[0]) if paths else ()
        return filter(None, (line.strip() for _, line in lines))

    counters, calls = _read_pcf(lines_of(".pcf"))
    return Labels(CounterNames(counters), calls, [*islice(_nodes(lines_of(".row")), MOST_THREADS)])


def _read_pcf(lines: Iterable[str]) -> tuple[dict[int, str], dict[int, str]]:
    """Return the counters' labels by event type, and the MPI calls' names by number."""
    counters, calls = {}, {number: name for name, number in CALLS.items()}
    event_type, is_in_values = 0, False
    for line in lines:
        if line[0].isalpha():  # A keyword begins a section.
            is_in_values = line.upper().startswith("VALUES")
            event_type = event_type if is_in_values else 0
        elif is_in_values:
            if event_type in MPI_TYPES and (value := _VALUE_LINE.match(line)):
                calls[int(value[1])] = value[2]
        elif declared := _TYPE_LINE.match(line):
            event_type = int(declared[1])
            if is_counter(event_type):
                counters[event_type] = " ".join(declared[2].split())
    return counters, calls


def _nodes(row_lines: Iterable[str]) -> Iterator[str]:
    level = ""
    for line in row_lines:
        if line.upper().startswith("LEVEL "):
            level = line.split()[1].upper()
        elif level == "NODE":
            yield line


def _uncompressed_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in _COMPRESSIONS else path.name
