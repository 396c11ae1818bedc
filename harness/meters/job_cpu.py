"""The CPU time of one job's processes on this node, from which its energy can be estimated.

Finding the processes of one job on this node.
"""

import math
import os
import select
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from solvemeter.harness.machine import field_of
from solvemeter.harness.meters.base import Meter, Sensor

# A process that is seen between fork and exec does not have its variables yet.
_SETTLING_SECONDS = 2.0
_MARK_OFFSET = 2**40


def mark_descendants(first_rank: int) -> None:
    """Mark all that this process starts from now on as the work of that process's session.

    The mark is the limit on file locks. Linux ignores that limit, and unlike a variable it can be
    seen in a child that has only forked, or has cleared its environment.
    """
    with suppress(psutil.Error, OSError, ValueError):
        _, most = psutil.Process().rlimit(psutil.RLIMIT_LOCKS)
        psutil.Process().rlimit(psutil.RLIMIT_LOCKS, (_mark(first_rank, most), most))


def discards_childrens_time(pid: int) -> bool:
    """Return whether a process ignores SIGCHLD, so that Linux forgets what its children used."""
    ignored = int(field_of(f"/proc/{pid}/status", "SigIgn") or "0", 16)
    return bool(ignored >> (signal.SIGCHLD - 1) & 1)


class MemberSearch:
    """Looks through a node's new processes for those of a job, and for their descendants.

    A command's processes have its `variable`. A session's are its `ranks`, and have their mark.
    A launcher's daemon that was started for the job, such as slurmstepd, is a member too.
    """

    def __init__(self, variable: str, ranks: Sequence[int]) -> None:
        self._variable, self._ranks = variable, ranks
        self._first_seen: dict[int, float] = {}
        self._newest_pid, self._is_settled = b"", False
        self.daemons: set[psutil.Process] = set()

    def new_members(self, known: set[int]) -> Iterator[psutil.Process]:
        """Yield the members whose ids are not `known`, each after its parent, and add their ids."""
        newest_pid = Path("/proc/loadavg").read_bytes().split()[-1]
        if newest_pid == self._newest_pid and self._is_settled:
            return
        now, earlier = time.monotonic(), self._first_seen
        # Those that are there at the first search have long had their variables.
        seen = now if earlier else -math.inf
        # Ids start again from 1 when they run out, and a parent must come before its children.
        oldest = min(self._ranks, default=0)
        pids = sorted(psutil.pids(), key=lambda pid: pid < oldest)
        self._first_seen = {pid: earlier.get(pid, seen) for pid in pids}
        self._newest_pid, self._is_settled = newest_pid, True
        for pid, first_seen in self._first_seen.items():
            if pid not in known and (not earlier or now - first_seen < _SETTLING_SECONDS):
                with suppress(psutil.Error, OSError):
                    if self._is_member(process := psutil.Process(pid), known):
                        for member in [*self._new_daemon(process.ppid(), known), process]:
                            known.add(member.pid)
                            yield member
                self._is_settled &= pid in known or not earlier

    def _new_daemon(self, parent: int, known: set[int]) -> list[psutil.Process]:
        """Return a member's parent, if that is no member yet and began after the first search."""
        if parent in known or self._first_seen.get(parent, -math.inf) == -math.inf:
            return []
        self.daemons.add(daemon := psutil.Process(parent))
        return [daemon]

    def _is_member(self, process: psutil.Process, members: set[int]) -> bool:
        if self._ranks:
            if process.pid in self._ranks:
                return True
            if process.ppid() in members:
                return process.pid != os.getpid()  # The session's agent is no work of the job's.
            mark, most = process.rlimit(psutil.RLIMIT_LOCKS)
            return mark == _mark(self._ranks[0], most)
        variables = process.environ()
        if self._variable not in variables and process.ppid() not in members:
            return False
        # Nodes that share a kernel see each other's processes.
        if node := os.environ.get("SOLVEMETER_NODE"):
            return variables.get("SOLVEMETER_NODE", node) == node
        return Path(f"/proc/{process.pid}/ns/uts").samefile("/proc/self/ns/uts")


def _mark(first_rank: int, most: int) -> int:
    """Return a session's mark, below the hard limit `most`. That is -1 where there is none."""
    return (_MARK_OFFSET + first_rank) % most if most > 0 else _MARK_OFFSET + first_rank


NAME = "job"
#: The sensors of the whole job's time, of the time that processes may have used unseen before they
#: exited, and of the part that a session's ranks used themselves.
SENSOR, UNSEEN_SENSOR, RANKS_SENSOR = "cpu", "unseen", "ranks"
_LEAST_INTERVAL_SECONDS, _SAMPLES_PER_AGE = 0.1, 100
# A session's ranks tell their own time, and a reading takes time from them.
_SESSION_INTERVAL_SECONDS = 1.0
# The extra readings at a session's changes of phase may take this much.
_SHARE_OF_CORE, _SHARE_OF_CORE_WITH_CHILDREN = 0.002, 0.02
_WATCH_SECONDS = 0.1
# Each takes a descriptor, of which a process may have only about 1,000.
_MOST_WATCHED_EXITS = 600


@dataclass
class _Member:
    """What was last read of a process. `children_seconds` are of the children it has waited for."""

    parent: int
    is_ignored_by_parent: bool
    own_seconds: float = 0
    children_seconds: float = 0


