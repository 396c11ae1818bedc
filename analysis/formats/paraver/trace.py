"""Reading the bursts and the communications of a Paraver .prv file, as a stream.

A burst is one record of the Running state. The kinds of record that matter here are:

    c:application:communicator:size:task[:task...]
    1:cpu:application:task:thread:begin:end:state
    2:cpu:application:task:thread:time:type:value[:type:value...]
    3:SENDER:logical send:physical send:RECEIVER:logical receive:physical receive:bytes:tag

The sender and the receiver each have the fields from `cpu` to `thread`.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from solvemeter.analysis.formats.paraver import labels as paraver
from solvemeter.analysis.formats.paraver.labels import (
    MAX_THREADS,
    MPI_TYPES,
    RUNNING,
    SET_CHANGE_TYPES,
    is_counter,
    read_labels,
)
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.traces.events import THREADS_CPU_NS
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
_TRANSFER_TYPES = {*paraver.COLLECTIVE_LABELS, *paraver.OWN_LABELS}
_CALL_DETAILS = {*_TRANSFER_TYPES, paraver.CALLER, paraver.CALLER_LINE}
_EVENTS = "events, read for the bursts' counters and calls"
_BAD_RECORD = "the record is truncated, is not all integers, or has an unknown thread"
_IMPLAUSIBLE_NOTE = "implausible counter values, dropped with the rest of their reading"


@dataclass(slots=True)
class Burst:
    """An interval in which a thread of a Paraver trace computes, with its counter increments.

    Times are in the trace's ticks. `counts` is keyed by event type, and is None if the counts
    cannot be trusted. `read_until` is the time of the last counter reading that was added. `call`
    is the number of the MPI call that ends the burst, or 0. That call has its event type, the time
    at which it `returned`, the values of the events for its site, and the events of each of its
    `shares` in collective operations. Only solvemeter's own traces have bursts not `in_span`.
    """

    thread: _Thread
    line: int
    begin: int
    end: int
    counts: dict[int, int] | None = field(default_factory=dict)
    read_until: int = -1
    call: int = 0
    call_type: int = 0
    returned: int | None = None
    caller: int = 0
    caller_line: int = 0
    shares: tuple[dict[int, int], ...] = ()
    in_span: bool = True


class Communication(NamedTuple):
    """A communication record, with the events that solvemeter's own traces put before it.

    `sent` and `posted` are its logical times, and `received` is that of its physical receive.
    """

    sender: _Thread
    receiver: _Thread
    sent: int
    posted: int
    received: int
    size: int
    tag: int
    events: dict[int, int]


class Trace:
    """A streaming reader of a Paraver .prv file.

    The constructor reads only the header and the label files. `nodes` maps each thread to its node,
    and `ranks` to its rank. Each thread is a rank, unless the trace `is_own`, which means that
    solvemeter exported it. While `bursts` runs, `counter_types` collects the counters' event types,
    `communicators` the ranks of each by application and number, and `tally` counts the problems for
    the import's notes.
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
        self.covers_threads = self.labels.counters.has_name(THREADS_CPU_NS)
        self.is_own = self.covers_threads or paraver.OPERATION in self.labels.types
        processes = {key: n for n, key in enumerate(dict.fromkeys(t[:2] for t in self.nodes))}
        self.ranks = {t: processes[t[:2]] if self.is_own else n for n, t in enumerate(self.nodes)}
        by_rank = {rank: processes[thread[:2]] for thread, rank in self.ranks.items()}
        self.process_of_rank = np.array([*by_rank.values()])
        self.communicators: dict[tuple[int, int], list[int]] = {}
        self._latest_calls: dict[_Thread, Burst] = {}
        self._state_ends: dict[_Thread, int] = {}
        self._message_events: dict[_Thread, dict[int, int]] = {}
        self.tally = Counter[str]()
        self._open_bursts: dict[_Thread, deque[Burst]] = {thread: deque() for thread in self.nodes}
        self.counter_types = set[int]()
        self._last_two_readings: dict[_Thread, tuple[int | None, int]] = {}

    def bursts(self, add_message: Callable[[Communication], None]) -> Iterator[Burst]:
        """Yield each burst of the trace, once all records up to its call's return have been read.

        The bursts of one thread are in time order. `add_message` gets each communication record.
        """
        for number, line in numbered_lines(self.path):
            kind = line.lstrip()[:2]
            if kind not in ("1:", "2:"):
                try:
                    self._read_other(kind.lower(), number, line, add_message)
                except (ValueError, KeyError):
                    self._context.reject_line(self.path, number, _BAD_RECORD)
                continue
            try:
                _, _, application, task, thread_number, time, *rest = map(int, line.split(":"))
                thread = application, task, thread_number
                pending = self._open_bursts[thread]
                if len(rest) % 2 or not rest or (kind == "1:" and (rest[2:] or rest[0] < time)):
                    raise ValueError
            except (ValueError, KeyError):
                self._context.reject_line(self.path, number, _BAD_RECORD)
                continue
            is_running = kind == "1:" and rest[1] == RUNNING
            if is_running:
                self._leave_call(thread, time)
            if kind == "1:":
                self._state_ends[thread] = rest[0]
            while pending and pending[0].end < time and not _is_in_call(pending[0]):
                yield self._finish_burst(pending.popleft())
            if kind == "2:":
                self._context.merged[_EVENTS] += 1
                self._apply_events(thread, number, time, rest)
            elif is_running and rest[0] > time:
                pending.append(Burst(thread, number, time, rest[0]))
            else:
                self._context.dropped["states other than running, or of zero length"] += 1
        for pending in self._open_bursts.values():
            yield from map(self._finish_burst, pending)

    def _read_other(
        self, kind: str, number: int, line: str, add_message: Callable[[Communication], None]
    ) -> None:
        """Read a line that is no state or event. Raise `ValueError` or `KeyError` if it is bad."""
        if kind == "3:":
            fields = list(map(int, line.split(":")))
            _, _, *sender, sent, _ = fields[:7]
            _, *receiver, posted, received, size, tag = fields[7:]
            threads = [self._thread_of(sender), self._thread_of(receiver)]
            if size < 0 or max(map(abs, fields)) >= _MAX_COUNT:
                raise ValueError
            events = self._message_events.pop(threads[0], {})
            add_message(
                Communication(threads[0], threads[1], sent, posted, received, size, tag, events)
            )
        elif kind == "c:":
            application, communicator, _, *tasks = map(int, line.split(":")[1:])
            # Extrae lists the communicators of every application as those of the first.
            ranks = [self.ranks.get((application, task, 1), -1) for task in tasks]
            if -1 not in ranks:
                self.communicators[application, communicator] = ranks
        elif kind == "4:":
            self._context.dropped["global operations"] += 1
        elif kind and kind[0] != "#" and kind != "i:":
            self._context.reject_line(self.path, number, "the line is not a Paraver record")

    def _thread_of(self, fields: list[int]) -> _Thread:
        application, task, number = fields
        if (thread := (application, task, number)) not in self.nodes:
            raise KeyError(thread)
        return thread

    def _enter_call(self, thread: _Thread, line: int, time: int, event: int, call: int) -> None:
        """Begin an MPI call, after the burst that ends now or else after a new one of no length."""
        self._leave_call(thread, time)
        pending = self._open_bursts[thread]
        burst = next((each for each in pending if each.end == time and not each.call), None)
        if burst is None:
            if pending and pending[-1].end > time:  # The thread counts as running during the call.
                return
            pending.append(burst := Burst(thread, line, time, time))
            self._context.merged[_EVENTS] -= 1
        burst.call, burst.call_type = call, event
        self._latest_calls[thread] = burst

    def _leave_call(self, thread: _Thread, time: int) -> None:
        if (burst := self._latest_calls.get(thread)) and burst.returned is None:
            burst.returned = max(time, burst.end)

    def _describe_call(self, thread: _Thread, time: int, events: dict[int, int]) -> None:
        """Add the events of one record for a site or a transfer to the call that begins now."""
        burst = self._latest_calls.get(thread)
        transfer = {e: v for e, v in events.items() if e in _TRANSFER_TYPES and 0 <= v < _MAX_COUNT}
        if paraver.MESSAGE_COMMUNICATOR in transfer:
            self._message_events[thread] = transfer
        elif burst and burst.end == time:
            burst.caller = events.get(paraver.CALLER, burst.caller)
            burst.caller_line = events.get(paraver.CALLER_LINE, burst.caller_line)
            if transfer and burst.shares and paraver.OPERATION not in transfer:
                burst.shares[-1].update(transfer)  # Old traces have a record for each event.
            elif transfer and (burst.call_type == paraver.COLLECTIVE or self.is_own):
                burst.shares += (transfer,)

    def _apply_events(self, thread: _Thread, line: int, time: int, pairs: list[int]) -> None:
        """Add the counts and MPI call of one event record to the thread's current burst.

        `pairs` alternates event types and values. A counter's value is its increment since the
        thread's previous reading, so a burst loses its counts if that reading precedes the burst.
        It also loses them if a value is implausible, or if the counter set changes within it.
        """
        pending = self._open_bursts[thread]
        burst = pending[0] if pending and pending[0].begin < time <= pending[0].end else None
        counts, of_call = {}, {}
        for event, value in zip(pairs[::2], pairs[1::2], strict=True):
            if event in self.counter_types:
                counts[event] = value
            elif event in MPI_TYPES:
                if value:
                    self._enter_call(thread, line, time, event, value)
                elif (call := self._latest_calls.get(thread)) and call.call_type == event:
                    # A trace that was cut ends the last calls at its own end, after their states.
                    state_end = self._state_ends.get(thread, 0)
                    self._leave_call(thread, state_end if call.end < state_end < time else time)
            elif event in _CALL_DETAILS:
                of_call[event] = value
            elif self._register_counter(event):
                counts[event] = value
            elif event in SET_CHANGE_TYPES and burst and time < burst.end:
                burst.counts = None  # Each set has counted only a part of the burst.
            elif event == paraver.OUTSIDE_SPAN:
                ending = (each for each in reversed(pending) if each.end == time)
                for last in islice(ending, 1):
                    last.in_span = False
            elif event == paraver.PARALLEL_FUNCTION and value and self.is_own and thread[2] > 1:
                self._drop_thread_work(pending, time)
        if of_call:
            self._describe_call(thread, time, of_call)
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

    def _drop_thread_work(self, pending: deque[Burst], time: int) -> None:
        """Forget the running state that begins now, which was no burst in the exported run."""
        if pending and pending[-1].begin == time:
            pending.pop()
            self._context.dropped["states of OpenMP threads"] += 1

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
        if burst.counts is None and burst.end > burst.begin:
            self.tally["bursts without valid readings at both ends, stored without counters"] += 1
        return burst


def _is_in_call(burst: Burst) -> bool:
    return burst.call != 0 and burst.returned is None
