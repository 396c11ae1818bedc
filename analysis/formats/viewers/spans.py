"""A run as nested spans of time on each thread: phases, and in them bursts and MPI calls."""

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

COMPUTING = "computing"
_MOST_POWER_POINTS = 100_000
Kind = Literal["phase", "burst", "call", "fault"]


class Thread(NamedTuple):
    rank: int
    number: int


class Edge(NamedTuple):
    """Where a span begins or ends. A fault is a span of no length. Each thread's are in order."""

    thread: Thread
    time_ns: int
    begins: bool
    kind: Kind
    name: str
    details: Mapping[str, int] = {}


@dataclass
class _Lane:
    """What is open on a thread, and the faults that it has yet to reach."""

    thread: Thread
    faults: list[FaultRow]
    time_ns: int = 0
    phase: str | None = None
    call: str | None = None

    def edge(self, seconds: float, begins: bool, kind: Kind, name: str, **details: Any) -> Edge:
        self.time_ns = max(self.time_ns, nanoseconds(seconds))
        known = {key: int(value) for key, value in details.items() if not math.isnan(value)}
        return Edge(self.thread, self.time_ns, begins, kind, name, known)

    def edges(self, seconds: float, *edge: Any, **details: Any) -> Iterator[Edge]:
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
        """A call that never returned has no length."""
        if self.call:
            yield self.edge(0, False, "call", self.call)
        if self.phase:
            yield self.edge(0, False, "phase", self.phase)
        yield from self.faults_until(math.inf)


class SpannedRun:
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
        tables = load(self.path, POWER_TABLES).tables
        return [*node_power(tables, _MOST_POWER_POINTS), *estimated_power(tables)]

    def edges(self) -> Iterator[Edge]:
        lanes: dict[Thread, _Lane] = {}
        for burst in self._bursts():
            thread = Thread(burst["rank"], burst.get("thread", 0))
            if thread not in lanes:
                own = [f for f in self._faults if str(thread.rank) in f.ranks.split(",")]
                lanes[thread] = _Lane(thread, [] if thread.number else own)
            yield from self._edges_of(burst, lanes[thread])
        for lane in lanes.values():
            yield from lane.close()

    def _edges_of(self, burst: dict[str, Any], lane: _Lane) -> Iterator[Edge]:
        start, end = burst["start_seconds"], burst["end_seconds"]
        if lane.call:  # Its time was not recorded, so it lasts until this burst.
            yield from lane.edges(start, False, "call", lane.call)
            lane.call = None
        if (phase := burst.get("phase")) != lane.phase:
            if lane.phase:
                yield from lane.edges(start, False, "phase", lane.phase)
            yield from lane.edges(start, True, "phase", phase)
            lane.phase = phase
        if end > start:
            name = COMPUTING if burst.get("part", NO_PART) == NO_PART else burst["part"]
            counts = {event: burst.get(column, math.nan) for event, column in self._columns.items()}
            yield from lane.edges(start, True, "burst", name, step=burst.get("step", math.nan))
            yield from lane.edges(end, False, "burst", name, **counts)
        if burst["call"].startswith("MPI"):
            size, seconds = (burst.get(key, math.nan) for key in ("call_bytes", "call_seconds"))
            calls = burst["calls"] if burst.get("calls", 1) > 1 else math.nan
            yield from lane.edges(end, True, "call", burst["call"], bytes=size, calls=calls)
            if math.isnan(seconds):
                lane.call = burst["call"]
            else:
                yield from lane.edges(end + seconds, False, "call", burst["call"])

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
