"""Reading a spool's events: the run's settings, its processes, and how it ended.

Any process may have been killed at any moment, so any of its later events may be missing.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, cast, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from solvemeter.errors import HarnessError
from solvemeter.harness.counters.perf import error_from_errno
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.faults.injection import FaultLog
from solvemeter.harness.meters.sample_log import NodeSamples, without_early_samples
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.records.result import INTERRUPTED, MAIN, STARTUP, EventRow, RankRow
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import EVENTS, SAMPLES, Spool
from solvemeter.harness.spool.events import (
    AnyEvent,
    Control,
    Ended,
    Event,
    Exited,
    Left,
    Mark,
    ProcessEvent,
    parse_event,
)
from solvemeter.harness.storage.run_file import KINDS


class Events:
    """A collection of spool events that are looked up by class, in the order of their writing."""

    def __init__(self) -> None:
        self._by_class: dict[type[Event], list[Any]] = defaultdict(list)

    def add(self, event: Event) -> None:
        self._by_class[type(event)].append(event)

    def all(self, kind: type[AnyEvent]) -> list[AnyEvent]:
        return self._by_class[kind]

    def last(self, kind: type[AnyEvent]) -> AnyEvent | None:
        return next(reversed(self.all(kind)), None)


class Process(Events):
    """The events that one process of a run has recorded."""

    #: The reading of the monotonic clock of the process's node at the job's time zero.
    origin_ns = 0
    #: Some times, and how far the node's clock was ahead of the job's at each; see clocks.py.
    clock_leads: tuple[Floats, Floats] | None = None
    #: The phase names that any process of the run has closed with MPI_Pcontrol(-1, name).
    closed_names: Collection[str] = ()

    @property
    def joined(self) -> events.Joined:
        return self.all(events.Joined)[0]

    @property
    def left(self) -> Left | None:
        """The event that completed the process's record, or None if the record was cut off."""
        return self.last(Left)

    @property
    def assignment(self) -> events.Seated | None:
        """The process's latest rank assignment, or None if it never got a rank."""
        return self.last(events.Seated)

    @overload
    def seconds(self, time_ns: int) -> float: ...
    @overload
    def seconds(self, time_ns: NDArray[np.int64]) -> Floats: ...
    def seconds(self, time_ns: Any) -> Any:
        """Convert readings of the process's monotonic clock into seconds on the job's clock."""
        seconds = (time_ns - self.origin_ns) / 1e9
        return seconds - np.interp(seconds, *self.clock_leads) if self.clock_leads else seconds

    @cached_property
    def marks(self) -> list[Mark]:
        """The process's changes of phase, in order.

        A traced process begins in "startup", and enters "main" when MPI is initialised.
        """
        if not (started := self.last(events.Started)):
            return self.all(Mark)
        changes: list[Control | Mark] = [*self.all(Control), *self.all(Mark)]
        changes.sort(key=attrgetter("time_ns"))
        first = Mark("", 0, 0, STARTUP), Mark("", started.time_ns, started.cpu_ns, MAIN)
        return [*first, *_marks_of(changes, self.closed_names, is_cut_off=not self.left)]

    def clocked(self) -> list[tuple[int, int]]:
        """Return the process's CPU time readings, as sorted pairs of clock and CPU nanoseconds."""
        kinds = events.Joined, events.Started, Mark, Control, events.Usage, Left, events.Quit
        return sorted((each.time_ns, each.cpu_ns) for kind in kinds for each in self.all(kind))

    def cpu_seconds_between(self, boundaries: Floats) -> Floats:
        """Return the process's CPU time in each interval between consecutive `boundaries`.

        `boundaries` are seconds on the job's clock, and the CPU time is interpolated between
        readings. What the process had used before it began to record is placed just before that
        moment.
        """
        times_ns, cpu_ns = np.array(
            [(self.joined.time_ns - self.joined.cpu_ns, 0), *self.clocked()]
        ).T
        return np.diff(np.interp(boundaries, (times_ns - self.origin_ns) / 1e9, cpu_ns)) / 1e9

    def counters(self, asked: events.EventsAsked | None) -> events.Counted:
        """Return which counter events the process counted, and why it did not count the others.

        `asked` has the events that a trace requested, and is None for any other run.
        """
        if asked is None:
            return self.last(events.Counted) or events.Counted("", [], "clocks")
        errors = [each.error for each in self.all(events.EventOpened)]
        source = "perf" if 0 in errors else "clocks"
        reasons = {
            event: f"perf: {error_from_errno(error)}" if error else ""
            for event, error in zip(asked.events, errors, strict=False)
        }
        rows = [EventRow(e, source, not why, why) for e, why in (reasons | asked.refused).items()]
        return events.Counted("", rows, source)

    def columns(self, asked: events.EventsAsked | None) -> list[Sequence[str | None]]:
        """Return the event names of the counter columns of the process's bursts, by repetition.

        None marks a column that was not counted. `asked` has the counter events that a trace
        requested, and is None for any other run.
        """
        if asked is None:
            return [each.events for each in self.all(events.Counting)]
        rows = self.counters(asked).rows[: len(asked.events)]
        return [[row.event if row.counted else None for row in rows]]

    def rank_row(self, rank: int, counter_source: str) -> RankRow:
        """Return the process's row for the table `ranks`."""
        joined, left, software = self.joined, self.left, self.last(events.Software)
        place = joined.node, joined.pid, joined.binding, joined.cpu
        kernel = (software and software.blas.blas_kernel) or ""
        usage = (None, None, None)
        known = left and (left.cpu_ns / 1e9, left.mean_memory_bytes, left.peak_memory_bytes or None)
        role = self.assignment.role if self.assignment else "compute"
        return RankRow(rank, role, *place, kernel, counter_source, *(known or usage))


