"""The process tree of a measured command, which is signalled and terminated as a whole."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from solvemeter.harness.launch import processes
from solvemeter.harness.launch.signals import TERMINATING_SIGNALS

_POLL_SECONDS = 0.02


class ProcessTree:
    """A running command together with all of its descendants.

    Orphaned descendants are recognised by the environment variable `variable`. A separate process
    group is not used, because it would cut the processes off from the terminal. `reap` takes a
    process id, waits for that process and returns its wait status. It is called for the command,
    and for each orphan that this process has adopted.
    """

    def __init__(
        self, command: "subprocess.Popen[str]", variable: str, reap: Callable[[int], int]
    ) -> None:
        self._command, self._variable, self._reap_member = command, variable, reap
        self._members: dict[psutil.Process, None] = {}

    def forward_signal(self, number: signal.Signals) -> None:
        """Send a terminating signal to the whole tree, and any other to the command alone.

        Nothing is sent once the command has exited, or for SIGINT and SIGQUIT in the foreground of
        a terminal, which delivers them itself.
        """
        if self._command.returncode is not None:
            return
        self._members |= dict.fromkeys(processes.descendants(self._command))
        if number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground():
            return  # The terminal has already sent the signal to the whole process group.
        others = (
            [each.pid for each in self._live_processes()] if number in TERMINATING_SIGNALS else []
        )
        _send(number, dict.fromkeys([self._command.pid, *others]))

    def wait(self) -> int:
        """Wait for the command, and return its exit code, or 128 + N if signal N killed it.

        Other children that exit meanwhile are reaped too.
        """
        while (code := self._command.returncode) is None:
            self._reap(0)
        return code if code >= 0 else 128 - code

    def reap_orphans(self) -> None:
        """Reap the adopted descendants that have already exited, without blocking."""
        with suppress(ChildProcessError):
            while self._reap(os.WNOHANG):
                pass

    def terminate(self) -> None:
        """Send SIGTERM to the command's remaining processes, then SIGKILL after a grace period."""
        _send(signal.SIGTERM, [member.pid for member in self._live_processes()])
        deadline = time.monotonic() + processes.GRACE_SECONDS
        while self._live_processes() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        processes.kill_all(self._live_processes())

    def _reap(self, options: int) -> bool:
        """Reap one child that has exited, and return whether there was one.

        This blocks until a child exits, unless `options` is `os.WNOHANG`. Raises
        `ChildProcessError` if there are no children.
        """
        if not (child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | options)):
            return False
        is_command = child.si_pid == self._command.pid
        # A meter's command or the agents' launcher does not count towards the job's CPU time.
        if is_command or not processes.collect_if_own(child.si_pid):
            with suppress(ChildProcessError):
                status = self._reap_member(child.si_pid)
                if is_command:
                    self._command.returncode = os.waitstatus_to_exitcode(status)
        return True

    def _live_processes(self) -> list[psutil.Process]:
        """Return the processes of the tree that are still alive, parents first.

        Signals must go in this order, because a shell whose child died first would start its next
        command.
        """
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
