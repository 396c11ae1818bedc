"""The CPU time of one job's processes on this node, from which its energy can be estimated."""

import math
import os
import select
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from solvemeter.harness.meters.base import Meter, Sensor

NAME = "job"
#: The sensors of the whole job's time, and of the part that a session's ranks used themselves.
SENSOR, RANKS_SENSOR = "cpu", "ranks"
# A process that is seen between fork and exec does not have its variables yet.
_SETTLING_SECONDS = 2.0
_LEAST_INTERVAL_SECONDS, _SAMPLES_PER_AGE = 0.1, 100
# A session's ranks tell their own time, and a reading takes time from them.
_SESSION_INTERVAL_SECONDS = 1.0
# Each takes a descriptor, of which a process may have only about 1,000.
_MOST_WATCHED_EXITS = 600
_WATCH_SECONDS, _TICK_SECONDS = 0.1, 0.01
_MARK_OFFSET = 2**40


def mark_descendants(rank: int) -> None:
    """Mark all that this process starts from now on as the work of the process `rank`.

    The mark is the limit on file locks. Linux ignores that limit, and unlike a variable it can be
    seen in a child that has only forked, or has cleared its environment.
    """
    with suppress(psutil.Error, OSError, ValueError):
        _, most = psutil.Process().rlimit(psutil.RLIMIT_LOCKS)
        psutil.Process().rlimit(psutil.RLIMIT_LOCKS, (_MARK_OFFSET + rank, most))


class _Times(NamedTuple):
    """A process's parent, its own CPU time, and that of the children for which it has waited."""

    parent: int
    own_seconds: float = 0
    children_seconds: float = 0