class History(Events):
    """All events of a run's spool, with those of each process collected in `processes`.

    Samples and bursts are numerous, so they are read only when they are used. The constructor
    raises `HarnessError` if the spool's job never began.
    """

    def __init__(self, spool: Spool) -> None:
        super().__init__()
        self.spool, self.unreadable_lines = spool, 0
        by_name = defaultdict[str, Process](Process)
        for journal in spool.read_journals(EVENTS).values():
            parsed = [parse_event(line) for line in journal.lines() if line]
            self.unreadable_lines += parsed[:-1].count(None)  # A kill may have cut the last one.
            for event in filter(None, parsed):
                subject = by_name[event.process] if isinstance(event, ProcessEvent) else self
                subject.add(event)
        if not self.all(events.Described):
            raise HarnessError(f"{spool.folder} holds no run, since its job never began; remove it")
        self.description = max(self.all(events.Described), key=attrgetter("seconds"))
        self.kind = self.description.kind
        self.processes = [each for each in by_name.values() if each.all(events.Joined)]
        self.attempt = len(self.all(events.Restarted))
        self._origins_ns = self._find_origins()
        closed = {c.name for p in self.processes for c in p.all(events.Control) if c.level == -1}
        for process in self.processes:
            process.origin_ns, process.closed_names = self._origins_ns[process.joined.node], closed
        self._samples = spool.read_journals(SAMPLES)

    @cached_property
    def config(self) -> MeasurementOptions:
        config = msgspec.convert(self.description.configuration, KINDS[self.kind][0])
        return cast(MeasurementOptions, config)

    @property
    def wraps_command(self) -> bool:
        """Whether `measure` or `trace` owns the run, which then lasts as long as their command."""
        return self.kind != "monitor" and bool(self.all(events.Launched))

    @property
    def ended(self) -> Ended | None:
        """The event that ended the last attempt, or None if there is none.

        If several were recorded, the outcome of a finished solve takes precedence, and otherwise
        the earliest.
        """
        endings = [each for each in self.all(Ended) if each.attempt == self.attempt]
        return min(endings, key=lambda each: (not each.is_verdict, each.seconds), default=None)

    @property
    def lost_hosts(self) -> list[str]:
        return list(dict.fromkeys(each.host for each in self.all(events.HostLost)))

    def outcome(self) -> tuple[str, str | None]:
        """Return the run's status, such as "completed" or "interrupted", and its error message."""
        ended, exited, signals = self.ended, self.last(Exited), self.all(events.Signalled)
        if signals and not (ended and ended.is_verdict):
            return INTERRUPTED, f"the job was ended by {signals[0].name}"
        if ended:
            return ended.status, ended.error
        if not exited:
            return INTERRUPTED, "the job was killed; the run ends at its last sample"
        if lost := self.lost_hosts:
            return INTERRUPTED, f"{', '.join(lost)} {'were' if lost[1:] else 'was'} lost"
        if exited.exit_code or self.kind not in ("command", "traced"):
            return "failed", f"the command's exit code was {exited.exit_code}"
        if self._was_cut_off():
            return INTERRUPTED, "the ranks were killed, although the command's exit code was 0"
        return "completed", None

    def _was_cut_off(self) -> bool:
        """Return whether all ranks of a trace's last MPI job were killed before they could exit."""
        starts = [p.seconds(e.time_ns) for p in self.processes for e in p.all(events.Started)]
        ends = (
            p.seconds(e.time_ns)
            for p in self.processes
            for e in (*p.all(events.Left), *p.all(events.Quit))
        )
        return bool(starts) and max(ends, default=0) < max(starts)

    def nodes(self) -> list[str]:
        """Return the job's node names: those with ranks in rank order, then other sampled nodes."""
        ranks = [
            (p.joined.attempt, p.assignment.rank, p.joined.node)
            for p in self.processes
            if p.assignment
        ]
        used = [*(node for *_, node in sorted(ranks)), *(p.joined.node for p in self.processes)]
        used += (node for each in self.all(events.Spread) for node in each.nodes)
        sampled = set(self._samples) & self._origins_ns.keys()
        # A solve's supervisor samples its own host, where the launcher may have placed no rank.
        if used and not self.wraps_command:
            sampled &= {each.node for each in self.all(events.Origin)}
        return list(dict.fromkeys([*used, *sorted(sampled)]))

    def samples(self, node: str, last_only: bool = False) -> NodeSamples | None:
        """Read a node's meter samples, or return None if it has none or its clock is unknown.

        `last_only` skips the early samples, for a caller that needs only the end of the record.
        """
        if node not in self._samples or node not in self._origins_ns:
            return None
        lines = self._samples[node].lines()
        samples = NodeSamples(without_early_samples(lines) if last_only else lines)
        samples.origin_ns = self._origins_ns[node]
        return samples

    def fault_logs(self) -> dict[int, FaultLog]:
        """Return the latest fault log of each repetition, by the repetition's number.

        Each `Faulted` event holds only some of the step times, so those of a repetition's events
        are merged. The merge changes the events' logs in place.
        """
        logs: dict[int, FaultLog] = {}
        for event in sorted(self.all(events.Faulted), key=attrgetter("attempt", "seconds")):
            times = logs.get(event.repetition, event.log).step_times_seconds
            times.update(event.log.step_times_seconds)
            logs[event.repetition], event.log.step_times_seconds = event.log, times
        return logs

    def _find_origins(self) -> dict[str, int]:
        """Return each node's monotonic clock reading at the job's time zero, in nanoseconds.

        The best source is synchronisation over MPI, then the node's agent, then the time of day.
        """
        header = self.spool.header
        origins_ns = {
            joined.node: joined.time_ns - (joined.unix_ns - header.origin_unix_ns)
            for joined in (process.joined for process in self.processes)
        }
        origins = sorted(self.all(events.Origin), key=attrgetter("by_mpi"))
        origins_ns |= {each.node: each.origin_ns for each in origins}
        if not any(each.by_mpi and each.node == header.node for each in origins):
            origins_ns[header.node] = header.origin_ns
        return origins_ns


