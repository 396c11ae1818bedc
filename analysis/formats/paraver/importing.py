"""The `import paraver` command, which turns a Paraver trace into a run file of bursts."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from solvemeter.analysis.formats.counter_checks import CheckedCounters
from solvemeter.analysis.formats.paraver.labels import (
    INCOMPLETE,
    OUTSIDE_SPAN,
    THREADED,
    UNNAMED_CALL,
)
from solvemeter.analysis.formats.paraver.sites import site_of
from solvemeter.analysis.formats.paraver.trace import Burst, Trace
from solvemeter.analysis.formats.paraver.transfers import Transfers
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.traces.events import THREADS_CPU_NS
from solvemeter.errors import InputError
from solvemeter.harness.efficiency import Efficiencies, pop_efficiencies
from solvemeter.harness.interception.calls import ENDING_CALLS, FILE_CALLS
from solvemeter.harness.records.configuration import ImportedTraceConfig
from solvemeter.harness.records.result import (
    COUNTED_CPU,
    THREADS_NOT_IMPORTED,
    ParallelResult,
    Provenance,
    SiteRow,
)
from solvemeter.harness.storage.hdf5 import Table, enum_names, named_codes
from solvemeter.harness.storage.run_file import create_run_file

_BATCH_BURSTS = 50_000
_NO_CALL = "(no MPI call)"
_INCOMPLETE_NOTE = "the record of the exported run may be partial, so no efficiency is given"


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
    the Running state becomes a burst, and each communication a message. A trace with no such
    interval raises `InputError`.
    """
    trace = Trace(path, context, label_files)
    times, counters, sites = _RankTimes(trace), CheckedCounters(), _Sites(trace)
    with (
        create_run_file(output) as writer,
        tempfile.TemporaryFile(dir=output.parent) as of_messages,
        tempfile.TemporaryFile(dir=output.parent) as of_collectives,
    ):
        tables, transfers = writer.tables, Transfers(trace, context, (of_messages, of_collectives))
        for table in _burst_batches(trace, counters, sites, transfers):
            tables["bursts"].append(table)
            writer.sink.raise_if_failed()
            times.add(table)
        if not tables["bursts"].rows:
            raise InputError(f"{path} has no record of the running state, and so no bursts")
        tables["ranks"].append_rows(_rank_rows(trace))
        transfer_notes = transfers.write(writer)
        writer.add_rows(list(sites.rows) if sites.are_named else [])
        writer.add_rows(counters.events("extrae"))
        incomplete = trace.labels.types.get(INCOMPLETE)
        if incomplete or THREADED in trace.labels.types:
            context.notes.append(_INCOMPLETE_NOTE if incomplete else THREADS_NOT_IMPORTED)
        for what, count in trace.tally.items():
            context.note_count(count, what)
        context.notes += transfer_notes
        _note_unused_counters(trace, counters, context)
        counters.add_notes(context)
        writer.add_account(context.finish(tables["bursts"].rows))
        result = ParallelResult(
            status=incomplete.split()[-1] if incomplete else "completed",
            ranks=times.active_ranks,
            seconds=trace.seconds,
            bursts=tables["bursts"].rows,
            counter_source="extrae",
            counter_scope="threads" if trace.covers_threads else None,
            notes=tuple(context.notes),
            **(Efficiencies() if incomplete else times.efficiencies()),
        )
        provenance = Provenance(hosts=tuple(dict.fromkeys(trace.nodes.values())))
        config = ImportedTraceConfig(path.name, application or _default_application(path))
        writer.add_records(config, provenance, result)


