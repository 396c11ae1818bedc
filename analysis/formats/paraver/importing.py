"""An Extrae trace as a run's file, with our table of bursts."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from solvemeter.analysis.errors import DataError
from solvemeter.analysis.formats.paraver.trace import Trace
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.harness.efficiency import pop_efficiencies
from solvemeter.harness.storage.hdf5 import (
    RUN_FORMAT,
    TableWriter,
    create_file,
    named_codes,
    write_attributes,
)
from solvemeter.harness.storage.run_file import TABLES

_BATCH_BURSTS = 50_000
_NO_CALL, _UNNAMED_CALL = "(no MPI call)", "(unnamed MPI call)"


def burst_tables(trace: Trace) -> Iterator[dict[str, Any]]:
    """A `rank` is a thread of the trace, in the order of its header. `line` is the burst's own."""
    ranks = {thread: rank for rank, thread in enumerate(trace.nodes)}
    calls = {**trace.labels.calls, 0: _NO_CALL}
    codes = {
        name: code for code, name in enumerate(dict.fromkeys([_UNNAMED_CALL, *calls.values()]))
    }
    stream = trace.bursts()
    while bursts := list(islice(stream, _BATCH_BURSTS)):
        counts = [burst.counts or {} for burst in bursts]
        table = {
            "rank": np.array([ranks[burst.thread] for burst in bursts], np.int32),
            "line": np.array([burst.line for burst in bursts]),
            "start_seconds": np.array([burst.begin for burst in bursts], float)
            * trace.tick_seconds,
            "end_seconds": np.array([burst.end for burst in bursts], float) * trace.tick_seconds,
            "call": named_codes(
                np.array([codes[calls.get(b.call, _UNNAMED_CALL)] for b in bursts]), list(codes)
            ),
        }
        for event in sorted(set[int]().union(*counts)):
            name = trace.labels.counters[event].replace("/", "_")
            table[f"counters/{name}"] = np.array(
                [each.get(event, np.nan) for each in counts], float
            )
        yield table


def application_of(trace: Path) -> str:
    """
    >>> application_of(Path("epoch_4proc.prv.gz"))
    'epoch'
    """
    return re.split("[^A-Za-z]", trace.name)[0] or trace.name


def import_trace(path: Path, output: Path, reading: Reading) -> None:
    trace = Trace(path, reading)
    useful_seconds, events = np.zeros(len(trace.nodes)), dict[str, None]()
    with create_file(output, RUN_FORMAT) as file:
        file.attrs["kind"] = "trace"
        tables = {name: TableWriter(file, name) for name in TABLES}
        for table in burst_tables(trace):
            tables["bursts"].append(table)
            np.add.at(useful_seconds, table["rank"], table["end_seconds"] - table["start_seconds"])
            events |= {name.partition("/")[2]: None for name in table if "/" in name}
        if not tables["bursts"].rows:
            raise DataError(f"{path} has no record of the running state, and so no bursts")
        tables["ranks"].append_rows(
            [
                {"rank": rank, "node": node, "thread": ".".join(map(str, thread))}
                for rank, (thread, node) in enumerate(trace.nodes.items())
            ]
        )
        tables["events"].append_rows(
            [{"event": e, "source": "extrae", "counted": True, "reason": ""} for e in events]
        )
        for what, count in trace.tally.items():
            reading.count(count, what)
        reading.count_skipped()
        at_work = useful_seconds[useful_seconds > 0].tolist()
        result = {"status": "completed", "ranks": len(at_work), "seconds": trace.seconds}
        result |= {
            "bursts": tables["bursts"].rows,
            "counter_source": "extrae",
            **pop_efficiencies(at_work, trace.seconds),
        }
        result |= {"energy_joules": None, "energy_source": None, "energy_measured": False}
        write_attributes(
            file, "configuration", {"trace": path.name, "application": application_of(path)}
        )
        write_attributes(file, "provenance", {"hosts": list(dict.fromkeys(trace.nodes.values()))})
        write_attributes(file, "result", result | {"component_joules": {}, "notes": reading.notes})
