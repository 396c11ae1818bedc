"""A user's command and all that it starts, which a signal to us must end together."""

import os
import resource
import secrets
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import psutil

from solvemeter.harness.launch import processes

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Batch systems warn with these. A command may handle them, where its children would die.
_WARNING = (signal.SIGUSR1, signal.SIGUSR2)


def run_to_end(
    command: Sequence[str], environment: processes.Environment | None, keep_stdout_clear: bool
) -> tuple[int, resource.struct_rusage]:
    """Returns the exit code as a shell would. A signal ends the command, not the measurement."""
    family, stdout = _Family(), sys.stderr if keep_stdout_clear else None
    marked = {**(environment or {}), family.mark: "1"}
    was_signalled = False
    # One that we were started to ignore, as under nohup, stays ignored.
    handled = [each for each in (*_ENDING, *_WARNING) if signal.getsignal(each) != signal.SIG_IGN]
    received_while_starting: list[int] = []
    for number in handled:
        signal.signal(number, lambda number, _: received_while_starting.append(number))
    with processes.running(command, marked, stdout=stdout) as process:

        def pass_on(number: int, _: object) -> None:
            nonlocal was_signalled
            was_signalled = True
            if process.returncode is not None:
                return
            family.add(processes.descendants(process))
            if number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground():
                return  # The terminal has sent it to them all.
            others = family.living() if number in _ENDING else []
            _send(number, [process.pid, *(each.pid for each in others if each.pid != process.pid)])

        for number in handled:
            signal.signal(number, pass_on)
        for received in received_while_starting:
            pass_on(received, None)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = code = os.waitstatus_to_exitcode(status)
    if was_signalled:
        family.end()
    return code if code >= 0 else 128 - code, usage


class _Family:
    """Those that have lost their parent are known by a variable that they have inherited.

    A process group of their own would cut them off from the terminal.
    """

    def __init__(self) -> None:
        self.mark = f"SOLVEMETER_COMMAND_{secrets.token_hex(6)}"
        self._members: dict[psutil.Process, None] = {}

    def add(self, members: Iterable[psutil.Process]) -> None:
        self._members |= dict.fromkeys(members)

    def living(self) -> list[psutil.Process]:
        """Parents come first: a shell whose child died before it would start its next command."""
        self.add(self._marked())
        return [each for each in self._members if each.is_running() and processes.status_of(each)]

    def end(self) -> None:
        _send(signal.SIGTERM, [member.pid for member in self.living()])
        deadline = time.monotonic() + processes.GRACE_SECONDS
        while self.living() and time.monotonic() < deadline:
            time.sleep(0.02)
        processes.kill_all(self.living())

    def _marked(self) -> Iterator[psutil.Process]:
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if self.mark in process.environ():
                    yield process


def _send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _is_in_foreground() -> bool:
    with suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False
