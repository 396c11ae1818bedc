"""Export of a run as a Paraver trace, which consists of a .prv, a .pcf and a .row file."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from solvemeter.analysis.formats.paraver import labels as paraver
from solvemeter.analysis.formats.paraver.labels import PRESETS
from solvemeter.analysis.formats.paraver.sites import SiteValues
from solvemeter.analysis.formats.paraver.transfer_records import paraver_location, transfer_records
from solvemeter.analysis.formats.transfers import read_members
from solvemeter.analysis.loading import load
from solvemeter.analysis.traces.events import THREADS_CPU_NS
from solvemeter.analysis.traces.places import read_places
from solvemeter.analysis.traces.reading import (
    in_nanoseconds,
    in_windows,
    table_frames,
    timeline_frames,
    window_edges_seconds,
)
from solvemeter.analysis.traces.span import Span, find_span
from solvemeter.errors import InputError
from solvemeter.harness.records.result import COUNTED_CPU, SUCCEEDED, Result
from solvemeter.harness.storage.run_file import burst_columns, count_bursts, read_run

#: The event type under which an exported trace records solvemeter's phases.
PHASE_TYPE = 1000
#: The Paraver states that an exported trace uses, by number.
STATES = {
    1: "Running",
    5: "Synchronization",
    8: "Wait/WaitAll",
    13: "Group Communication",
    15: "Others",
}
_COLLECTIVE = re.compile("(?i)bcast|barrier|reduce|gather|scatter|alltoall|scan")
_POINT_TO_POINT = re.compile("(?i)send|recv|wait|test|probe")
# Among records with the same time, those that end a burst come before those that begin the next.
# Other records have higher numbers than any burst, so that they follow the call that they describe.
_ORDER = ("time", "task", "thread", "number")
_FIRST_OTHER_NUMBER = 2**62
_COLUMNS: dict[Any, Any] = {**dict.fromkeys(_ORDER, pl.Int64), "text": pl.String}
_OF_CALLER = {paraver.CALLER: "Caller at level 1", paraver.CALLER_LINE: "Caller line at level 1"}
_OF_PARALLEL_REGION = {
    paraver.PARALLEL_FUNCTION: "Executed OpenMP parallel function",
    paraver.PARALLEL_LINE: "Executed OpenMP parallel function line and file",
}


# Counters and MPI calls that have no standard number in Extrae are numbered from here.
_FIRST_NATIVE_TYPE, _FIRST_CUSTOM_CALL = 42001000, 1000


@dataclass(frozen=True)
class PrvCodes:
    """The numbers that represent each counter, MPI call, phase and site in an exported trace."""

    counters: dict[str, int]
    calls: dict[str, int]
    phases: dict[str, int]
    sites: SiteValues


@dataclass
class _Survey:
    """The threads, MPI calls, phases and end time of a run, from a first pass over its bursts.

    The Paraver export needs these before it can write the first record. `threads` gives the number
    of each rank's threads that have bursts. `workers` gives the highest number among its OpenMP
    threads, whose lanes follow the others. OpenMP's thread 0 has the first lane.
    """

    threads: dict[int, int] = field(default_factory=dict)
    workers: dict[int, int] = field(default_factory=dict)
    calls: set[str] = field(default_factory=set)
    phases: dict[str, None] = field(default_factory=dict)
    end_ns: int = 0

    def add(self, bursts: pl.DataFrame) -> None:
        for rank, last_thread in bursts.group_by("rank").agg(pl.max("thread")).rows():
            self.threads[rank] = max(self.threads.get(rank, 0), last_thread + 1)
        self.calls.update(name for name in bursts["call"].unique() if name.startswith("MPI"))
        phases = bursts.get_column("phase", default=pl.Series())
        self.phases |= dict.fromkeys(phases.unique(maintain_order=True))
        is_in_mpi = pl.col("call").is_in(list(self.calls))
        end = pl.max_horizontal("end", pl.when(is_in_mpi).then("returned")).max()
        self.end_ns = max(self.end_ns, with_nanoseconds(bursts).select(end).item() or 0)

    def add_work(self, work: pl.DataFrame) -> None:
        for rank, last_thread in work.group_by("rank").agg(pl.max("thread")).rows():
            self.workers[rank] = max(self.workers.get(rank, 0), last_thread)
        end = in_nanoseconds(pl.max("end_seconds"))
        self.end_ns = max(self.end_ns, work.select(end).item() or 0)

    def lanes(self, rank: int) -> list[str]:
        """Return the names of a rank's threads in the trace."""
        others = [f"thread {number}" for number in range(1, self.threads.get(rank, 1))]
        others += [f"OpenMP thread {number + 1}" for number in range(self.workers.get(rank, 0))]
        return [f"rank {rank}", *(f"rank {rank}, {name}" for name in others)]


