"""Export of a run's bursts as a Paraver trace, which consists of a .prv, a .pcf and a .row file."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.paraver import labels as paraver
from solvemeter.analysis.formats.paraver.labels import PRESETS
from solvemeter.analysis.loading import load
from solvemeter.analysis.traces.events import THREADS_CPU_NS
from solvemeter.analysis.traces.reading import in_windows, timeline_frames, window_edges_seconds
from solvemeter.errors import InputError
from solvemeter.harness.records.result import COUNTED_CPU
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
_ORDER = ("time", "task", "thread", "burst")


# Counters and MPI calls that have no standard number in Extrae are numbered from here.
_FIRST_NATIVE_TYPE, _FIRST_CUSTOM_CALL = 42001000, 1000


@dataclass(frozen=True)
class PrvCodes:
    """The numbers that represent each counter, MPI call and phase in an exported Paraver trace."""

    counters: dict[str, int]
    calls: dict[str, int]
    phases: dict[str, int]


@dataclass
class _Survey:
    """The threads, MPI calls, phases and end time of a run, from a first pass over its bursts.

    The Paraver export needs these before it can write the first record. `threads` gives the number
    of threads of each rank.
    """

    threads: dict[int, int] = field(default_factory=dict)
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
    recorded = dict.fromkeys(tables["events"].get_column("event", default=pl.Series()))
    columns, calls = burst_columns(source), sorted(survey.calls)
    events = [name for name in recorded if name in columns]
    counters = events + [THREADS_CPU_NS] * (COUNTED_CPU in columns)
    codes = PrvCodes(
        {event: PRESETS.get(event, _FIRST_NATIVE_TYPE + i) for i, event in enumerate(counters)},
        {call: paraver.CALLS.get(call, _FIRST_CUSTOM_CALL + i) for i, call in enumerate(calls)},
        {phase: number for number, phase in enumerate(survey.phases, 1)},
    )
    ranks = _number_ranks(tables["ranks"])
    created = datetime.fromisoformat(read_run(source).provenance.clock_origin or "1970-01-01")
    frames = timeline_frames(source, ["phase", COUNTED_CPU, *events])
    if COUNTED_CPU in columns:
        cpu_ns = (pl.col(COUNTED_CPU) * 1e9).round().alias(THREADS_CPU_NS)
        frames = (frame.with_columns(cpu_ns) for frame in frames)
    windows = (
        window.join(ranks["rank", "task", "cpu"], "rank", maintain_order="left")
        for window in in_windows(frames, window_edges_seconds(source), prv.parent)
    )
    with prv.open("wb") as file:
        layout = _header_layout(ranks, survey.threads)
        file.write(f"#Paraver ({created:%d/%m/%Y at %H:%M}):{survey.end_ns}_ns:{layout}\n".encode())
        for lines in lines_in_order(windows, codes):
            lines.write_csv(file, include_header=False, quote_style="never")
    for path, texts in ((pcf, _pcf_lines(codes)), (row, _row_lines(ranks, survey.threads))):
        path.write_text("".join(" ".join(text.splitlines()) + "\n" for text in texts))


def _number_ranks(ranks: pl.DataFrame) -> pl.DataFrame:
    """Return each `rank` and its `node`, with Paraver's `task`, `node_number` and `cpu` numbers.

    All three count from 1, and the CPUs of a node have consecutive numbers.
    """
    ranks = ranks.select("rank", "node").sort("rank").with_row_index("task", 1)
    ranks = ranks.with_columns(node_number=pl.min("task").over("node").rank("dense"))
    return ranks.sort("node_number", "task").with_row_index("cpu", 1).sort("task")


def _header_layout(ranks: pl.DataFrame, threads: dict[int, int]) -> str:
    """Return the part of a .prv header that lists the CPUs per node and each task's threads.

    `threads` gives the number of threads of each rank.
    """
    cpus = ranks.group_by("node_number", maintain_order=True).len()["len"]
    tasks = (f"{threads.get(rank, 1)}:{n}" for rank, n in ranks["rank", "node_number"].rows())
    return f"{len(cpus)}({','.join(map(str, cpus))}):1:{len(ranks)}({','.join(tasks)}),0"


def _row_lines(ranks: pl.DataFrame, threads: dict[int, int]) -> Iterator[str]:
    """Yield the lines of a Paraver .row file, which names the CPUs, nodes and threads."""
    levels = {
        "CPU": [f"{cpu}.{node}" for cpu, node in ranks.sort("cpu").select("cpu", "node").rows()],
        "NODE": ranks["node"].unique(maintain_order=True).to_list(),
        "THREAD": [
            f"rank {rank}" + (f", thread {thread}" if thread else "")
            for rank in ranks["rank"]
            for thread in range(threads.get(rank, 1))
        ],
    }
    for level, items in levels.items():
        yield from (f"LEVEL {level} SIZE {len(items)}", *items, "")


def _pcf_lines(codes: PrvCodes) -> Iterator[str]:
    """Yield the lines of a Paraver .pcf file, which names states, counters, calls and phases."""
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


def lines_in_order(windows: Iterable[pl.DataFrame], codes: PrvCodes) -> Iterator[pl.DataFrame]:
    """Yield the record lines of a Paraver .prv file for the given bursts, in time order.

    `windows` are frames of the bursts that start in consecutive time windows, and need Paraver's
    `task` and `cpu` numbers as columns. Each yielded frame has the single column `text`.
    """
    pending, count = None, 0
    for window in windows:
        bursts = with_nanoseconds(window.sort("start_seconds", maintain_order=True))
        records = _format_records(bursts.with_columns(burst=pl.int_range(pl.len()) + count), codes)
        records = records if pending is None else pl.concat([pending, records])
        records = records.sort(_ORDER, maintain_order=True)
        # No burst of a later window starts before this window's last burst, so earlier records are
        # final.
        due = records["time"].search_sorted(bursts["start"][-1])
        yield records[:due].select("text")
        # A slice would keep the text of the whole window alive.
        pending = pl.DataFrame(records[due:].rows(), records.schema, orient="row")
        count += len(bursts)
    if pending is not None:
        yield pending.select("text")


def with_nanoseconds(bursts: pl.DataFrame) -> pl.DataFrame:
    """Add the columns `start`, `end` and `returned` to bursts, in integer nanoseconds.

    `returned` is the time at which the MPI call that follows the burst returns.
    """
    times = {"start": pl.col("start_seconds"), "end": pl.col("end_seconds")}
    times["returned"] = times["end"] + pl.col("call_seconds")
    in_ns = {name: (time * 1e9).round().cast(pl.Int64).clip(0) for name, time in times.items()}
    return bursts.with_columns(**in_ns)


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
        location=pl.format("{}:1:{}:{}", "cpu", "task", pl.col("thread") + 1),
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
    return pl.concat(
        [
            lines(1, "start", pl.format(f"{{}}:{paraver.RUNNING}", "end")),
            lines(2, "start", pl.format(f"{PHASE_TYPE}:{{}}", "phase"), *zero_readings),
            lines(2, "end", pl.format("{}:{}", "type", "call"), *counts),
            lines(1, "end", pl.format("{}:{}", "returned", "state")),
            lines(2, "returned", pl.format("{}:0", "type")),
        ]
    )
