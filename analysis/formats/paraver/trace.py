"""Reading the bursts of a Paraver .prv file, as a stream.

A burst is one record of the Running state. The two kinds of record that matter here are:

    1:cpu:application:task:thread:begin:end:state
    2:cpu:application:task:thread:time:type:value[:type:value...]
"""

import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from solvemeter.analysis.formats.paraver.labels import (
    MAX_THREADS,
    MPI_TYPES,
    RUNNING,
    SET_CHANGE_TYPES,
    is_counter,
    read_labels,
)
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines

_Thread = tuple[int, int, int]  # Application, task, thread.

_HEADER = re.compile(r"#Paraver \(.*?\):(\d+)(_[num]?s)?:\d+(?:\(.*?\))?:\d+:(.*)", re.IGNORECASE)
# If the header names no unit, as in old traces, the times are microseconds.
_TICK_SECONDS = {"_ns": 1e-9, "_us": 1e-6, "": 1e-6, "_ms": 1e-3, "_s": 1.0}
# No core counts this fast. Extrae sometimes writes a time or an address instead of a count.
_MAX_EVENTS_PER_SECOND, _SLACK_EVENTS = 1e11, 10**7
_ASSUMED_GAP_SECONDS = 100
_MAX_COUNT, _MAX_COUNTERS = 2**63, 1000
_UNUSED_RECORDS = {"3:": "communications", "4:": "global operations"}
_IMPLAUSIBLE_NOTE = "implausible counter values, dropped with the rest of their reading"


@dataclass(slots=True)
class Burst:
    """An interval in which a thread of a Paraver trace computes, with its counter increments.

    Times are in the trace's ticks. `counts` is keyed by event type, and is None if the counts
    cannot be trusted. `read_until` is the time of the last counter reading that was added. `call`
    is the number of the MPI call that ends the burst, or 0.
    """

    thread: _Thread
    line: int
    begin: int
    end: int
    counts: dict[int, int] | None = field(default_factory=dict)
    read_until: int = -1
    call: int = 0