def write(source: Path, files: Sequence[Path]) -> None:
    """Write the run file `source` as a Paraver trace. `files` are the .prv, .pcf and .row paths.

    Raises `InputError` if `source` has no bursts.
    """
    prv, pcf, row = files
    tables, survey = load(source, ["ranks", "events"]).tables, _Survey()
    if "ranks" not in tables or not count_bursts(source):
        raise InputError(f"{source} has no bursts; give the file of a run")
    for bursts in timeline_frames(source, ["phase"]):
        survey.add(bursts)
    for work in table_frames(source, "thread_work", ("rank", "thread", "end_seconds")):
        survey.add_work(work)
    for shares in table_frames(source, "collectives", ["call"]):
        survey.calls.update(shares["call"].unique())
    recorded = dict.fromkeys(tables["events"].get_column("event", default=pl.Series()))
    columns, calls = burst_columns(source), sorted(survey.calls)
    events = [name for name in recorded if name in columns]
    counters = events + [THREADS_CPU_NS] * (COUNTED_CPU in columns)
    codes = PrvCodes(
        {event: PRESETS.get(event, _FIRST_NATIVE_TYPE + i) for i, event in enumerate(counters)},
        {call: paraver.CALLS.get(call, _FIRST_CUSTOM_CALL + i) for i, call in enumerate(calls)},
        {phase: number for number, phase in enumerate(survey.phases, 1)},
        SiteValues(read_places(source)),
    )
    ranks = _number_ranks(tables["ranks"])
    run = read_run(source)
    created = datetime.fromisoformat(run.provenance.clock_origin or "1970-01-01")
    frames = timeline_frames(source, ["phase", "site", COUNTED_CPU, *events])
    frames = map(partial(_with_span, find_span(source)), frames)
    if COUNTED_CPU in columns:
        cpu_ns = (pl.col(COUNTED_CPU) * 1e9).round().alias(THREADS_CPU_NS)
        frames = (frame.with_columns(cpu_ns) for frame in frames)
    frames = (
        frame.join(ranks["rank", "task", "cpu"], "rank", maintain_order="left") for frame in frames
    )
    others = chain(
        transfer_records(source, ranks, codes.calls, prv.parent),
        _work_records(source, ranks, survey, codes.sites),
    )
    members = read_members(source)
    header = f"#Paraver ({created:%d/%m/%Y at %H:%M}):{survey.end_ns}_ns:"
    header += f"{_header_layout(ranks, survey)},{len(members)}"
    with prv.open("wb") as file:
        file.writelines(
            f"{line}\n".encode() for line in (header, *_communicator_lines(ranks, members))
        )
        for lines in _lines_in_order(
            frames, others, codes, window_edges_seconds(source), prv.parent
        ):
            lines.write_csv(file, include_header=False, quote_style="never")
    pcf_lines = _pcf_lines(codes, columns, bool(survey.workers), run.result)
    for path, texts in ((pcf, pcf_lines), (row, _row_lines(ranks, survey))):
        path.write_text("".join(" ".join(text.splitlines()) + "\n" for text in texts))


