"""The session agent, a separate process that samples the node of a `Session`.

A thread of the rank cannot do this reliably, because compiled code may hold the GIL for hours. The
agent appends to the spool itself. When it stops, it sends its rank any lines that the spool lacks.
"""

import json
import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import msgspec
import psutil
from msgspec import Struct

from solvemeter import locks
from solvemeter.errors import InputError
from solvemeter.harness.interception.library import run_hidden
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.signals import catching_signals
from solvemeter.harness.meters.base import DiscoverySettings
from solvemeter.harness.meters.job_cpu import JobCpu, mark_descendants
from solvemeter.harness.meters.sampler import DISCOVERY_SECONDS, READING_SECONDS
from solvemeter.harness.nodes.sampling import NodeSampling
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.spool.journal import Journal
from solvemeter.harness.spool.overflow import Overflow
from solvemeter.harness.storage.output import Output

# The agent's script closes the program's files, and adds the program's module search path.
_MAIN = f"""import os, sys
os.closerange(3, os.sysconf("SC_OPEN_MAX"))
sys.path += sys.argv[2:]
from {__name__} import main
main(sys.argv[1])"""
_ANSWER_SECONDS = 30 + DISCOVERY_SECONDS + READING_SECONDS
_STOP = b"!"


class SessionAgentSettings(Struct, frozen=True):
    """The settings that a rank passes to the agent that samples its node for a `Session`.

    `ranks` holds the process ids of the node's ranks, the first of which starts the agent. The
    agent appends to the file `journal`, and periodically touches the file `heartbeat` if one is
    given.
    """

    output: Output
    options: MeasurementOptions
    gpus: str | None
    ranks: list[int]
    journal: str
    heartbeat: str | None


class SessionAgent:
    """A rank's handle on the process that samples its node. Before `start`, `stop` does nothing."""

    def __init__(self) -> None:
        self._connection: socket.socket | None = None
        self._journal = Journal(Path(os.devnull))

    def start(self, settings: SessionAgentSettings, journal: Journal) -> bool:
        """Start the sampling agent, wait for its first samples, and return whether it is sampling.

        The result is False if the agent fails, or if another process already samples the node. The
        lines that the agent cannot write to the spool are queued in `journal` when it stops.
        """
        text = json.dumps(msgspec.to_builtins(settings))
        command = [*processes.PYTHON, "-c", _MAIN, text, *map(str, sys.path)]
        self._journal, (self._connection, other_end) = journal, socket.socketpair()
        self._connection.settimeout(_ANSWER_SECONDS)
        _start_detached(command, other_end)
        return self._request(b"")

    def stop(self) -> None:
        """Tell the sampling agent to take its last samples and exit, and wait for its reply.

        The reply holds the lines that the spool lacks, which are queued in the rank's journal.
        """
        self._request(_STOP)
        self._disconnect()

    def _request(self, request: bytes) -> bool:
        """Send the agent a request, and queue the lines of its reply in the journal.

        Return whether the agent replied.
        """
        if connection := self._connection:
            try:
                connection.sendall(request, socket.MSG_NOSIGNAL)
                with connection.makefile() as answers:
                    self._journal.waiting += json.loads(answers.readline())
            except (OSError, ValueError):
                self._disconnect()
        return self._connection is not None

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def _start_detached(command: list[str], connection: socket.socket) -> None:
    """Start a command with `connection` as its stdin, without making it a visible child.

    A program that waits for all of its children would otherwise hang.
    """
    if processes.is_adopting_orphans():
        threading.Thread(
            target=run_hidden, args=(command, connection.detach()), daemon=True
        ).start()
        return
    # Prefer a double fork: a hidden child shares the rank's memory, which Slurm would count twice.
    detached = ["sh", "-c", 'exec 3<&0; "$@" <&3 &', "agent", *command]
    streams: dict[str, Any] = {"stdin": connection, "stdout": DEVNULL, "stderr": DEVNULL}
    with connection, suppress(InputError):
        processes.run(detached, dies_with_parent=False, start_new_session=True, **streams)


def main(settings: str) -> None:
    """Run a session's sampling agent, given its settings as JSON and the rank's socket as stdin."""
    # A batch system signals all processes, and the rank may still want samples after that.
    with catching_signals():
        _run_session_agent(
            msgspec.convert(json.loads(settings), SessionAgentSettings), socket.socket(fileno=0)
        )


def _run_session_agent(settings: SessionAgentSettings, connection: socket.socket) -> None:
    """Sample this node until the rank at the other end of `connection` requests a stop or dies.

    Return immediately if another process is already sampling the node for this session.
    """
    mark_descendants(os.getpid())  # Keep meter commands out of the session's CPU time.
    sampling, job_cpu = NodeSampling(settings.output.token), JobCpu(ranks=settings.ranks)
    journal = Journal(Path(settings.journal), Overflow(settings.output))

    def answer(lines: list[str]) -> None:
        connection.settimeout(_ANSWER_SECONDS)
        connection.sendall(f"{json.dumps(lines)}\n".encode())

    if not sampling.take_node():
        return
    with job_cpu.watching():
        sampling.start(
            DiscoverySettings(settings.options, settings.gpus, job_cpu=job_cpu.meter()),
            journal.write,
            is_patient=True,
        )
        answer([])
        rank_is_waiting = _await_stop(settings, connection)
        sampling.stop()
    if rank_is_waiting:
        answer(journal.take_missing(journal.has_lines_elsewhere()))


def _await_stop(settings: SessionAgentSettings, connection: socket.socket) -> bool:
    """Touch the heartbeat file until the rank requests a stop. Return False if it dies instead."""
    connection.settimeout(locks.TOUCH_SECONDS)
    # A child that the rank has forked may keep the socket open after the rank's death.
    while psutil.pid_exists(settings.ranks[0]):
        with suppress(OSError):
            if settings.heartbeat:
                os.utime(settings.heartbeat)
        with suppress(TimeoutError):
            return connection.recv(1) == _STOP
    return False
