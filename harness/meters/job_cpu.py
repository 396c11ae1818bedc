"""The CPU time of one job's processes on this node, from which its energy can be estimated."""

import os
import resource
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from solvemeter.harness.meters.base import Meter, Search, Sensor

NAME, SENSOR = "job", "cpu"
# A process that is seen between fork and exec does not have its variables yet.
_SETTLING_SECONDS = 2.0
_LEAST_INTERVAL_SECONDS, _SAMPLES_PER_AGE = 0.1, 100


class JobCpu:
    """Adds up the processes that have the job's variable, and all of their descendants.

    A process's time passes to its parent when the parent waits for it. Where no member of the job
    does so, the time that it had at the last reading is kept.
    """

    def __init__(self, variable: str) -> None:
        self.variable = variable
        self._reaped_seconds = 0.0
        self._members: dict[psutil.Process, tuple[int, float]] = {}
        self._seconds_of_ended_children = defaultdict[int, float](float)
        self._strangers: dict[int, float] = {}
        self._seconds = 0.0

    def add_reaped(self, seconds: float) -> None:
        """Count the CPU time of a member for which this process has waited itself."""
        self._reaped_seconds += seconds

    def seconds(self) -> float:
        reaped_seconds, ended = self._reaped_seconds, self._seconds_of_ended_children
        self._find_members()
        living = {}
        # Parents are read first, so that a child which ends meanwhile is not counted twice.
        for process in self._members:
            with suppress(psutil.Error), process.oneshot():
                times = process.cpu_times()
                children = times.children_user + times.children_system
                living[process] = process.ppid(), times.user + times.system, children
        for process, (parent, seconds) in reversed(list(self._members.items())):
            if process in living:
                parent, own, children = living[process]
                self._members[process] = parent, own + max(children, ended[process.pid])
            else:
                ended[parent] += max(seconds, ended.pop(process.pid, 0))
                del self._members[process]
        pids = {os.getpid(), *(process.pid for process in self._members)}
        total = sum(seconds for _, seconds in self._members.values())
        total += sum(seconds for parent, seconds in ended.items() if parent not in pids)
        self._seconds = max(self._seconds, total + max(reaped_seconds, ended[os.getpid()]))
        return self._seconds

    def _find_members(self) -> None:
        now, known = time.monotonic(), {process.pid for process in self._members}
        # Those that are there at the first reading have long had their variables.
        seen = now if self._strangers else now - _SETTLING_SECONDS
        self._strangers = {pid: self._strangers.get(pid, seen) for pid in psutil.pids()}
        for pid, first_seen in self._strangers.items():
            if pid not in known and first_seen >= now - _SETTLING_SECONDS:
                with suppress(psutil.Error, OSError):
                    process = psutil.Process(pid)
                    if self._is_member(process, known):
                        self._members[process] = process.ppid(), 0.0
                        known.add(pid)

    def _is_member(self, process: psutil.Process, members: set[int]) -> bool:
        variables = process.environ()
        if self.variable not in variables and process.ppid() not in members:
            return False
        # Nodes that share a kernel see each other's processes.
        if node := os.environ.get("SOLVEMETER_NODE"):
            return variables.get("SOLVEMETER_NODE", node) == node
        return Path(f"/proc/{process.pid}/ns/uts").samefile("/proc/self/ns/uts")


def descendants_cpu_seconds() -> float:
    """Return the CPU time of this process's descendants: those that live, and those waited for."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = usage.ru_utime + usage.ru_stime
    # Looking for descendants reads all of /proc, which a rank that has no child is spared.
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        for descendant in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                seconds += sum(descendant.cpu_times()[:4])
    return seconds


def discover(search: Search) -> Meter:
    job = search.job_cpu
    assert job
    sensors = [Sensor(SENSOR, "CPU time")]
    return Meter(sensors, lambda: [job()], _LEAST_INTERVAL_SECONDS, {}, _SAMPLES_PER_AGE)
