"""A user's command and all that it starts, which a signal to us must end together."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from solvemeter.harness.launch import processes
from solvemeter.harness.launch.signals import ENDING

_POLL_SECONDS = 0.02


class Family:
    """A running command. Descendants that have lost their parent are known by `variable`.

    A process group of their own would cut them off from the terminal. `on_reaped` gets the CPU
    seconds of the command, and of each orphan that this process has adopted.
    """

    def __init__(
        self, command: "subprocess.Popen[str]", variable: str, on_reaped: Callable[[float], None]
    ) -> None:
        self._command, self._variable, self._on_reaped = command, variable, on_reaped
        self._members: dict[psutil.Process, None] = {}

    def pass_on(self, number: signal.Signals) -> None:
        """Send a signal that ends a job to all of them, and any other to the command alone."""
        if self._command.returncode is not None:
            return
        self._members |= dict.fromkeys(processes.descendants(self._command))
        if number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground():
            return  # The terminal has sent it to them all.
        others = [each.pid for each in self._living()] if number in ENDING else []
        _send(number, dict.fromkeys([self._command.pid, *others]))

    def wait(self) -> int:
        """Wait for the command, and return its exit code as a shell would."""
        while (code := self._command.returncode) is None:
            self._reap(0)
        return code if code >= 0 else 128 - code

    def reap_orphans(self) -> None:
        with suppress(ChildProcessError):
            while self._reap(os.WNOHANG):
                pass

    def end(self) -> None:
        """Terminate what the command has left, and kill what is still there after a grace."""
        _send(signal.SIGTERM, [member.pid for member in self._living()])
        deadline = time.monotonic() + processes.GRACE_SECONDS
        while self._living() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        processes.kill_all(self._living())

    def _reap(self, options: int) -> bool:
        """Collect a child that has ended. Return False if none has."""
        if not (child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | options)):
            return False
        is_command = child.si_pid == self._command.pid
        # A meter's command or an agents' launcher is no part of the job.
        if is_command or not processes.collect_if_own(child.si_pid):
            with suppress(ChildProcessError):
                _, status, usage = os.wait4(child.si_pid, 0)
                self._on_reaped(usage.ru_utime + usage.ru_stime)
                if is_command:
                    self._command.returncode = os.waitstatus_to_exitcode(status)
        return True

    def _living(self) -> list[psutil.Process]:
        """Parents come first: a shell whose child died before it would start its next command."""
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if self._variable in process.environ():
                    self._members[process] = None
        return [each for each in self._members if each.is_running() and processes.status_of(each)]


def _send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _is_in_foreground() -> bool:
    with suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return False
