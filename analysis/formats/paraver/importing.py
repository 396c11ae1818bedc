"""An Extrae trace as a run's file, with our table of bursts."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from solvemeter.analysis.formats.counted import CheckedCounters
from solvemeter.analysis.formats.paraver.trace import Trace
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.errors import InputError
from solvemeter.harness.efficiency import pop_efficiencies
from solvemeter.harness.records.configuration import TraceConfig
from solvemeter.harness.records.result import ParallelResult, Provenance
from solvemeter.harness.storage.hdf5 import named_codes
from solvemeter.harness.storage.run_file import create_run_file

_BATCH_BURSTS = 50_000
_NO_CALL, _UNNAMED_CALL = "(no MPI call)", "(unnamed MPI call)"


def burst_tables(trace: Trace, counters: CheckedCounters) -> Iterator[dict[str, Any]]:
    """A `rank` is a thread of the trace, in the order of its header. `line` is the burst's own."""
    ranks = {thread: rank for rank, thread in enumerate(trace.nodes)}
    calls = {**trace.labels.calls, 0: _NO_CALL}
    names = list(dict.fromkeys([_UNNAMED_CALL, *calls.values()]))
    stream = trace.bursts()
    while bursts := list(islice(stream, _BATCH_BURSTS)):
        counts = [burst.counts or {} for burst in bursts]
        ticks = np.array([(burst.begin, burst.end) for burst in bursts], float)
        called = [names.index(calls.get(burst.call, _UNNAMED_CALL)) for burst in bursts]
        table = {
            "rank": np.array([ranks[burst.thread] for burst in bursts], np.int32),
            "line": np.array([burst.line for burst in bursts]),
            "start_seconds": ticks[:, 0] * trace.tick_seconds,
            "end_seconds": ticks[:, 1] * trace.tick_seconds,
            "call": named_codes(np.array(called), names),
        }
        by_event = {
            trace.labels.counters.of(event): np.array([c.get(event, np.nan) for c in counts], float)
            for event in sorted(set[int]().union(*counts))
        }
        yield table | counters.columns(by_event, len(bursts))


def application_of(trace: Path) -> str:
    """
    >>> application_of(Path("epoch_4proc.prv.gz"))
    'epoch'
    """
    return re.split("[^A-Za-z]", trace.name)[0] or trace.name


def import_trace(
    path: Path,
    output: Path,
    reading: Reading,
    application: str | None = None,
    label_files: Sequence[Path] = (),
) -> None:
    """Write a trace as a run's file. `label_files` replace the .pcf and .row beside the trace."""
    trace = Trace(path, reading, label_files)
    useful_seconds, counters, threads = np.zeros(len(trace.nodes)), CheckedCounters(), []
    with create_run_file(output) as writer:
        tables = writer.tables
        for table in burst_tables(trace, counters):
            tables["bursts"].append(table)
            writer.sink.require_sound()
            np.add.at(useful_seconds, table["rank"], table["end_seconds"] - table["start_seconds"])
        if not tables["bursts"].rows:
            raise InputError(f"{path} has no record of the running state, and so no bursts")
        for rank, (thread, node) in enumerate(trace.nodes.items()):
            threads.append({"rank": rank, "node": node, "thread": ".".join(map(str, thread))})
        tables["ranks"].append_rows(threads)
        writer.add_rows(counters.events("extrae"))
        for what, count in trace.tally.items():
            reading.count(count, what)
        _note_unused_counters(trace, counters, reading)
        counters.add_notes(reading)
        writer.add_account(reading.conclude(tables["bursts"].rows))
        at_work = useful_seconds[useful_seconds > 0].tolist()
        result = ParallelResult(
            status="completed",
            ranks=len(at_work),
            seconds=trace.seconds,
            bursts=tables["bursts"].rows,
            counter_source="extrae",
            notes=tuple(reading.notes),
            **pop_efficiencies(at_work, trace.seconds),
        )
        provenance = Provenance(hosts=tuple(dict.fromkeys(trace.nodes.values())))
        config = TraceConfig(path.name, application or application_of(path))
        writer.add_records(config, provenance, result)


def _note_unused_counters(trace: Trace, counters: CheckedCounters, reading: Reading) -> None:
    """Name the counters that no burst has. Extrae reads the uncore's in threads that never run."""
    names = map(trace.labels.counters.of, sorted(trace.counter_types))
    unused = (name for name in names if name not in counters.names)
    reading.doubt("counters that were read in no burst, and so are left out", unused)