def _with_span(span: Span, bursts: pl.DataFrame) -> pl.DataFrame:
    """Add the column `in_span`, which says whether the run's efficiencies cover a burst."""
    starts, ends, calls = bursts["start_seconds", "end_seconds", "call_seconds"].to_numpy().T
    # The call counts only for a burst of no length, since MPI_Finalize lies outside the span.
    middles = np.where(ends > starts, (starts + ends) / 2, ends + calls / 2)
    return bursts.with_columns(in_span=span.contains(bursts["rank"].to_numpy(), middles))


def _number_ranks(ranks: pl.DataFrame) -> pl.DataFrame:
    """Return each `rank` and its `node`, with Paraver's `task`, `node_number` and `cpu` numbers.

    All three count from 1, and the CPUs of a node have consecutive numbers.
    """
    ranks = ranks.select("rank", "node").sort("rank").with_row_index("task", 1)
    ranks = ranks.with_columns(node_number=pl.min("task").over("node").rank("dense"))
    return ranks.sort("node_number", "task").with_row_index("cpu", 1).sort("task")


def _header_layout(ranks: pl.DataFrame, survey: _Survey) -> str:
    """Return the part of a .prv header that lists the CPUs per node and each task's threads."""
    cpus = ranks.group_by("node_number", maintain_order=True).len()["len"]
    tasks = (f"{len(survey.lanes(rank))}:{n}" for rank, n in ranks["rank", "node_number"].rows())
    return f"{len(cpus)}({','.join(map(str, cpus))}):1:{len(ranks)}({','.join(tasks)})"


def _communicator_lines(ranks: pl.DataFrame, members: list[list[int]]) -> Iterator[str]:
    """Yield the lines that follow a .prv header, and list the tasks of each communicator."""
    tasks = dict(ranks["rank", "task"].rows())
    for number, each in enumerate(members, 1):
        yield ":".join(map(str, ["c", 1, number, len(each), *(tasks[rank] for rank in each)]))


def _row_lines(ranks: pl.DataFrame, survey: _Survey) -> Iterator[str]:
    """Yield the lines of a Paraver .row file, which names the CPUs, nodes and threads."""
    levels = {
        "CPU": [f"{cpu}.{node}" for cpu, node in ranks.sort("cpu").select("cpu", "node").rows()],
        "NODE": ranks["node"].unique(maintain_order=True).to_list(),
        "THREAD": [name for rank in ranks["rank"] for name in survey.lanes(rank)],
    }
    for level, items in levels.items():
        yield from (f"LEVEL {level} SIZE {len(items)}", *items, "")


def _pcf_lines(
    codes: PrvCodes, columns: Collection[str], has_work: bool, result: Result
) -> Iterator[str]:
    """Yield the lines of a Paraver .pcf file for bursts with these `columns`."""
    yield from ("DEFAULT_OPTIONS", "", "LEVEL THREAD", "UNITS NANOSEC", "", "STATES")
    yield from (f"{number} {name}" for number, name in STATES.items())
    if counters := codes.counters:
        scope = " [all threads of the rank]" * (THREADS_CPU_NS in counters)
        yield from ("", "EVENT_TYPE", *(f"7 {n} {name}{scope}" for name, n in counters.items()))
    kinds = {
        paraver.POINT_TO_POINT: "Point-to-point",
        paraver.COLLECTIVE: "Collective Comm",
        paraver.OTHER_MPI: "Other",
    }
    for event_type, kind in kinds.items():
        yield from ("", "EVENT_TYPE", f"9 {event_type} MPI {kind}", "VALUES", "0 Outside MPI")
        for call, number in codes.calls.items():
            if type_and_state(call)[0] == event_type:
                yield f"{number} {call}"
    yield from ("", "EVENT_TYPE", f"0 {PHASE_TYPE} Phase", "VALUES")
    yield from (f"{number} {phase}" for phase, number in codes.phases.items())
    for labels in (paraver.COLLECTIVE_LABELS, paraver.OWN_LABELS):
        yield from ("", "EVENT_TYPE", *(f"1 {number} {text}" for number, text in labels.items()))
    if "phase" in columns or "in_span" in columns:
        yield f"1 {paraver.OUTSIDE_SPAN} {paraver.OUTSIDE_SPAN_LABEL}"
    of_mpi, of_all = (getattr(result, f"{of}parallel_efficiency", None) for of in ("mpi_", ""))
    if (getattr(result, "threads", None) or 1) > 1 or (of_mpi and of_all is None):
        yield f"1 {paraver.THREADED} {paraver.THREADED_LABEL}"
    if result.status not in SUCCEEDED or not (of_mpi or of_all):
        yield f"1 {paraver.INCOMPLETE} {paraver.INCOMPLETE_LABEL}{result.status}"
    yield from codes.sites.pcf_lines(_OF_CALLER) if "site" in columns else ()
    yield from codes.sites.pcf_lines(_OF_PARALLEL_REGION) if has_work else ()