class _RankTimes:
    """The sums of each rank's time from which a trace's efficiencies follow.

    They cover the whole trace, or the span of the run that solvemeter exported.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._running, self._useful, self._file_io, self._elapsed = np.zeros((4, len(trace.nodes)))

    @property
    def active_ranks(self) -> int:
        return int(np.count_nonzero(self._running))

    def add(self, bursts: Table) -> None:
        names, is_first = enum_names(bursts["call"]), bursts.get("thread", 0) == 0
        seconds, ranks = bursts["end_seconds"] - bursts["start_seconds"], bursts["rank"]
        is_counted = is_first & bursts.get("in_span", True)
        in_call = np.nan_to_num(bursts["call_seconds"]) * is_counted
        in_call *= ~np.isin(names, ENDING_CALLS)[bursts["call"]]
        is_of_file = np.array([name.startswith(FILE_CALLS) for name in names])[bursts["call"]]
        np.add.at(self._running, ranks, seconds * is_first)
        np.add.at(self._useful, ranks, seconds * is_counted)
        np.add.at(self._file_io, ranks, in_call * is_of_file)
        np.add.at(self._elapsed, ranks, seconds * is_counted + in_call)

    def efficiencies(self) -> Efficiencies:
        is_active, types = self._useful > 0, self._trace.labels.types
        useful, file_io = self._useful[is_active].tolist(), self._file_io[is_active].tolist()
        if OUTSIDE_SPAN not in types:
            return pop_efficiencies(useful, self._trace.seconds)
        efficiencies = pop_efficiencies(useful, float(self._elapsed.max()), file_io)
        if THREADED in types:
            efficiencies.pop("parallel_efficiency", None)
        return efficiencies


class _Sites:
    """The distinct sites of a trace's MPI calls, with their `rows` in the table of sites."""

    def __init__(self, trace: Trace) -> None:
        self._labels, self.rows = trace.labels, {SiteRow(): 0}
        self.are_named = bool(trace.labels.callers or trace.labels.caller_lines)
        self._by_values: dict[tuple[int, int], int] = {}

    def row_of(self, burst: Burst) -> int:
        if (values := (burst.caller, burst.caller_line)) not in self._by_values:
            function = self._labels.callers.get(burst.caller, "")
            site = site_of(function, self._labels.caller_lines.get(burst.caller_line, ""))
            self._by_values[values] = self.rows.setdefault(site, len(self.rows))
        return self._by_values[values]


def _burst_batches(
    trace: Trace, counters: CheckedCounters, sites: _Sites, transfers: Transfers
) -> Iterator[dict[str, Any]]:
    """Yield the bursts of a Paraver trace in batches, as columns of the run file's `bursts` table.

    The ranks are interleaved, and the calls and messages go to `transfers`. `line` is the number of
    the burst's line in the .prv file. A trace that solvemeter exported gets back its columns
    `thread` and `counted_cpu_seconds`, and has the column `in_span`.
    """
    calls = {**trace.labels.calls, 0: _NO_CALL}
    names = list(dict.fromkeys([UNNAMED_CALL, *calls.values()]))
    stream, first_row = trace.bursts(transfers.add_message), 0
    while bursts := list(islice(stream, _BATCH_BURSTS)):
        for row, burst in enumerate(bursts, first_row):
            if burst.call:
                transfers.add_call(burst, row)
        first_row += len(bursts)
        counts = [burst.counts or {} for burst in bursts]
        # A call that never returned has None, which becomes NaN.
        ticks = np.array([(b.begin, b.end, b.returned if b.call else b.end) for b in bursts], float)
        called = [names.index(calls.get(burst.call, UNNAMED_CALL)) for burst in bursts]
        table = {
            "rank": np.array([trace.ranks[burst.thread] for burst in bursts], np.int32),
            "line": np.array([burst.line for burst in bursts]),
            "start_seconds": ticks[:, 0] * trace.tick_seconds,
            "end_seconds": ticks[:, 1] * trace.tick_seconds,
            "call": named_codes(np.array(called), names),
            "call_seconds": (ticks[:, 2] - ticks[:, 1]) * trace.tick_seconds,
        }
        by_event = {
            trace.labels.counters.name_of(event): np.array(
                [c.get(event, np.nan) for c in counts], float
            )
            for event in sorted(set[int]().union(*counts))
        }
        if OUTSIDE_SPAN in trace.labels.types:
            table["in_span"] = np.array([burst.in_span for burst in bursts])
        if sites.are_named:
            table["site"] = np.array(list(map(sites.row_of, bursts)), np.int32)
        if trace.covers_threads or len(trace.process_of_rank) < len(trace.nodes):
            table["thread"] = np.array([burst.thread[2] - 1 for burst in bursts], np.int16)
        if trace.covers_threads:
            table[COUNTED_CPU] = by_event.pop(THREADS_CPU_NS, np.full(len(bursts), np.nan)) / 1e9
        yield table | counters.columns(by_event, len(bursts))


def _rank_rows(trace: Trace) -> list[dict[str, Any]]:
    """Return the rows of the table of ranks, each with the rank's first thread in the trace."""
    rows: dict[int, dict[str, Any]] = {}
    for thread, rank in trace.ranks.items():
        name = ".".join(map(str, thread))
        rows.setdefault(rank, {"rank": rank, "node": trace.nodes[thread], "thread": name})
    return list(rows.values())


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
