"""The bursts of an Extrae trace, in a stream. A burst is one record of the running state.

Bursts as the lines of a .prv file.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.paraver import labels as paraver
from solvemeter.analysis.formats.paraver.labels import (
    MOST_THREADS,
    MPI_TYPES,
    RUNNING,
    SET_CHANGE_TYPES,
    is_counter,
    read_labels,
)
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines

PHASE_TYPE = 1000
STATES = {
    1: "Running",
    5: "Synchronization",
    8: "Wait/WaitAll",
    13: "Group Communication",
    15: "Others",
}
_COLLECTIVE = re.compile("(?i)bcast|barrier|reduce|gather|scatter|alltoall|scan")
_POINT_TO_POINT = re.compile("(?i)send|recv|wait|test|probe")
# At one time, what ends a burst comes before what begins the next.
_ORDER = ("time", "task", "thread", "burst")


@dataclass(frozen=True)
class Numbers:
    """What the trace calls each counter, MPI call and phase."""

    counters: dict[str, int]
    calls: dict[str, int]
    phases: dict[str, int]


def type_and_state(call: str) -> tuple[int, int]:
    if _COLLECTIVE.search(call):
        return paraver.COLLECTIVE, 5 if "barrier" in call.lower() else 13
    if _POINT_TO_POINT.search(call):
        return paraver.POINT_TO_POINT, 8 if "wait" in call.lower() else 15
    return paraver.OTHER_MPI, 15


def with_nanoseconds(bursts: pl.DataFrame) -> pl.DataFrame:
    """When each starts and ends, and when its call has returned."""
    times = {"start": pl.col("start_seconds"), "end": pl.col("end_seconds")}
    times["returned"] = times["end"] + pl.col("call_seconds")
    in_ns = {name: (time * 1e9).round().cast(pl.Int64).clip(0) for name, time in times.items()}
    return bursts.with_columns(**in_ns)


def lines_in_order(windows: Iterable[pl.DataFrame], numbers: Numbers) -> Iterator[pl.DataFrame]:
    """The `windows` follow each other in time. Their bursts have a `task` and a `cpu`."""
    waiting, count = None, 0
    for window in windows:
        bursts = with_nanoseconds(window.sort("start_seconds", maintain_order=True))
        records = _records(bursts.with_columns(burst=pl.int_range(pl.len()) + count), numbers)
        records = records if waiting is None else pl.concat([waiting, records])
        records = records.sort(_ORDER, maintain_order=True)
        # No later burst starts before this window's last.
        due = records["time"].search_sorted(bursts["start"][-1])
        yield records[:due].select("text")
        # A slice would keep the text of the whole window alive.
        waiting = pl.DataFrame(records[due:].rows(), records.schema, orient="row")
        count += len(bursts)
    if waiting is not None:
        yield waiting.select("text")


def _records(bursts: pl.DataFrame, numbers: Numbers) -> pl.DataFrame:
    def looked_up(column: str, values: dict[str, int]) -> pl.Expr:
        known = pl.col(column).cast(pl.String) if column in bursts.columns else pl.lit("")
        return known.replace_strict(
            [*values], [*values.values()], default=None, return_dtype=pl.Int64
        )

    def lines(kind: int, time: str, *fields: pl.Expr) -> pl.DataFrame:
        tail = pl.concat_str(fields, separator=":", ignore_nulls=True)
        text = pl.format(f"{kind}:{{}}:{{}}:{{}}", "place", time, "tail")
        chosen = bursts.with_columns(tail=tail).filter(pl.col("tail") != "")
        return chosen.select(pl.col(time).alias("time"), *_ORDER[1:], text=text)

    types, states = ({call: type_and_state(call)[i] for call in numbers.calls} for i in (0, 1))
    bursts = bursts.with_columns(
        place=pl.format("{}:1:{}:{}", "cpu", "task", pl.col("thread") + 1),
        type=looked_up("call", types),
        state=looked_up("call", states),
        call=looked_up("call", numbers.calls),
        phase=looked_up("phase", numbers.phases).fill_null(0),
    )
    counters = numbers.counters.items()
    counts = [pl.format(f"{n}:{{}}", pl.col(name).cast(pl.Int64)) for name, n in counters]
    # Nothing is counted inside MPI, so each burst's counters start from a reading of zero.
    openings = [pl.when(pl.col(name).is_not_null()).then(pl.lit(f"{n}:0")) for name, n in counters]
    return pl.concat(
        [
            lines(1, "start", pl.format(f"{{}}:{paraver.RUNNING}", "end")),
            lines(2, "start", pl.format(f"{PHASE_TYPE}:{{}}", "phase"), *openings),
            lines(2, "end", pl.format("{}:{}", "type", "call"), *counts),
            lines(1, "end", pl.format("{}:{}", "returned", "state")),
            lines(2, "returned", pl.format("{}:0", "type")),
        ]
    )


Thread = tuple[int, int, int]  # Application, task, thread.

_HEADER = re.compile(r"#Paraver \(.*?\):(\d+)(_[num]?s)?:\d+(?:\(.*?\))?:\d+:(.*)", re.IGNORECASE)
# An old header names no unit, and then the times are microseconds.
_TICK_SECONDS = {"_ns": 1e-9, "_us": 1e-6, "": 1e-6, "_ms": 1e-3, "_s": 1.0}
# No core counts this fast. Extrae sometimes writes a time or an address in a counter's place.
_MOST_EVENTS_PER_SECOND, _ALLOWANCE = 1e11, 10**7
_UNSEEN_SECONDS = 100
_MOST_COUNT, _MOST_COUNTERS = 2**63, 1000
_UNUSED_RECORDS = {"3:": "communications", "4:": "global operations"}


@dataclass(slots=True)
class Burst:
    """Times are in the trace's ticks. `counts` is None where they cannot be trusted."""

    thread: Thread
    line: int
    begin: int
    end: int
    counts: dict[int, int] | None = field(default_factory=dict)
    read_until: int = -1
    call: int = 0


