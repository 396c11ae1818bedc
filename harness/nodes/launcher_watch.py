"""Watching a measured command's processes for launchers that can use hosts which are not metered.

Only the processes on this node are watched, and they are polled, so a very brief one may be missed.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from solvemeter.harness.launch.allocation import batch_hosts
from solvemeter.harness.launch.reach import SUBMITTERS, hosts_in_reach, is_launcher
from solvemeter.harness.meters.job_cpu import ProcessFinder
from solvemeter.harness.spool.events import ReachedOutside

_POLL_SECONDS = 0.1
# Submitting a job takes only a moment, so on a login node a young command is polled more often.
_POLLS_PER_AGE = 100
# The interval is at least this long for each of the command's processes, which limits the cost.
_SECONDS_PER_PROCESS, _MAX_POLL_SECONDS = 0.003, 1.0


@contextmanager
def watching_launchers(
    command: Sequence[str],
    variable: str,
    is_metered: Callable[[str], bool],
    record: Callable[[ReachedOutside], object],
) -> Iterator[None]:
    """Record the launchers that `command` starts during the block, if they reach unmetered hosts.

    The command's processes are those with the environment variable `variable`, and their
    descendants. Each kind of launcher is recorded once.
    """
    watch, has_ended = _Watch(variable, is_metered, record), threading.Event()
    # A launcher's own tasks rarely start another, and they may need every core.
    least_seconds = _MAX_POLL_SECONDS if is_launcher(Path(command[0]).name) else 0
    if least_seconds:
        watch.judge(command, os.environ, Path())
    is_login_node = not batch_hosts() and any(map(shutil.which, SUBMITTERS))

    def poll() -> None:
        began, seconds = time.monotonic(), 0.0
        while not has_ended.wait(min(seconds, _MAX_POLL_SECONDS)):
            by_age = (time.monotonic() - began) / _POLLS_PER_AGE if is_login_node else _POLL_SECONDS
            by_cost = _SECONDS_PER_PROCESS * max(watch.look(), 1)
            seconds = max(min(by_age, _POLL_SECONDS), by_cost, least_seconds)

    watch.look()
    (thread := threading.Thread(target=poll, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


class _Watch:
    """The living processes of a command, and the launchers that have been found among them."""

    def __init__(
        self,
        variable: str,
        is_metered: Callable[[str], bool],
        record: Callable[[ReachedOutside], object],
    ) -> None:
        self._finder, self._is_metered, self._record = (
            ProcessFinder(variable, ()),
            is_metered,
            record,
        )
        # Whether each process has been judged as a launcher.
        self._is_judged: dict[int, bool] = {}
        self._recorded: set[tuple[str, bool]] = set()

    def look(self) -> int:
        """Judge the command's new launchers, and return the number of its processes."""
        for process in self._finder.new_members(set(self._is_judged)):
            self._is_judged[process.pid] = False
        # Every process is read again, since a script may replace itself with a launcher.
        for pid in list(self._is_judged):
            try:
                name = os.fsdecode(Path(f"/proc/{pid}/comm").read_bytes()).strip()
            except OSError:
                del self._is_judged[pid]
                continue
            if is_launcher(name) and not self._is_judged[pid]:
                with suppress(psutil.Error, OSError):
                    self._is_judged[pid] = self._judge_process(psutil.Process(pid), name)
        return len(self._is_judged)

    def judge(self, command: Sequence[str], variables: Mapping[str, str], folder: Path) -> None:
        """Record a launcher's command if it may use a host that is not metered."""
        name, hosts = Path(command[0]).name, hosts_in_reach(command, variables, folder)
        unmetered = [host for host in dict.fromkeys(hosts or ()) if not self._is_metered(host)]
        if (hosts is None or unmetered) and (name, hosts is None) not in self._recorded:
            self._recorded.add((name, hosts is None))
            self._record(ReachedOutside(name, unmetered))

    def _judge_process(self, process: psutil.Process, name: str) -> bool:
        """Judge a launcher's process. Return False if it has no command line yet, or no more."""
        words = process.cmdline()
        # An interpreter precedes a script, and Linux cuts a process's name to 15 characters.
        start = next((i for i, word in enumerate(words[:3]) if Path(word).name.startswith(name)), 0)
        if words:
            self.judge([name, *words[start + 1 :]], process.environ(), Path(process.cwd()))
        return bool(words)
