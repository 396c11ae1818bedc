"""Finding the processes of one job on this node."""

import math
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from solvemeter.harness.machine import field_of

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