def _lines_in_order(
    bursts: Iterable[pl.DataFrame],
    others: Iterable[pl.DataFrame],
    codes: PrvCodes,
    edges_seconds: np.ndarray,
    folder: Path,
) -> Iterator[pl.DataFrame]:
    """Yield the record lines of a Paraver .prv file in time order, as frames of the column `text`.

    `bursts` need Paraver's `task` and `cpu` numbers as columns, and `others` are finished records.
    Both are sorted through temporary files in `folder`, by the windows between `edges_seconds`.
    """
    edges_ns = pl.select(in_nanoseconds(pl.lit(pl.Series(edges_seconds)))).to_series()
    others = (_as_records(frame, _FIRST_OTHER_NUMBER) for frame in others)
    windows = zip(
        in_windows(bursts, "start_seconds", edges_seconds, folder),
        in_windows(others, "time", edges_ns.to_numpy(), folder),
        [*edges_ns, None],
        strict=True,
    )
    pending, count = pl.DataFrame(schema=_COLUMNS), 0
    for window, of_others, end_ns in windows:
        parts = [pending] if of_others is None else [pending, of_others]
        if window is not None:
            window = with_nanoseconds(window.sort("start_seconds", maintain_order=True))
            parts.append(
                _as_records(_format_records(window.with_row_index("number"), codes), count)
            )
            count += len(window)
        records = pl.concat(parts).sort(_ORDER, maintain_order=True)
        due = len(records) if end_ns is None else records["time"].search_sorted(end_ns)
        yield records[:due].select("text")
        # A slice would keep the text of the whole window alive.
        pending = pl.DataFrame(records[due:].rows(), records.schema, orient="row")


def _as_records(lines: pl.DataFrame, first_number: int) -> pl.DataFrame:
    records = lines.select(*_COLUMNS).cast(_COLUMNS)
    return records.with_columns(pl.col("number") + first_number)


def _work_records(
    source: Path, ranks: pl.DataFrame, survey: _Survey, sites: SiteValues
) -> Iterator[pl.DataFrame]:
    """Yield the records for the intervals in which threads worked in OpenMP's parallel regions.

    Thread 0 gets only the events, since its bursts already give it its states.
    """
    last_lanes = [survey.threads.get(rank, 1) - 1 for rank in ranks["rank"]]
    ranks, count = ranks.select("rank", "task", "cpu", last_lane=pl.Series(last_lanes)), 0
    function, line = _OF_PARALLEL_REGION
    for work in table_frames(source, "thread_work"):
        work = work.join(ranks, "rank", maintain_order="left").with_columns(
            thread=(pl.col("thread") + pl.col("last_lane")) * (pl.col("thread") > 0),
            number=pl.int_range(pl.len()) + count,
            start=in_nanoseconds(pl.col("start_seconds")),
            end=in_nanoseconds(pl.col("end_seconds")),
        )
        count += len(work)
        for rows, kind, time, tail in (
            (
                work.filter(pl.col("thread") > 0),
                1,
                "start",
                pl.format(f"{{}}:{paraver.RUNNING}", "end"),
            ),
            (work, 2, "start", sites.events((function, line))),
            (work, 2, "end", pl.lit(f"{function}:0:{line}:0")),
        ):
            text = pl.format(f"{kind}:{{}}:{{}}:{{}}", paraver_location(), time, tail)
            yield rows.with_columns(time=time, text=text)