def _marks_of(
    changes: Sequence[Control | Mark], closed_names: Collection[str], is_cut_off: bool
) -> Iterator[Mark]:
    """Turn a traced process's MPI_Pcontrol calls and `Session` phases into changes of phase.

    If a call passed no name, its name is whatever happened to be in memory. So a name is certain
    only once a call with level -1 has repeated it, which puts it in `closed_names`. A phase that
    was cut off before then is named by its level, with the likely name in brackets. `is_cut_off`
    says that the process's record is incomplete.

    >>> calls = [(2, "x"), (1, "io"), (-1, "io"), (1, "x"), (0, ""), (1, "solve"), (1, "halo")]
    >>> changes = [Control("", 0, 0, *call) for call in calls]
    >>> [mark.phase for mark in _marks_of(changes, {"io"}, is_cut_off=True)]
    ['phase 2', 'io', 'phase 2', 'phase 1', 'main', 'phase 1 (solve)', 'phase 1 (halo)']
    """
    # Any level but 1 and -1 ends all open phases, so those before it were not cut off.
    levels = [i for i, c in enumerate(changes) if isinstance(c, Control) and abs(c.level) != 1]
    last_level = max(levels, default=-1)
    nested: list[str] = []
    for place, change in enumerate(changes):
        if isinstance(change, Mark):
            yield change
            continue
        name = change.name.strip() if change.level == 1 and change.name.isprintable() else ""
        if name and change.name in closed_names:
            nested.append(name)
        elif name and is_cut_off and place > last_level:
            nested.append(f"phase 1 ({name})")
        elif change.level < 0:
            nested = nested[:-1]
        else:
            nested = [f"phase {change.level}"] if change.level else []
        yield Mark("", change.time_ns, change.cpu_ns, nested[-1] if nested else MAIN)
