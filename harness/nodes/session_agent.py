"""Sampling the node of a `Session` from a process of its own.

Compiled code may keep the interpreter's lock for hours, and no thread of its rank could sample
meanwhile. The agent appends to the spool itself, and in the end gives its rank what that lacks.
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
from solvemeter.harness.launch.signals import catching
from solvemeter.harness.meters.base import Search
from solvemeter.harness.meters.job_cpu import JobCpu, mark_descendants
from solvemeter.harness.nodes.sampling import NodeSampling
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.spool.journal import Journal
from solvemeter.harness.spool.overflow import Overflow
from solvemeter.harness.storage.output import Output

# The agent keeps none of the program's files open, and finds its modules where the program does.
_MAIN = f"""import os, sys
os.closerange(3, os.sysconf("SC_OPEN_MAX"))
sys.path += sys.argv[2:]
from {__name__} import main
main(sys.argv[1])"""
_ANSWER_SECONDS = 30
_STOP = b"!"


class SessionOrders(Struct, frozen=True):
    """What to sample. `ranks` has the ids of the node's ranks, the first of which starts the agent.

    The agent appends to the file `journal`, and keeps touching the file `heartbeat` if it has one.
    """

    output: Output
    options: MeasurementOptions
    gpus: str | None
    ranks: list[int]
    journal: str
    heartbeat: str | None


class SessionAgent:
    """A rank's end of its node's agent. Until that has been started, its methods do nothing."""

    def __init__(self) -> None:
        self._line: socket.socket | None = None
        self._journal = Journal(Path(os.devnull))

    def start(self, orders: SessionOrders, journal: Journal) -> bool:
        """Return True once the agent has its first samples, or False if it cannot be started."""
        text = json.dumps(msgspec.to_builtins(orders))
        command = [*processes.PYTHON, "-c", _MAIN, text, *map(str, sys.path)]
        self._journal, (self._line, other_end) = journal, socket.socketpair()
        self._line.settimeout(_ANSWER_SECONDS)
        _start_apart(command, other_end)
        return self._ask(b"")

    def stop(self) -> None:
        """Have the agent take its last samples, and end."""
        self._ask(_STOP)
        self._hang_up()

    def _ask(self, request: bytes) -> bool:
        """Put the lines of the agent's answer into the journal. Return whether it answered."""
        if line := self._line:
            try:
                line.sendall(request, socket.MSG_NOSIGNAL)
                with line.makefile() as answers:
                    self._journal.waiting += json.loads(answers.readline())
            except (OSError, ValueError):
                self._hang_up()
        return self._line is not None

    def _hang_up(self) -> None:
        line, self._line = self._line, None
        if line:
            line.close()


def _start_apart(command: list[str], line: socket.socket) -> None:
    """Start a command that reads `line`, so that a program's wait for its children cannot hang."""
    if processes.is_adopting_orphans():
        threading.Thread(target=run_hidden, args=(command, line.detach()), daemon=True).start()
        return
    # Slurm would count a hidden child's memory, which is the rank's, a second time.
    detached = ["sh", "-c", 'exec 3<&0; "$@" <&3 &', "agent", *command]
    streams: dict[str, Any] = {"stdin": line, "stdout": DEVNULL, "stderr": DEVNULL}
    with line, suppress(InputError):
        processes.run(detached, is_tied=False, start_new_session=True, **streams)


def run_session_agent(orders: SessionOrders, line: socket.socket) -> None:
    """Sample this node until the rank at the other end of `line` says to stop, or has died."""
    mark_descendants(os.getpid())  # The commands of meters are no work of the rank's.
    sampling, job_cpu = NodeSampling(orders.output.token), JobCpu(ranks=orders.ranks)
    journal = Journal(Path(orders.journal), Overflow(orders.output))

    def answer(lines: list[str]) -> None:
        line.settimeout(_ANSWER_SECONDS)
        line.sendall(f"{json.dumps(lines)}\n".encode())

    if not sampling.take_node():
        return
    with job_cpu.watching():
        sampling.start(Search(orders.options, orders.gpus, job_cpu=job_cpu.meter()), journal.write)
        answer([])
        is_awaited = _await_stop(orders, line)
        sampling.stop()
    if is_awaited:
        answer(journal.take_missing(journal.has_lines_elsewhere()))


def _await_stop(orders: SessionOrders, line: socket.socket) -> bool:
    """Give the heartbeat until the rank says to stop. Return False if it has died instead."""
    line.settimeout(locks.TOUCH_SECONDS)
    # A child that the rank has forked may keep the line open after its death.
    while psutil.pid_exists(orders.ranks[0]):
        with suppress(OSError):
            if orders.heartbeat:
                os.utime(orders.heartbeat)
        with suppress(TimeoutError):
            return line.recv(1) == _STOP
    return False


def main(orders: str) -> None:
    """Be the agent, with those orders in JSON, and with the rank at the standard input."""
    # A batch system signals all processes, and the rank may still want samples after that.
    with catching():
        run_session_agent(
            msgspec.convert(json.loads(orders), SessionOrders), socket.socket(fileno=0)
        )
