"""The meter for the CPU time of one job's processes on this node, from which energy is estimated.

A process that belongs to the job is called a member here.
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

NAME = "job"
#: The three sensors: the job's total CPU time, the time that processes may have used between their
#: last reading and their exit, and the time of a session's ranks without their children.
SENSOR, UNSEEN_SENSOR, RANKS_SENSOR = "cpu", "unseen", "ranks"
# A reading takes about 0.2 ms for each process, during which a rank may lose its core. So the
# interval is this long for each process, within these fractions of the job's age.
_MIN_INTERVAL_SECONDS, _AGE_FRACTIONS = 0.1, (0.01, 0.1)
# A session is read less often: its ranks record their own CPU time, and each reading slows them.
_SESSION_INTERVAL_SECONDS = 1.0
# The fraction of a core that the extra readings at a session's phase changes may use.
_CORE_FRACTION, _CORE_FRACTION_WITH_CHILDREN = 0.002, 0.02
_WATCH_SECONDS = 0.1
# Watching for an exit takes a file descriptor, and a process may have only about 1,000.
_MAX_WATCHED_EXITS = 600
# A new process is checked again for this long, as it lacks its environment between fork and exec.
_SETTLING_SECONDS = 2.0
_MARK_OFFSET = 2**40


def mark_descendants(first_rank: int) -> None:
    """Tag this process and its future descendants, so that their CPU time counts for a session.

    `first_rank` is the process id of the session's first rank on this node. The tag is the soft
    limit on file locks. Linux ignores that limit, and unlike an environment variable it is visible
    in a child that has only forked or has cleared its environment.
    """
    with suppress(psutil.Error, OSError, ValueError):
        _, hard_limit = psutil.Process().rlimit(psutil.RLIMIT_LOCKS)
        psutil.Process().rlimit(psutil.RLIMIT_LOCKS, (_mark(first_rank, hard_limit), hard_limit))


@dataclass
class _Member:
    """The last CPU times read from one of the job's processes.

    `children_seconds` covers the children that the process has waited for. `is_reaped_here` says
    that the measuring process waited for it, whichever `parent` it had when it was last read.
    """

    parent: int
    parent_ignores_sigchld: bool
    own_seconds: float = 0
    children_seconds: float = 0
    is_reaped_here: bool = False


class JobCpu:
    """A running total of the CPU time that a measured command or a session uses on this node.

    A command's processes are identified by the environment variable `variable`, and a session's by
    the process ids in `ranks`. Linux adds an exited process's time to the parent that waits for it.
    If no process of the job waits for it, its last reading is kept.
    """

    def __init__(self, variable: str = "", ranks: Sequence[int] = ()) -> None:
        self.variable, self._finder = variable, ProcessFinder(variable, ranks)
        self._seconds_of_ranks = dict.fromkeys(ranks, 0.0)
        self._reaped_seconds = self._seconds = self._unseen_seconds = self._next_early_at = 0.0
        self._members: dict[psutil.Process, _Member] = {}
        self._seconds_of_exited_children = defaultdict[int, float](float)
        self._exits, self._watched = select.epoll(), set[int]()
        self._lock, self._is_watching, self._has_children = threading.RLock(), False, False
        self._needs_watching = True

    def reap(self, pid: int) -> int:
        """Reap a child of this process, add its CPU time to the job's, and return its wait status.

        The child may be an orphan that this process adopted after the last reading.
        """
        with suppress(psutil.Error, KeyError):
            self._members[psutil.Process(pid)].is_reaped_here = True
        _, status, usage = os.wait4(pid, 0)
        self._reaped_seconds += usage.ru_utime + usage.ru_stime
        return status

    def meter(self) -> Meter:
        """Return a `Meter` through which the sampler reads the job's CPU time."""
        sensors = [Sensor(name, "CPU time") for name in (SENSOR, UNSEEN_SENSOR, RANKS_SENSOR)]
        if not self._seconds_of_ranks:
            return Meter(
                sensors[:2],
                lambda: self.read()[:2],
                _MIN_INTERVAL_SECONDS,
                interval_at_age=self._interval_at_age,
            )
        return Meter(
            sensors,
            self._read_for_session,
            _SESSION_INTERVAL_SECONDS,
            can_read_early=lambda: time.monotonic() > self._next_early_at,
        )

    def read(self) -> tuple[float, float, float]:
        """Read the job's processes, and return three running totals of CPU seconds.

        They are the job's time, the time that exited processes may have used after their last
        reading, and the time of a session's ranks without their children.
        """
        with self._lock:
            reaped_seconds, exited = self._reaped_seconds, self._seconds_of_exited_children
            self._find_members()
            unaccounted = self._unaccounted_members()
            # Parents are read first, so that a child that exits meanwhile is not counted twice.
            gone = [process for process in self._members if not self._read_member(process)]
            for process in reversed(gone):
                member = self._members[process]
                reaper = os.getpid() if member.is_reaped_here else member.parent
                exited[reaper] += self._seconds_of(process)
                del self._members[process], exited[process.pid]
                self._unseen_seconds += _WATCH_SECONDS * (process in unaccounted)
            self._needs_watching |= bool(gone or unaccounted)
            self._seconds = max(self._seconds, self._total_seconds(reaped_seconds))
            return self._seconds, self._unseen_seconds, sum(self._seconds_of_ranks.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Track the job's processes in a thread during the block, to catch short-lived ones.

        Without it, a process that starts and exits between two readings may be missed.
        """
        self._is_watching = True
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            yield
        finally:
            self._is_watching = False

    def _interval_at_age(self, seconds: float) -> float:
        least, most = (seconds * fraction for fraction in _AGE_FRACTIONS)
        return max(min(_MIN_INTERVAL_SECONDS * len(self._members), most), least)

    def _total_seconds(self, reaped_seconds: float) -> float:
        """Return the CPU time of the live members and of all exited ones, counting each once.

        `reaped_seconds` is the time of the children that this process has waited for. An exited
        child's time that its last known parent did not inherit is looked for in the ancestors,
        because a subreaper among them may have adopted that child.
        """
        exited, total = self._seconds_of_exited_children.copy(), 0.0
        for process, member in reversed(self._members.items()):
            total += member.own_seconds + member.children_seconds
            not_inherited = max(exited.pop(process.pid, 0) - member.children_seconds, 0)
            if not_inherited and _ignores_sigchld(process.pid):
                total += not_inherited
            else:
                exited[member.parent] += not_inherited
        return total + max(reaped_seconds, exited.pop(os.getpid(), 0)) + sum(exited.values())

    def _read_for_session(self) -> tuple[float, float, float]:
        """Return the totals of `read`, and set when a phase change may next trigger a reading.

        The wait grows with this reading's CPU time, so that such readings use only a set fraction
        of a core.
        """
        with self._lock:
            self._find_members()
        began_seconds, readings = time.thread_time(), self.read()
        fraction = _CORE_FRACTION_WITH_CHILDREN if self._has_children else _CORE_FRACTION
        self._next_early_at = time.monotonic() + (time.thread_time() - began_seconds) / fraction
        return readings

    def _watch(self) -> None:
        while self._is_watching:
            exits = self._exits.poll(_WATCH_SECONDS)
            # Each check takes a rank's core, so it ends here if there is nothing to do.
            if not (exits or self._needs_watching or self._finder.may_find_more()):
                continue
            with self._lock:
                # A second reading accounts for a process that was reaped during the first.
                for _ in range(2 if exits else 0):
                    self.read()
                self._stop_watching([descriptor for descriptor, _ in exits])
                self._find_members()
                for process in (unaccounted := self._unaccounted_members()):
                    self._read_member(process)
                self._needs_watching = bool(unaccounted)
        with self._lock:
            self._stop_watching(list(self._watched))

    def _unaccounted_members(self) -> set[psutil.Process]:
        """Return the job's processes whose CPU time no parent in the job will inherit on exit.

        A session's ranks and the launcher's daemons are excluded.
        """
        job_pids = {os.getpid(), *(process.pid for process in self._members)}
        return {
            process
            for process, member in self._members.items()
            if member.parent_ignores_sigchld or member.parent not in job_pids
            if process.pid not in self._seconds_of_ranks and process not in self._finder.daemons
        }

    def _find_members(self) -> None:
        for process in self._finder.new_members({process.pid for process in self._members}):
            with suppress(psutil.Error):
                parent = process.ppid()
                self._members[process] = _Member(parent, _ignores_sigchld(parent))
            self._has_children |= process.pid not in self._seconds_of_ranks
            # pidfd_open is missing before Linux 5.3, and in a Python that was built there.
            with suppress(OSError, AttributeError):
                if self._is_watching and len(self._watched) < _MAX_WATCHED_EXITS:
                    self._watched.add(descriptor := os.pidfd_open(process.pid))
                    self._exits.register(descriptor, select.EPOLLIN)

    def _stop_watching(self, descriptors: list[int]) -> None:
        for descriptor in descriptors:
            self._watched.remove(descriptor)
            self._exits.unregister(descriptor)
            os.close(descriptor)

    def _seconds_of(self, process: psutil.Process) -> float:
        member, exited_seconds = (
            self._members[process],
            self._seconds_of_exited_children[process.pid],
        )
        return member.own_seconds + max(member.children_seconds, exited_seconds)

    def _read_member(self, process: psutil.Process) -> bool:
        """Update the stored CPU times of one process. Return False if the process is gone."""
        member = self._members[process]
        with suppress(psutil.Error), process.oneshot():
            times, parent = process.cpu_times(), process.ppid()
            # Linux shows a parent of 0 while a process is being reaped. Taking that for an orphan
            # would count its time twice, since the real parent inherits that time.
            if member.parent and not parent:
                return False
            member.parent = parent
            member.own_seconds = times.user + times.system
            member.children_seconds = times.children_user + times.children_system
            if process.pid in self._seconds_of_ranks:
                self._seconds_of_ranks[process.pid] = member.own_seconds
            return True
        return False


class ProcessFinder:
    """A scanner that finds the processes of one job, and their descendants, on this node.

    A measured command's processes are recognised by the environment variable `variable`. A
    session's processes are the process ids in `ranks`, and those tagged by `mark_descendants`. A
    launcher's daemon that was started for the job, such as slurmstepd, also counts as a member.
    """

    def __init__(self, variable: str, ranks: Sequence[int]) -> None:
        self._variable, self._ranks = variable, ranks
        self._first_seen: dict[int, float] = {}
        self._newest_pid, self._is_settled = b"", False
        self.daemons: set[psutil.Process] = set()

    def may_find_more(self) -> bool:
        """Return whether any process has started since the last search, or is still in doubt."""
        return not self._is_settled or _newest_pid() != self._newest_pid

    def new_members(self, known: set[int]) -> Iterator[psutil.Process]:
        """Yield the job's processes that have not been found before, parents first.

        `known` holds the process ids found so far, and the new ones are added to it.
        """
        if not self.may_find_more():
            return
        newest_pid, now, earlier = _newest_pid(), time.monotonic(), self._first_seen
        # Processes that exist at the first search count as old, and are checked only once.
        seen = now if earlier else -math.inf
        # Process ids wrap around, and parents must be listed before their children.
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
        """Return the parent of a job's process, in a list, if it is a launcher's new daemon.

        The process id `parent` is taken for such a daemon, and added to `daemons`, if it started
        after the first search and is not among the job's process ids in `known`. Otherwise the list
        is empty.
        """
        if parent in known or self._first_seen.get(parent, -math.inf) == -math.inf:
            return []
        self.daemons.add(daemon := psutil.Process(parent))
        return [daemon]

    def _is_member(self, process: psutil.Process, members: set[int]) -> bool:
        if self._ranks:
            if process.pid in self._ranks:
                return True
            if process.ppid() in members:
                return process.pid != os.getpid()  # The session's agent is not part of the job.
            mark, hard_limit = process.rlimit(psutil.RLIMIT_LOCKS)
            return mark == _mark(self._ranks[0], hard_limit)
        variables = process.environ()
        if self._variable not in variables and process.ppid() not in members:
            return False
        # Nodes that share a kernel see each other's processes, so skip those of other nodes.
        if node := os.environ.get("SOLVEMETER_NODE"):
            return variables.get("SOLVEMETER_NODE", node) == node
        return Path(f"/proc/{process.pid}/ns/uts").samefile("/proc/self/ns/uts")


def _newest_pid() -> bytes:
    """Return the id that the kernel gave out last. This is called often, so it uses no buffer."""
    descriptor = os.open("/proc/loadavg", os.O_RDONLY)
    try:
        return os.read(descriptor, 256).split()[-1]
    finally:
        os.close(descriptor)


def _mark(first_rank: int, hard_limit: int) -> int:
    """Return the file-lock limit that tags a session. `hard_limit` is -1 if unlimited."""
    return (_MARK_OFFSET + first_rank) % hard_limit if hard_limit > 0 else _MARK_OFFSET + first_rank


def _ignores_sigchld(pid: int) -> bool:
    """Return whether a process ignores SIGCHLD, so that Linux discards its children's times."""
    ignored = int(field_of(f"/proc/{pid}/status", "SigIgn") or "0", 16)
    return bool(ignored >> (signal.SIGCHLD - 1) & 1)
