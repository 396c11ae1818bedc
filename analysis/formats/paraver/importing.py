"""The `import paraver` command, which turns a Paraver trace into a run file of bursts."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from solvemeter.analysis.formats.counter_checks import CheckedCounters
from solvemeter.analysis.formats.paraver.trace import Trace
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.traces.events import THREADS_CPU_NS
from solvemeter.errors import InputError
from solvemeter.harness.efficiency import pop_efficiencies
from solvemeter.harness.records.configuration import ImportedTraceConfig
from solvemeter.harness.records.result import COUNTED_CPU, ParallelResult, Provenance
from solvemeter.harness.storage.hdf5 import named_codes
from solvemeter.harness.storage.run_file import create_run_file

_BATCH_BURSTS = 50_000
_NO_CALL, _UNNAMED_CALL = "(no MPI call)", "(unnamed MPI call)"


def import_trace(
    path: Path,
    output: Path,
    context: ImportContext,
    application: str | None = None,
    label_files: Sequence[Path] = (),
) -> None:
    """Convert the Paraver trace at `path` to the solvemeter run file `output`.

    `application` names the program, and defaults to the start of the trace's file name.
    `label_files` are a .pcf and a .row to use instead of those beside the trace. Each interval in
    the Running state becomes a burst, and each thread becomes a rank. A trace with no such interval
    raises `InputError`.
    """
    trace = Trace(path, context, label_files)
    useful_seconds, counters, threads = np.zeros(len(trace.nodes)), CheckedCounters(), []
    with create_run_file(output) as writer:
        tables = writer.tables
        for table in _burst_batches(trace, counters):
            tables["bursts"].append(table)
            writer.sink.raise_if_failed()
            seconds = table["end_seconds"] - table["start_seconds"]
            np.add.at(useful_seconds, table["rank"], seconds * (table.get("thread", 0) == 0))
        if not tables["bursts"].rows:
            raise InputError(f"{path} has no record of the running state, and so no bursts")
        for rank, (thread, node) in enumerate(trace.nodes.items()):
            threads.append({"rank": rank, "node": node, "thread": ".".join(map(str, thread))})
        tables["ranks"].append_rows(threads)
        writer.add_rows(counters.events("extrae"))
        for what, count in trace.tally.items():
            context.note_count(count, what)
        _note_unused_counters(trace, counters, context)
        counters.add_notes(context)
        writer.add_account(context.finish(tables["bursts"].rows))
        active_seconds = useful_seconds[useful_seconds > 0].tolist()
        result = ParallelResult(
            status="completed",
            ranks=len(active_seconds),
            seconds=trace.seconds,
            bursts=tables["bursts"].rows,
            counter_source="extrae",
            counter_scope="threads" if _covers_threads(trace) else None,
            notes=tuple(context.notes),
            **pop_efficiencies(active_seconds, trace.seconds),
        )
        provenance = Provenance(hosts=tuple(dict.fromkeys(trace.nodes.values())))
        config = ImportedTraceConfig(path.name, application or _default_application(path))
        writer.add_records(config, provenance, result)


def _burst_batches(trace: Trace, counters: CheckedCounters) -> Iterator[dict[str, Any]]:
    """Yield the bursts of a Paraver trace in batches, as columns of the run file's `bursts` table.

    Each thread of the trace becomes a `rank`, numbered in the order of the header. `line` is the
    number of the burst's line in the .prv file. A trace that solvemeter exported with the counts of
    all threads also gets the columns `thread` and `counted_cpu_seconds`.
    """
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
            trace.labels.counters.name_of(event): np.array(
                [c.get(event, np.nan) for c in counts], float
            )
            for event in sorted(set[int]().union(*counts))
        }
        if _covers_threads(trace):
            table["thread"] = np.array([burst.thread[2] - 1 for burst in bursts], np.int16)
            table[COUNTED_CPU] = by_event.pop(THREADS_CPU_NS, np.full(len(bursts), np.nan)) / 1e9
        yield table | counters.columns(by_event, len(bursts))


def _covers_threads(trace: Trace) -> bool:
    """Return whether a trace's labels say that its counts cover all threads of a rank."""
    return trace.labels.counters.has_name(THREADS_CPU_NS)


def _default_application(trace: Path) -> str:
    """Return the default application name for a trace: the leading letters of its file name.

    >>> _default_application(Path("epoch_4proc.prv.gz"))
    'epoch'
    """
    return re.split("[^A-Za-z]", trace.name)[0] or trace.name


def _note_unused_counters(trace: Trace, counters: CheckedCounters, context: ImportContext) -> None:
    """Add an import note that names the trace's counters for which no burst has a count.

    Extrae reads uncore counters in extra threads that are never in the Running state.
    """
    names = map(trace.labels.counters.name_of, sorted(trace.counter_types))
    unused = (name for name in names if name not in (*counters.names, THREADS_CPU_NS))
    context.note_names("counters that were not read in any burst, left out", unused)