class Trace:
    """A trace's header and labels. `counter_types` gains each counter as `bursts` reads it."""

    def __init__(self, path: Path, reading: Reading, label_files: Sequence[Path] = ()) -> None:
        self.path, self._reading, self.labels = path, reading, read_labels(path, label_files)
        first_line = next((line for _, line in numbered_lines(path) if line.strip()), "")
        if not (header := _HEADER.match(first_line.strip())):
            raise InputError(f"{path} is not a Paraver trace: it does not start with #Paraver")
        self.tick_seconds = _TICK_SECONDS[(header[2] or "").lower()]
        self.seconds = int(header[1]) * self.tick_seconds
        self.nodes: dict[Thread, str] = {}
        for application, tasks in enumerate(re.findall(r"\d+\((.*?)\)", header[3]), 1):
            for task, (threads, node) in enumerate(re.findall(r"(\d+):(\d+)", tasks), 1):
                if len(self.nodes) + int(threads) > MOST_THREADS:
                    raise InputError(f"{path} has more than {MOST_THREADS:,} threads")
                names = self.labels.nodes[int(node) - 1 : int(node)] or [f"node{node}"]
                self.nodes |= {(application, task, i + 1): names[0] for i in range(int(threads))}
        self.tally = Counter[str]()
        self._open: dict[Thread, deque[Burst]] = {thread: deque() for thread in self.nodes}
        self.counter_types = set[int]()
        self._last_two_readings: dict[Thread, tuple[int | None, int]] = {}

    def bursts(self) -> Iterator[Burst]:
        for number, line in numbered_lines(self.path):
            kind = line.lstrip()[:2]
            if kind not in ("1:", "2:"):
                if kind in _UNUSED_RECORDS:
                    self._reading.dropped[_UNUSED_RECORDS[kind]] += 1
                elif kind and kind[0] != "#" and kind.lower() not in ("c:", "i:"):
                    self._reading.reject(self.path, number, "it is no Paraver record")
                continue
            try:
                _, _, application, task, thread_number, time, *rest = map(int, line.split(":"))
                thread = application, task, thread_number
                waiting = self._open[thread]
                if len(rest) % 2 or not rest or (kind == "1:" and (rest[2:] or rest[0] < time)):
                    raise ValueError
            except (ValueError, KeyError):
                cause = "the record is cut short, not of whole numbers, or names an unknown thread"
                self._reading.reject(self.path, number, cause)
                continue
            while waiting and waiting[0].end < time:
                yield self._closed(waiting.popleft())
            if kind == "2:":
                self._reading.merged["events, read for the bursts' counters and calls"] += 1
                self._note_events(thread, time, rest)
            elif rest[1] == RUNNING and rest[0] > time:
                waiting.append(Burst(thread, number, time, rest[0]))
            else:
                self._reading.dropped["states other than running, or of no length"] += 1
        for waiting in self._open.values():
            yield from map(self._closed, waiting)

    def _note_events(self, thread: Thread, time: int, pairs: list[int]) -> None:
        """A counter gives its increment since the thread's previous reading."""
        waiting = self._open[thread]
        burst = waiting[0] if waiting and waiting[0].begin < time else None
        counts = {}
        for event, value in zip(pairs[::2], pairs[1::2], strict=True):
            if event in self.counter_types or self._is_new_counter(event):
                counts[event] = value
            elif event in MPI_TYPES and value and burst and burst.end == time:
                burst.call = value
            elif event in SET_CHANGE_TYPES and burst and time < burst.end:
                burst.counts = None  # Each set has counted only a part of the burst.
        if not counts:
            return
        previous = self._note_reading(thread, time)
        # A cut trace does not show when the reading before its first was taken.
        seconds = _UNSEEN_SECONDS if previous is None else (time - previous) * self.tick_seconds
        limit = _ALLOWANCE + seconds * _MOST_EVENTS_PER_SECOND
        is_of_a_core = self.labels.counters.counts_on_a_core
        absurd = sum(
            not 0 <= value < _MOST_COUNT or (value > limit and is_of_a_core(event))
            for event, value in counts.items()
        )
        self.tally["absurd counter values, dropped with the rest of their reading"] += absurd
        if burst is None or burst.counts is None:
            return
        if absurd or previous is None or previous < burst.begin:
            burst.counts = None
            return
        burst.read_until = time
        for event, value in counts.items():
            burst.counts[event] = burst.counts.get(event, 0) + value

    def _is_new_counter(self, event_type: int) -> bool:
        if not is_counter(event_type):
            return False
        self.counter_types.add(event_type)
        if len(self.counter_types) > _MOST_COUNTERS:
            raise InputError(f"{self.path} has more than {_MOST_COUNTERS:,} counters")
        return True

    def _note_reading(self, thread: Thread, time: int) -> int | None:
        """Return the time of the thread's previous reading of its counters, if it had one.

        An old trace has a record for each counter, so records of one time are one reading.
        """
        previous, last = self._last_two_readings.get(thread, (None, None))
        if last != time:
            previous = last
            self._last_two_readings[thread] = previous, time
        return previous

    def _closed(self, burst: Burst) -> Burst:
        if burst.read_until != burst.end:
            burst.counts = None
        if burst.counts is None:
            self.tally["bursts without sound readings at both ends, so without counters"] += 1
        return burst