class JobCpu:
    """Adds up the CPU time of a command with its `variable`, or of a session with its `ranks`.

    A process's time passes to its parent when the parent waits for it. Where no process of the job
    does so, the time that it had at the last reading is kept.
    """

    def __init__(self, variable: str = "", ranks: Sequence[int] = ()) -> None:
        self.variable, self._search = variable, MemberSearch(variable, ranks)
        self._seconds_of_ranks = dict.fromkeys(ranks, 0.0)
        self._reaped_seconds = self._seconds = self._unseen_seconds = self._next_early_at = 0.0
        self._members: dict[psutil.Process, _Member] = {}
        self._seconds_of_ended_children = defaultdict[int, float](float)
        self._exits, self._watched = select.epoll(), set[int]()
        self._lock, self._is_watching, self._has_children = threading.RLock(), False, False

    def add_reaped(self, seconds: float) -> None:
        """Count the CPU time of a member for which this process has waited itself."""
        self._reaped_seconds += seconds

    def meter(self) -> Meter:
        sensors = [Sensor(name, "CPU time") for name in (SENSOR, UNSEEN_SENSOR, RANKS_SENSOR)]
        if not self._seconds_of_ranks:
            return Meter(
                sensors[:2],
                lambda: self.read()[:2],
                _LEAST_INTERVAL_SECONDS,
                samples_per_age=_SAMPLES_PER_AGE,
            )
        return Meter(
            sensors,
            self._read_for_session,
            _SESSION_INTERVAL_SECONDS,
            can_read_early=lambda: time.monotonic() > self._next_early_at,
        )

    def read(self) -> tuple[float, float, float]:
        """Return the seconds of the three sensors."""
        with self._lock:
            reaped_seconds, ended = self._reaped_seconds, self._seconds_of_ended_children
            self._find_members()
            without_heir = self._without_heir()
            # Parents are read first, so that a child which ends meanwhile is not counted twice.
            gone = [process for process in self._members if not self._read_member(process)]
            for process in reversed(gone):
                ended[self._members[process].parent] += self._seconds_of(process)
                del self._members[process], ended[process.pid]
                self._unseen_seconds += _WATCH_SECONDS * (process in without_heir)
            pids = {process.pid for process in self._members}
            total = sum(map(self._seconds_of, self._members))
            total += sum(seconds for parent, seconds in ended.items() if parent not in pids)
            total += max(reaped_seconds - ended[os.getpid()], 0)
            self._seconds = max(self._seconds, total)
            return self._seconds, self._unseen_seconds, sum(self._seconds_of_ranks.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notice the processes that begin or exit between two readings."""
        self._is_watching = True
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            yield
        finally:
            self._is_watching = False

    def _read_for_session(self) -> tuple[float, float, float]:
        """Read the sensors, and put off the next extra reading by what this one has cost."""
        with self._lock:
            self._find_members()
        began_seconds, readings = time.thread_time(), self.read()
        share = _SHARE_OF_CORE_WITH_CHILDREN if self._has_children else _SHARE_OF_CORE
        self._next_early_at = time.monotonic() + (time.thread_time() - began_seconds) / share
        return readings

    def _watch(self) -> None:
        while self._is_watching:
            exits = self._exits.poll(_WATCH_SECONDS)
            with self._lock:
                # The second reading finds a member that was waited for during the first.
                for _ in range(2 if exits else 0):
                    self.read()
                self._stop_watching([descriptor for descriptor, _ in exits])
                self._find_members()
                for process in self._without_heir():
                    self._read_member(process)
        with self._lock:
            self._stop_watching(list(self._watched))

    def _without_heir(self) -> set[psutil.Process]:
        """Return the working members whose time will pass to no process of the job."""
        heirs = {os.getpid(), *(process.pid for process in self._members)}
        return {
            process
            for process, member in self._members.items()
            if member.is_ignored_by_parent or member.parent not in heirs
            if process.pid not in self._seconds_of_ranks and process not in self._search.daemons
        }

    def _find_members(self) -> None:
        for process in self._search.new_members({process.pid for process in self._members}):
            with suppress(psutil.Error):
                parent = process.ppid()
                self._members[process] = _Member(parent, discards_childrens_time(parent))
            self._has_children |= process.pid not in self._seconds_of_ranks
            # Linux before 5.3 cannot tell of an exit, and nor can a Python that was built there.
            with suppress(OSError, AttributeError):
                if self._is_watching and len(self._watched) < _MOST_WATCHED_EXITS:
                    self._watched.add(descriptor := os.pidfd_open(process.pid))
                    self._exits.register(descriptor, select.EPOLLIN)

    def _stop_watching(self, descriptors: list[int]) -> None:
        for descriptor in descriptors:
            self._watched.remove(descriptor)
            self._exits.unregister(descriptor)
            os.close(descriptor)

    def _seconds_of(self, process: psutil.Process) -> float:
        member, ended_seconds = self._members[process], self._seconds_of_ended_children[process.pid]
        return member.own_seconds + max(member.children_seconds, ended_seconds)

    def _read_member(self, process: psutil.Process) -> bool:
        """Bring a member's times up to date. Return False if it has gone."""
        member = self._members[process]
        with suppress(psutil.Error), process.oneshot():
            times, member.parent = process.cpu_times(), process.ppid()
            member.own_seconds = times.user + times.system
            member.children_seconds = times.children_user + times.children_system
            if process.pid in self._seconds_of_ranks:
                self._seconds_of_ranks[process.pid] = member.own_seconds
            return True
        return False
