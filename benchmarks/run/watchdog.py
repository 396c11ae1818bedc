"""What MPI misses: a stopped process, a silent host, a lost launcher, a stalled recovery."""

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
from solvemeter.harness.nodes.echo import Caller, Echo

LAUNCHER_ENDED = "the launcher ended, as it does when it is killed or a host is lost"
_TICK_SECONDS = 0.1
# Shares of the time-out. A stopped process is dead before its silence or a deadline ends the job.
_STOPPED_SHARE, _SILENT_SHARE = 0.5, 0.8


class Watchdog:
    """A thread in each process. It counts its own ticks, so a job may be suspended as a whole.

    It calls `end_job` with the cause. But where the dead are replaced, it kills a stopped process.
    """

    def __init__(
        self, timeout_seconds: float, end_job: Callable[[str], None], replaces_dead: bool
    ) -> None:
        self._timeout_seconds, self._end_job = timeout_seconds, end_job
        self._replaces_dead = replaces_dead
        self.notes: list[str] = []
        #: The processes that the solve does not need, and so does not miss.
        self.standby_processes: Callable[[], Collection[int]] = tuple
        self._neighbours: dict[int, psutil.Process | None] = {}
        self._caller = Caller({})
        self._open_deadlines = 0
        self._stopped_seconds = self._troubled_seconds = 0.0
        self._is_over = threading.Event()
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()

    def learn_processes(self, comm: MPI.Intracomm) -> None:
        """Collective. Each watches those that follow it, in a ring, up to the first that lives."""
        here = _process_space()
        places = comm.allgather((here, os.getpid()))
        following = [*range(comm.rank + 1, comm.size), *range(comm.rank)]
        neighbours = {i: _process(places[i][1]) for i in following if places[i][0] == here}
        addresses = comm.allgather(_echo().address) if len(neighbours) < len(following) else []
        caller = Caller({i: addresses[i] for i in following} if addresses else {})
        if addresses:
            caller.await_first_answer()
            # A host that fell silent before it had answered cannot pass the second barrier.
            comm.Barrier()
            comm.Barrier()
        # Only now, so that the death that led here is still missed if MPI stalls above.
        self._neighbours, self._caller = neighbours, caller

    @contextmanager
    def deadline(self) -> Iterator[None]:
        """For a stretch in which a fault of the MPI library could leave it waiting for ever."""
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
        """Up to the first that runs, which watches the rest."""
        stopped = []
        for process in self._neighbours.values():
            if process and status_of(process) == psutil.STATUS_STOPPED:
                stopped.append(process)
            elif status_of(process):
                break
        self._stopped_seconds = self._stopped_seconds + _TICK_SECONDS if stopped else 0
        limit_seconds = _STOPPED_SHARE * self._timeout_seconds
        for process in stopped if self._stopped_seconds >= limit_seconds else ():
            text = f"process {process.pid} on {node_name()} was stopped for {limit_seconds:g} s"
            if not self._replaces_dead:
                self._end_job(text)
            self.notes.append(f"{text}, and was then killed; the others may have waited for it")
            self._stopped_seconds = 0
            with suppress(psutil.Error):
                process.kill()

    def _check_for_silence(self) -> None:
        caller, limit_seconds = self._caller, _SILENT_SHARE * self._timeout_seconds
        caller.call()
        is_silent = (caller.unanswered_calls - 1) * _TICK_SECONDS >= limit_seconds
        if is_silent and caller.process not in self._neighbours:
            self._end_job(f"{caller.host} was silent for {limit_seconds:g} s")

    def _check_for_stall(self) -> None:
        """Trouble is an open deadline, or a death that the others have not regrouped after."""
        standby = self.standby_processes()
        needed = (process for i, process in self._neighbours.items() if i not in standby)
        is_missing_here = not status_of(next(needed, psutil.Process()))
        is_missing = is_missing_here or self._caller.dead_processes.difference(standby)
        is_troubled = self._open_deadlines or (self._replaces_dead and is_missing)
        self._troubled_seconds = self._troubled_seconds + _TICK_SECONDS if is_troubled else 0
        if self._troubled_seconds > (seconds := self._timeout_seconds):
            self._end_job(f"a process died, and the others did not regroup in {seconds:g} s")


_echo = cache(Echo)


def _process_space() -> tuple[str, str]:
    """Within it, a process id means one process. Containers may share a host name."""
    return socket.gethostname(), Path("/proc/self/ns/pid").resolve().name


def _process(pid: int) -> psutil.Process | None:
    with suppress(psutil.Error):
        return psutil.Process(pid)
    return None