class Trace:
    """A streaming reader of a Paraver .prv file.

    The constructor reads only the header and the label files. `nodes` maps each thread to its node.
    While `bursts` runs, `counter_types` collects the counters' event types, and `tally` counts the
    problems for the import's notes.
    """

    def __init__(
        self, path: Path, context: ImportContext, label_files: Sequence[Path] = ()
    ) -> None:
        self.path, self._context, self.labels = path, context, read_labels(path, label_files)
        first_line = next((line for _, line in numbered_lines(path) if line.strip()), "")
        if not (header := _HEADER.match(first_line.strip())):
            raise InputError(f"{path} is not a Paraver trace: it does not start with #Paraver")
        self.tick_seconds = _TICK_SECONDS[(header[2] or "").lower()]
        self.seconds = int(header[1]) * self.tick_seconds
        self.nodes: dict[_Thread, str] = {}
        for application, tasks in enumerate(re.findall(r"\d+\((.*?)\)", header[3]), 1):
            for task, (threads, node) in enumerate(re.findall(r"(\d+):(\d+)", tasks), 1):
                if len(self.nodes) + int(threads) > MAX_THREADS:
                    raise InputError(f"{path} has more than {MAX_THREADS:,} threads")
                names = self.labels.nodes[int(node) - 1 : int(node)] or [f"node{node}"]
                self.nodes |= {(application, task, i + 1): names[0] for i in range(int(threads))}
        self.tally = Counter[str]()
        self._open_bursts: dict[_Thread, deque[Burst]] = {thread: deque() for thread in self.nodes}
        self.counter_types = set[int]()
        self._last_two_readings: dict[_Thread, tuple[int | None, int]] = {}

    def bursts(self) -> Iterator[Burst]:
        """Yield each burst of the trace, once all event records up to its end have been read."""
        for number, line in numbered_lines(self.path):
            kind = line.lstrip()[:2]
            if kind not in ("1:", "2:"):
                if kind in _UNUSED_RECORDS:
                    self._context.dropped[_UNUSED_RECORDS[kind]] += 1
                elif kind and kind[0] != "#" and kind.lower() not in ("c:", "i:"):
                    self._context.reject_line(self.path, number, "the line is not a Paraver record")
                continue
            try:
                _, _, application, task, thread_number, time, *rest = map(int, line.split(":"))
                thread = application, task, thread_number
                pending = self._open_bursts[thread]
                if len(rest) % 2 or not rest or (kind == "1:" and (rest[2:] or rest[0] < time)):
                    raise ValueError
            except (ValueError, KeyError):
                cause = "the record is truncated, is not all integers, or has an unknown thread"
                self._context.reject_line(self.path, number, cause)
                continue
            while pending and pending[0].end < time:
                yield self._finish_burst(pending.popleft())
            if kind == "2:":
                self._context.merged["events, read for the bursts' counters and calls"] += 1
                self._apply_events(thread, time, rest)
            elif rest[1] == RUNNING and rest[0] > time:
                pending.append(Burst(thread, number, time, rest[0]))
            else:
                self._context.dropped["states other than running, or of zero length"] += 1
        for pending in self._open_bursts.values():
            yield from map(self._finish_burst, pending)

    def _apply_events(self, thread: _Thread, time: int, pairs: list[int]) -> None:
        """Add the counts and MPI call of one event record to the thread's current burst.

        `pairs` alternates event types and values. A counter's value is its increment since the
        thread's previous reading, so a burst loses its counts if that reading precedes the burst.
        It also loses them if a value is implausible, or if the counter set changes within it.
        """
        pending = self._open_bursts[thread]
        burst = pending[0] if pending and pending[0].begin < time else None
        counts = {}
        for event, value in zip(pairs[::2], pairs[1::2], strict=True):
            if event in self.counter_types or self._register_counter(event):
                counts[event] = value
            elif event in MPI_TYPES and value and burst and burst.end == time:
                burst.call = value
            elif event in SET_CHANGE_TYPES and burst and time < burst.end:
                burst.counts = None  # Each set has counted only a part of the burst.
        if not counts:
            return
        previous = self._advance_reading(thread, time)
        # An excerpt of a trace does not show when the counters were read before its first record.
        seconds = (
            _ASSUMED_GAP_SECONDS if previous is None else (time - previous) * self.tick_seconds
        )
        limit = _SLACK_EVENTS + seconds * _MAX_EVENTS_PER_SECOND
        counts_on_core = self.labels.counters.counts_on_a_core
        implausible = sum(
            not 0 <= value < _MAX_COUNT or (value > limit and counts_on_core(event))
            for event, value in counts.items()
        )
        self.tally[_IMPLAUSIBLE_NOTE] += implausible
        if burst is None or burst.counts is None:
            return
        if implausible or previous is None or previous < burst.begin:
            burst.counts = None
            return
        burst.read_until = time
        for event, value in counts.items():
            burst.counts[event] = burst.counts.get(event, 0) + value

    def _register_counter(self, event_type: int) -> bool:
        """Return whether an event type is a hardware counter, adding it to `counter_types`.

        Only counters are added. Raises `InputError` if the trace has more than `_MAX_COUNTERS`.
        """
        if not is_counter(event_type):
            return False
        self.counter_types.add(event_type)
        if len(self.counter_types) > _MAX_COUNTERS:
            raise InputError(f"{self.path} has more than {_MAX_COUNTERS:,} counters")
        return True

    def _advance_reading(self, thread: _Thread, time: int) -> int | None:
        """Record that a thread read its counters at `time`, and return when it last did so.

        The result is None for the thread's first reading. Old traces have a separate record for
        each counter, so records with the same time count as one reading.
        """
        previous, last = self._last_two_readings.get(thread, (None, None))
        if last != time:
            previous = last
            self._last_two_readings[thread] = previous, time
        return previous

    def _finish_burst(self, burst: Burst) -> Burst:
        """Return the burst, with its counts discarded unless they were read exactly at its end.

        A burst that is left without counts is tallied for the import's notes.
        """
        if burst.read_until != burst.end:
            burst.counts = None
        if burst.counts is None:
            self.tally["bursts without valid readings at both ends, stored without counters"] += 1
        return burst
