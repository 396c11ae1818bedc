"""The last resort when processes die: a recovery that stalls ends the job instead of hanging."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import psutil
from mpi4py import MPI

from solvemeter.harness.machine import node_name

_POLL_SECONDS = 0.25


class Watchdog:
    """Calls `on_timeout` from its own thread after `timeout_seconds` of unresolved trouble.

    Trouble is a stretch inside `deadline`, or the absence of a process of this node that MPI has
    not reported. `ignored` gives the processes that the solve does not need.
    """

    def __init__(
        self,
        timeout_seconds: float,
        on_timeout: Callable[[], None],
        ignored: Callable[[], Collection[int]],
    ) -> None:
        self._timeout_seconds = timeout_seconds
        self._on_timeout = on_timeout
        self._ignored = ignored
        self._neighbour_pids: dict[int, int] = {}
        self._open_deadlines = 0
        self._healthy_at = time.monotonic()
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def learn_processes(self, comm: MPI.Intracomm) -> None:
        """Collective."""
        processes = enumerate(comm.allgather((node_name(), os.getpid())))
        self._neighbour_pids = {i: pid for i, (node, pid) in processes if node == node_name()}

    @contextmanager
    def deadline(self) -> Iterator[None]:
        self._open_deadlines += 1
        try:
            yield
        finally:
            self._open_deadlines -= 1

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            needed = (pid for i, pid in self._neighbour_pids.items() if i not in self._ignored())
            if not self._open_deadlines and all(map(psutil.pid_exists, needed)):
                self._healthy_at = time.monotonic()
            elif time.monotonic() - self._healthy_at > self._timeout_seconds:
                self._on_timeout()