def with_nanoseconds(bursts: pl.DataFrame) -> pl.DataFrame:
    """Add the columns `start`, `end` and `returned` to bursts, in integer nanoseconds.

    `returned` is the time at which the MPI call that follows the burst returns.
    """
    times = {"start": pl.col("start_seconds"), "end": pl.col("end_seconds")}
    times["returned"] = times["end"] + pl.col("call_seconds")
    return bursts.with_columns(**{name: in_nanoseconds(time) for name, time in times.items()})


def type_and_state(call: str) -> tuple[int, int]:
    """Return the Paraver event type and state number for the MPI function named `call`."""
    if _COLLECTIVE.search(call):
        return paraver.COLLECTIVE, 5 if "barrier" in call.lower() else 13
    if _POINT_TO_POINT.search(call):
        return paraver.POINT_TO_POINT, 8 if "wait" in call.lower() else 15
    return paraver.OTHER_MPI, 15


def _format_records(bursts: pl.DataFrame, codes: PrvCodes) -> pl.DataFrame:
    """Return the Paraver state and event records of bursts, as unsorted lines with sort keys."""

    def looked_up(column: str, values: dict[str, int]) -> pl.Expr:
        known = pl.col(column).cast(pl.String) if column in bursts.columns else pl.lit("")
        return known.replace_strict(
            [*values], [*values.values()], default=None, return_dtype=pl.Int64
        )

    def lines(kind: int, time: str, *fields: pl.Expr) -> pl.DataFrame:
        tail = pl.concat_str(fields, separator=":", ignore_nulls=True)
        text = pl.format(f"{kind}:{{}}:{{}}:{{}}", "location", time, "tail")
        chosen = bursts.with_columns(tail=tail).filter(pl.col("tail") != "")
        return chosen.select(pl.col(time).alias("time"), *_ORDER[1:], text=text)

    types, states = ({call: type_and_state(call)[i] for call in codes.calls} for i in (0, 1))
    bursts = bursts.with_columns(
        location=paraver_location(),
        type=looked_up("call", types),
        state=looked_up("call", states),
        call=looked_up("call", codes.calls),
        phase=looked_up("phase", codes.phases).fill_null(0),
    )
    counters = codes.counters.items()
    counts = [pl.format(f"{n}:{{}}", pl.col(name).cast(pl.Int64)) for name, n in counters]
    # Nothing is counted inside MPI calls, so each burst starts with a counter reading of zero.
    zero_readings = [
        pl.when(pl.col(name).is_not_null()).then(pl.lit(f"{n}:0")) for name, n in counters
    ]
    site = codes.sites.events((paraver.CALLER, paraver.CALLER_LINE))
    callers = [pl.when(pl.col("call").is_not_null()).then(site)] * ("site" in bursts.columns)
    is_written = (pl.col("end") > pl.col("start")) | pl.col("call").is_not_null()
    outside = pl.when(is_written & ~pl.col("in_span")).then(pl.lit(f"{paraver.OUTSIDE_SPAN}:1"))
    return pl.concat(
        [
            lines(1, "start", pl.format(f"{{}}:{paraver.RUNNING}", "end")),
            lines(2, "start", pl.format(f"{PHASE_TYPE}:{{}}", "phase"), *zero_readings),
            lines(2, "end", pl.format("{}:{}", "type", "call"), *counts, *callers, outside),
            lines(1, "end", pl.format("{}:{}", "returned", "state")),
            lines(2, "returned", pl.format("{}:0", "type")),
        ]
    )
