"""A watchdog for the failures that MPI does not report.

These are a stopped process, a silent host, the end of the launcher, and a stalled recovery.
"""

import os
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
from mpi4py import MPI

from solvemeter.harness.launch.processes import status_of
from solvemeter.harness.machine import node_name
from solvemeter.harness.nodes.echo import EchoClient, EchoServer

LAUNCHER_ENDED = "the launcher ended, as it does when it is killed or a host is lost"
_TICK_SECONDS = 0.1
# These limits are fractions of the time-out. Their order ensures that a stopped process is killed
# before its silence or a deadline terminates the job.
_STOPPED_FRACTION, _SILENT_FRACTION = 0.5, 0.8
_echo = cache(EchoServer)


class Watchdog:
    """A thread in each process that terminates the job when it would otherwise hang.

    The watchdog calls `end_job` with the cause. If dead processes are replaced (`replaces_dead`),
    it kills a stopped process instead. It measures time by counting its own ticks, so suspending
    the whole job does no harm.
    """

    def __init__(
        self, timeout_seconds: float, end_job: Callable[[str], None], replaces_dead: bool
    ) -> None:
        self._timeout_seconds, self._end_job = timeout_seconds, end_job
        self._replaces_dead = replaces_dead
        self.notes: list[str] = []
        #: Returns the standby processes, whose death does not stall the solve.
        self.standby_processes: Callable[[], Collection[int]] = tuple
        self._neighbours: dict[int, psutil.Process | None] = {}
        self._caller = EchoClient({})
        self._open_deadlines = 0
        self._stopped_seconds = self._stalled_seconds = 0.0
        self._is_over = threading.Event()
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()

    def watch_processes(self, comm: MPI.Intracomm) -> None:
        """Start watching the other processes of `comm`, in place of any earlier ones.

        Collective. The processes form a ring, and each watches its successors up to the first
        living one.
        """
        here = _pid_namespace()
        places = comm.allgather((here, os.getpid()))
        following = [*range(comm.rank + 1, comm.size), *range(comm.rank)]
        neighbours = {i: _process(places[i][1]) for i in following if places[i][0] == here}
        addresses = comm.allgather(_echo().address) if len(neighbours) < len(following) else []
        caller = EchoClient({i: addresses[i] for i in following} if addresses else {})
        if addresses:
            caller.await_first_reply()
            # A host that fell silent before it had answered cannot pass the second barrier.
            comm.Barrier()
            comm.Barrier()
        # Switch last, so that if MPI stalls above, the old ring still shows the unhandled death.
        self._neighbours, self._caller = neighbours, caller

    @contextmanager
    def deadline(self) -> Iterator[None]:
        """Terminate the job if the `with` block lasts longer than the time-out.

        Use this around calls in which a fault of the MPI library could make a process wait for
        ever.
        """
        self._open_deadlines += 1
        try:
            yield
        finally:
            self._open_deadlines -= 1

    def stop(self) -> None:
        self._is_over.set()

    def _watch(self, launcher_pid: int) -> None:
        while not self._is_over.wait(_TICK_SECONDS):
            if os.getppid() != launcher_pid:
                self._end_job(LAUNCHER_ENDED)
            self._check_for_stopped_neighbour()
            self._check_for_silence()
            self._check_for_stall()

    def _check_for_stopped_neighbour(self) -> None:
        """Deal with the watched processes on this host that have been stopped for too long.

        They are killed if dead processes are replaced, and otherwise the job is terminated. Only
        the successors in the ring up to the first running one are checked, since that one checks
        the rest.
        """
        stopped = []
        for process in self._neighbours.values():
            if process and status_of(process) == psutil.STATUS_STOPPED:
                stopped.append(process)
            elif status_of(process):
                break
        self._stopped_seconds = self._stopped_seconds + _TICK_SECONDS if stopped else 0
        limit_seconds = _STOPPED_FRACTION * self._timeout_seconds
        for process in stopped if self._stopped_seconds >= limit_seconds else ():
            text = f"process {process.pid} on {node_name()} was stopped for {limit_seconds:g} s"
            if not self._replaces_dead:
                self._end_job(text)
            self.notes.append(f"{text}, and was then killed; the others may have waited for it")
            self._stopped_seconds = 0
            with suppress(psutil.Error):
                process.kill()

    def _check_for_silence(self) -> None:
        """Terminate the job if the ring's next process is on another host and silent too long."""
        caller, limit_seconds = self._caller, _SILENT_FRACTION * self._timeout_seconds
        caller.ping()
        is_silent = (caller.unanswered_pings - 1) * _TICK_SECONDS >= limit_seconds
        if is_silent and caller.process not in self._neighbours:
            self._end_job(f"{caller.host} was silent for {limit_seconds:g} s")

    def _check_for_stall(self) -> None:
        """Terminate the job if a `deadline` block or an unhandled death outlasts the time-out.

        A death is unhandled until `watch_processes` has formed a new ring. It counts only if dead
        processes are replaced, and not for a standby process.
        """
        standby = self.standby_processes()
        needed = (process for i, process in self._neighbours.items() if i not in standby)
        is_missing_here = not status_of(next(needed, psutil.Process()))
        is_missing = is_missing_here or self._caller.dead_processes.difference(standby)
        is_stalled = self._open_deadlines or (self._replaces_dead and is_missing)
        self._stalled_seconds = self._stalled_seconds + _TICK_SECONDS if is_stalled else 0
        if self._stalled_seconds > (seconds := self._timeout_seconds):
            self._end_job(f"a process died, and the others did not regroup in {seconds:g} s")


def _pid_namespace() -> tuple[str, str]:
    """Return the host name and the PID namespace, within which this process's id is unique.

    The host name is not enough, since containers may share one.
    """
    return socket.gethostname(), Path("/proc/self/ns/pid").resolve().name


def _process(pid: int) -> psutil.Process | None:
    with suppress(psutil.Error):
        return psutil.Process(pid)
    return None
