"""One process of a run, as its events describe it. It may have been killed at any moment."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from solvemeter.harness.counters.perf_event import refusal
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.spool import events
from solvemeter.harness.spool.events import AnyEvent, Control, Event, Left, Mark
from solvemeter.harness.storage.rows import EventRow, RankRow

STARTUP, MAIN, SHUTDOWN = "startup", "main", "shutdown"


class Events:
    """Events by their class, each in the order in which they were written."""

    def __init__(self) -> None:
        self._by_class: dict[type[Event], list[Any]] = defaultdict(list)

    def add(self, event: Event) -> None:
        self._by_class[type(event)].append(event)

    def all(self, kind: type[AnyEvent]) -> list[AnyEvent]:
        return self._by_class[kind]

    def last(self, kind: type[AnyEvent]) -> AnyEvent | None:
        return next(reversed(self.all(kind)), None)


class Process(Events):
    """The events of one process. Its node's clock read `origin_ns` at the job's zero."""

    origin_ns = 0
    #: The names that any process of the run has closed with MPI_Pcontrol.
    closed_names: Collection[str] = ()

    @property
    def joined(self) -> events.Joined:
        return self.all(events.Joined)[0]

    @property
    def left(self) -> Left | None:
        return self.last(Left)

    @property
    def seat(self) -> events.Seated | None:
        return self.last(events.Seated)

    def seconds(self, time_ns: int) -> float:
        return (time_ns - self.origin_ns) / 1e9

    @cached_property
    def marks(self) -> list[Mark]:
        """The changes of its phase. Those of a traced process begin with MPI's start."""
        if not (started := self.last(events.Started)):
            return self.all(Mark)
        changes: list[Control | Mark] = [*self.all(Control), *self.all(Mark)]
        changes.sort(key=attrgetter("time_ns"))
        first = Mark("", 0, 0, STARTUP), Mark("", started.time_ns, started.cpu_ns, MAIN)
        return [*first, *marks_of(changes, self.closed_names, is_cut_off=not self.left)]

    def clocked(self) -> list[tuple[int, int]]:
        """Return each time at which it told its CPU time, with that time, in nanoseconds."""
        kinds = events.Joined, events.Started, Mark, Control, events.Usage, Left, events.Quit
        return sorted((each.time_ns, each.cpu_ns) for kind in kinds for each in self.all(kind))

    def cpu_seconds_between(self, boundaries: Floats) -> Floats:
        """Return its CPU time in each interval. What it had used on joining comes just before."""
        times_ns, cpu_ns = np.array(
            [(self.joined.time_ns - self.joined.cpu_ns, 0), *self.clocked()]
        ).T
        return np.diff(np.interp(boundaries, (times_ns - self.origin_ns) / 1e9, cpu_ns)) / 1e9

    def counters(self, asked: events.EventsAsked | None) -> events.Counted:
        """Return what it counted and why not the rest. `asked` has the counters of a trace."""
        if asked is None:
            return self.last(events.Counted) or events.Counted("", [], "clocks")
        errors = [each.error for each in self.all(events.EventOpened)]
        source = "perf" if 0 in errors else "clocks"
        reasons = {
            event: f"perf: {refusal(error)}" if error else ""
            for event, error in zip(asked.events, errors, strict=False)
        }
        rows = [EventRow(e, source, not why, why) for e, why in (reasons | asked.refused).items()]
        return events.Counted("", rows, source)

    def columns(self, asked: events.EventsAsked | None) -> list[Sequence[str | None]]:
        """Return the names of its bursts' counts in each repetition. None is not counted."""
        if asked is None:
            return [each.events for each in self.all(events.Counting)]
        rows = self.counters(asked).rows[: len(asked.events)]
        return [[row.event if row.counted else None for row in rows]]

    def rank_row(self, rank: int, counter_source: str) -> RankRow:
        joined, left, software = self.joined, self.left, self.last(events.Software)
        place = joined.node, joined.pid, joined.binding, joined.cpu
        kernel = (software and software.blas.blas_kernel) or ""
        usage = (None, None, None)
        known = left and (left.cpu_ns / 1e9, left.mean_memory_bytes, left.peak_memory_bytes or None)
        role = self.seat.role if self.seat else "compute"
        return RankRow(rank, role, *place, kernel, counter_source, *(known or usage))


def marks_of(
    changes: Sequence[Control | Mark], closed_names: Collection[str], is_cut_off: bool
) -> Iterator[Mark]:
    """Turn a traced process's calls of MPI_Pcontrol, and its Session's phases, into marks.

    A call without a name has anything in its place, so a name is certain only once -1 has repeated
    it. A phase that was cut off before then has its level, with the likely name beside it.

    >>> calls = [(2, "x"), (1, "io"), (-1, "io"), (1, "x"), (0, ""), (1, "solve"), (1, "halo")]
    >>> changes = [Control("", 0, 0, *call) for call in calls]
    >>> [mark.phase for mark in marks_of(changes, {"io"}, is_cut_off=True)]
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
