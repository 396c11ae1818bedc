"""Export of a run's bursts as a Paraver trace, which consists of a .prv, a .pcf and a .row file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.paraver import labels as paraver
from solvemeter.analysis.formats.paraver import trace
from solvemeter.analysis.formats.paraver.labels import PRESETS
from solvemeter.analysis.formats.paraver.trace import PrvCodes
from solvemeter.analysis.loading import load
from solvemeter.analysis.traces.reading import in_windows, timeline_frames, window_edges_seconds
from solvemeter.errors import InputError
from solvemeter.harness.storage.run_file import burst_columns, count_bursts, read_run

# Counters and MPI calls that have no standard number in Extrae are numbered from here.
_FIRST_NATIVE_TYPE, _FIRST_CUSTOM_CALL = 42001000, 1000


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
        self.end_ns = max(self.end_ns, trace.with_nanoseconds(bursts).select(end).item() or 0)


def write(source: Path, files: Sequence[Path]) -> None:
    """Write the run file `source` as a Paraver trace. `files` are the .prv, .pcf and .row paths."""
    prv, pcf, row = files
    tables, survey = load(source, ["ranks", "events"]).tables, _Survey()
    if "ranks" not in tables or not count_bursts(source):
        raise InputError(f"{source} has no bursts; give the file of a run")
    for bursts in timeline_frames(source, ["phase"]):
        survey.add(bursts)
    recorded = dict.fromkeys(tables["events"].get_column("event", default=pl.Series()))
    columns, calls = burst_columns(source), sorted(survey.calls)
    events = [name for name in recorded if name in columns]
    codes = PrvCodes(
        {event: PRESETS.get(event, _FIRST_NATIVE_TYPE + i) for i, event in enumerate(events)},
        {call: paraver.CALLS.get(call, _FIRST_CUSTOM_CALL + i) for i, call in enumerate(calls)},
        {phase: number for number, phase in enumerate(survey.phases, 1)},
    )
    ranks = _number_ranks(tables["ranks"])
    created = datetime.fromisoformat(read_run(source).provenance.clock_origin or "1970-01-01")
    frames = timeline_frames(source, ["phase", *events])
    windows = (
        window.join(ranks["rank", "task", "cpu"], "rank", maintain_order="left")
        for window in in_windows(frames, window_edges_seconds(source), prv.parent)
    )
    with prv.open("wb") as file:
        layout = _header_layout(ranks, survey.threads)
        file.write(f"#Paraver ({created:%d/%m/%Y at %H:%M}):{survey.end_ns}_ns:{layout}\n".encode())
        for lines in trace.lines_in_order(windows, codes):
            lines.write_csv(file, include_header=False, quote_style="never")
    for path, texts in ((pcf, _pcf_lines(codes)), (row, _row_lines(ranks, survey.threads))):
        path.write_text("".join(" ".join(text.splitlines()) + "\n" for text in texts))


def _number_ranks(ranks: pl.DataFrame) -> pl.DataFrame:
    """Add Paraver's `task`, `node_number` and `cpu` numbers to a table of ranks.

    All three count from 1, and the CPUs of a node have consecutive numbers.
    """
    ranks = ranks.select("rank", "node").sort("rank").with_row_index("task", 1)
    ranks = ranks.with_columns(node_number=pl.min("task").over("node").rank("dense"))
    return ranks.sort("node_number", "task").with_row_index("cpu", 1).sort("task")


def _header_layout(ranks: pl.DataFrame, threads: dict[int, int]) -> str:
    """Return the part of a .prv header that lists the CPUs per node and each task's threads."""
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
    yield from (f"{number} {name}" for number, name in trace.STATES.items())
    if counters := codes.counters:
        yield from ("", "EVENT_TYPE", *(f"7 {number} {name}" for name, number in counters.items()))
    kinds = {
        paraver.POINT_TO_POINT: "Point-to-point",
        paraver.COLLECTIVE: "Collective Comm",
        paraver.OTHER_MPI: "Other",
    }
    for event_type, kind in kinds.items():
        yield from ("", "EVENT_TYPE", f"9 {event_type} MPI {kind}", "VALUES", "0 Outside MPI")
        for call, number in codes.calls.items():
            if trace.type_and_state(call)[0] == event_type:
                yield f"{number} {call}"
    yield from ("", "EVENT_TYPE", f"0 {trace.PHASE_TYPE} Phase", "VALUES")
    yield from (f"{number} {phase}" for phase, number in codes.phases.items())
