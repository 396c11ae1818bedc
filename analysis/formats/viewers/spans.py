"""A run's timeline as nested spans on each thread: phases, which contain bursts and MPI calls."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from solvemeter.analysis.loading import load
from solvemeter.analysis.traces.power import POWER_TABLES, PowerCurve, estimated_power, node_power
from solvemeter.errors import InputError
from solvemeter.harness.records.result import NO_PART, FaultRow, counter_column
from solvemeter.harness.storage.hdf5 import enum_names, is_dataset
from solvemeter.harness.storage.run_file import read_bursts_in_blocks, read_run

#: The name of a burst that is not labelled as a part of a solver step.
COMPUTING = "computing"
_MAX_POWER_POINTS = 100_000
Kind = Literal["phase", "burst", "call", "fault"]


class Thread(NamedTuple):
    """A thread of a run, identified by its rank and its number. The main thread has number 0."""

    rank: int
    number: int


class Edge(NamedTuple):
    """The beginning or the end of a phase, burst, MPI call or fault on one thread's timeline.

    A fault is a span of zero length. `details` has values to attach, such as hardware counts.
    """

    thread: Thread
    time_ns: int
    begins: bool
    kind: Kind
    name: str
    details: Mapping[str, int] = {}


@dataclass
class _ThreadState:
    """The state of one thread's timeline: its open phase and MPI call, and its upcoming faults."""

    thread: Thread
    faults: list[FaultRow]
    time_ns: int = 0
    phase: str | None = None
    call: str | None = None

    def edge(self, seconds: float, begins: bool, kind: Kind, name: str, **details: Any) -> Edge:
        """Return a span's edge at `seconds`, or at the thread's previous edge if that is later.

        The thread's clock advances to that time. Details that are NaN are left out.
        """
        self.time_ns = max(self.time_ns, nanoseconds(seconds))
        known = {key: int(value) for key, value in details.items() if not math.isnan(value)}
        return Edge(self.thread, self.time_ns, begins, kind, name, known)

    def edges(self, seconds: float, *edge: Any, **details: Any) -> Iterator[Edge]:
        """Yield the edges of the faults that occur up to `seconds`, and then the given edge.

        `edge` and `details` are the remaining arguments of the method `edge`.
        """
        if self.faults:
            yield from self.faults_until(seconds)
        yield self.edge(seconds, *edge, **details)

    def faults_until(self, seconds: float) -> Iterator[Edge]:
        while self.faults and self.faults[0].time_seconds <= seconds:
            fault = self.faults.pop(0)
            details = {"step": fault.step, "injected": fault.injected, "recovered": fault.recovered}
            yield self.edge(fault.time_seconds, True, "fault", "fault", **details)
            yield self.edge(fault.time_seconds, False, "fault", "fault")

    def close(self) -> Iterator[Edge]:
        """Yield the edges that end the thread's open call and phase, and its remaining faults.

        An MPI call that never returned gets a length of zero.
        """
        if self.call:
            yield self.edge(0, False, "call", self.call)
        if self.phase:
            yield self.edge(0, False, "phase", self.phase)
        yield from self.faults_until(math.inf)


class RunTimeline:
    """The timeline of a run file, as streams of span edges and power curves for trace exporters.

    `nodes` maps each rank to its node. Raises `InputError` if the file has no bursts.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        run = None if is_dataset(self.path) else read_run(self.path, ("ranks", "events", "faults"))
        if not run or not getattr(run.result, "bursts", None):
            raise InputError(f"{self.path} has no bursts; give the file of a run or of a trace")
        ranks = run.tables["ranks"]
        self.nodes = dict(sorted(zip(ranks["rank"].tolist(), ranks["node"], strict=True)))
        self._columns = {event: counter_column(event) for event in run.counted_events()}
        self._faults = sorted(run.rows(FaultRow), key=lambda fault: fault.time_seconds)
        self.notes = list(run.result.notes)

    def power(self) -> list[PowerCurve]:
        """Return the measured power of each node and component, and any estimate for the job."""
        tables = load(self.path, POWER_TABLES).tables
        return [*node_power(tables, _MAX_POWER_POINTS), *estimated_power(tables)]

    def edges(self) -> Iterator[Edge]:
        """Yield the beginning and end of every span of the run, in time order per thread."""
        states: dict[Thread, _ThreadState] = {}
        for burst in self._bursts():
            thread = Thread(burst["rank"], burst.get("thread", 0))
            if thread not in states:
                rank_faults = [f for f in self._faults if str(thread.rank) in f.ranks.split(",")]
                states[thread] = _ThreadState(thread, [] if thread.number else rank_faults)
            yield from self._edges_of(burst, states[thread])
        for state in states.values():
            yield from state.close()

    def _edges_of(self, burst: dict[str, Any], state: _ThreadState) -> Iterator[Edge]:
        """Yield the span edges for one burst: any change of phase, the burst, and its MPI call."""
        start, end = burst["start_seconds"], burst["end_seconds"]
        if state.call:  # The call's duration was not recorded, so it lasts until this burst.
            yield from state.edges(start, False, "call", state.call)
            state.call = None
        if (phase := burst.get("phase")) != state.phase:
            if state.phase:
                yield from state.edges(start, False, "phase", state.phase)
            yield from state.edges(start, True, "phase", phase)
            state.phase = phase
        if end > start:
            name = COMPUTING if burst.get("part", NO_PART) == NO_PART else burst["part"]
            counts = {event: burst.get(column, math.nan) for event, column in self._columns.items()}
            yield from state.edges(start, True, "burst", name, step=burst.get("step", math.nan))
            yield from state.edges(end, False, "burst", name, **counts)
        if burst["call"].startswith("MPI"):
            size, seconds = (burst.get(key, math.nan) for key in ("call_bytes", "call_seconds"))
            calls = burst["calls"] if burst.get("calls", 1) > 1 else math.nan
            yield from state.edges(end, True, "call", burst["call"], bytes=size, calls=calls)
            if math.isnan(seconds):
                state.call = burst["call"]
            else:
                yield from state.edges(end + seconds, False, "call", burst["call"])

    def _bursts(self) -> Iterator[dict[str, Any]]:
        for block in read_bursts_in_blocks(self.path):
            columns = {name: values.tolist() for name, values in block.items()}
            for column in {"phase", "part", "call"} & block.keys():
                names = enum_names(block[column])
                columns[column] = [names[code] for code in columns[column]]
            yield from (
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            )


def nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 0)