class JobCpu:
    """Adds up the CPU time of a job's processes, and of all their descendants.

    A command's processes have its `variable`. A session's are its `ranks`, and have their mark.

    A process's time passes to its parent when the parent waits for it. So a launcher's daemon that
    was started for the job, such as slurmstepd, counts as one of its processes. Where no process of
    the job waits for another, the time that this other had at the last reading is kept.
    """

    def __init__(self, variable: str = "", ranks: Collection[int] = ()) -> None:
        self.variable = variable
        self._seconds_of_ranks = dict.fromkeys(ranks, 0.0)
        self._reaped_seconds = self._seconds = 0.0
        self._members: dict[psutil.Process, _Times] = {}
        self._seconds_of_ended_children = defaultdict[int, float](float)
        self._first_seen: dict[int, float] = {}
        self._newest_pid, self._is_settled = b"", False
        self._exits, self._watched = select.epoll(), set[int]()
        self._lock, self._is_watching = threading.RLock(), False

    def add_reaped(self, seconds: float) -> None:
        """Count the CPU time of a member for which this process has waited itself."""
        self._reaped_seconds += seconds

    def meter(self) -> Meter:
        sensors = [Sensor(SENSOR, "CPU time"), Sensor(RANKS_SENSOR, "CPU time")]
        if self._seconds_of_ranks:
            return Meter(sensors, self.read, _SESSION_INTERVAL_SECONDS)
        return Meter(
            sensors[:1], lambda: self.read()[:1], _LEAST_INTERVAL_SECONDS, {}, _SAMPLES_PER_AGE
        )

    def read(self) -> tuple[float, float]:
        """Return the CPU seconds of the whole job so far, and those of a session's ranks."""
        with self._lock:
            reaped_seconds, ended = self._reaped_seconds, self._seconds_of_ended_children
            self._find_members()
            # Parents are read first, so that a child which ends meanwhile is not counted twice.
            gone = [process for process in self._members if not self._read_member(process)]
            for process in reversed(gone):
                ended[self._members[process].parent] += self._seconds_of(process)
                del self._members[process], ended[process.pid]
            pids = {process.pid for process in self._members}
            total = sum(map(self._seconds_of, self._members))
            total += sum(seconds for parent, seconds in ended.items() if parent not in pids)
            total += max(reaped_seconds - ended[os.getpid()], 0)
            self._seconds = max(self._seconds, total)
            return self._seconds, sum(self._seconds_of_ranks.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notice the processes that begin or exit between two readings."""
        self._is_watching = True
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            yield
        finally:
            self._is_watching = False

    def _watch(self) -> None:
        ranks = self._seconds_of_ranks
        while self._is_watching:
            # Most sessions start no process at all, and need not pay for a closer watch.
            is_quiet = ranks and len(self._members) <= len(ranks)
            is_quiet = is_quiet and self._seconds - sum(ranks.values()) < _TICK_SECONDS / 2
            exits = self._exits.poll(_SESSION_INTERVAL_SECONDS if is_quiet else _WATCH_SECONDS)
            with self._lock:
                # The second reading finds a member that was waited for during the first.
                for _ in range(2 if exits else 0):
                    self.read()
                self._stop_watching([descriptor for descriptor, _ in exits])
                self._find_members()
                # No member will inherit the time of one whose parent is outside the job.
                pids = {process.pid for process in self._members}
                for process, times in self._members.items():
                    if times.parent not in pids and process.pid not in ranks:
                        self._read_member(process)
        with self._lock:
            self._stop_watching(list(self._watched))

    def _stop_watching(self, descriptors: list[int]) -> None:
        for descriptor in descriptors:
            self._watched.remove(descriptor)
            self._exits.unregister(descriptor)
            os.close(descriptor)

    def _seconds_of(self, member: psutil.Process) -> float:
        _, own_seconds, children_seconds = self._members[member]
        return own_seconds + max(children_seconds, self._seconds_of_ended_children[member.pid])

    def _read_member(self, member: psutil.Process) -> bool:
        """Bring a member's times up to date. Return False if it has gone."""
        with suppress(psutil.Error), member.oneshot():
            times = member.cpu_times()
            own, children = times.user + times.system, times.children_user + times.children_system
            self._members[member] = _Times(member.ppid(), own, children)
            if member.pid in self._seconds_of_ranks:
                self._seconds_of_ranks[member.pid] = own
            return True
        return False

    def _find_members(self) -> None:
        newest_pid = Path("/proc/loadavg").read_bytes().split()[-1]
        if newest_pid == self._newest_pid and self._is_settled:
            return
        now, earlier = time.monotonic(), self._first_seen
        # Those that are there at the first reading have long had their variables.
        seen = now if earlier else -math.inf
        # Ids start again from 1 when they run out, and a parent must come before its children.
        oldest = min(self._seconds_of_ranks, default=0)
        pids = sorted(psutil.pids(), key=lambda pid: pid < oldest)
        self._first_seen = {pid: earlier.get(pid, seen) for pid in pids}
        known = {process.pid for process in self._members}
        self._newest_pid, self._is_settled = newest_pid, True
        for pid, first_seen in self._first_seen.items():
            if pid not in known and (not earlier or now - first_seen < _SETTLING_SECONDS):
                with suppress(psutil.Error, OSError):
                    if self._is_member(process := psutil.Process(pid), known):
                        self._add(process, known)
                self._is_settled &= pid in known or not earlier

    def _add(self, process: psutil.Process, known: set[int]) -> None:
        """Add a member, after its parent if that is a daemon which has just been started."""
        parent = process.ppid()
        is_daemon = parent not in known and self._first_seen.get(parent, -math.inf) > -math.inf
        for member in [psutil.Process(parent)] * is_daemon + [process]:
            self._members[member] = _Times(member.ppid())
            known.add(member.pid)
            # Linux before 5.3 cannot tell of an exit, and nor can a Python that was built there.
            with suppress(OSError, AttributeError):
                if self._is_watching and len(self._watched) < _MOST_WATCHED_EXITS:
                    self._watched.add(descriptor := os.pidfd_open(member.pid))
                    self._exits.register(descriptor, select.EPOLLIN)

    def _is_member(self, process: psutil.Process, members: set[int]) -> bool:
        if ranks := self._seconds_of_ranks:
            if process.pid in ranks or process.ppid() in members:
                return process.pid in ranks or process.pid != os.getpid()
            return process.rlimit(psutil.RLIMIT_LOCKS)[0] - _MARK_OFFSET in ranks
        variables = process.environ()
        if self.variable not in variables and process.ppid() not in members:
            return False
        # Nodes that share a kernel see each other's processes.
        if node := os.environ.get("SOLVEMETER_NODE"):
            return variables.get("SOLVEMETER_NODE", node) == node
        return Path(f"/proc/{process.pid}/ns/uts").samefile("/proc/self/ns/uts")
