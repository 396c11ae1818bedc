"""A scheduler that runs jobs on this machine, one at a time.

A job holds a lock for as long as it runs, and keeps running if its submitter exits.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from solvemeter.benchmarks.campaign.attempt import LOCAL_TIMEOUT_MARK, LOG, RESULT, SCRIPT, Attempt
from solvemeter.benchmarks.campaign.site import Site
from solvemeter.errors import HarnessError
from solvemeter.harness.launch import processes
from solvemeter.harness.spool.directory import read_spools
from solvemeter.locks import is_locked, is_on_this_host, lock_for_children

PREFIX, ID_VARIABLE, MAX_QUEUED, LONGEST_POLL_SECONDS = "#", "$PPID", 1, 0.1
SURVIVE_LOST_NODE: tuple[str, ...] = ()
SET_KILOHERTZ: tuple[str, ...] = ()
DELETES_DEPENDANTS = False
_LOCK = "lock"
_GRACE_SECONDS = 10
# This shell code enforces the wall time, which is its first argument, and logs a time-out.
_SUPERVISOR = f"""
timeout --kill-after {_GRACE_SECONDS} "$1" bash {SCRIPT}
case $? in 124|137) [ $SECONDS -lt "$1" ] || echo "{LOCAL_TIMEOUT_MARK}";; esac
"""


def directives(label: str, nodes: int, site: Site) -> list[str]:
    return [label]


def submit(attempt: Attempt, after_id: str | None, site: Site) -> str:
    with (attempt.folder / _LOCK).open("w") as lock, (attempt.folder / LOG).open("a") as log:
        lock_for_children(lock.fileno())
        # The outer shell exits immediately, so that the job is not a child of the submitter.
        detach = 'bash -c "$1" job "$2" >&2 & echo $!'
        command = ["bash", "-c", detach, "start", _SUPERVISOR, str(site.wall_time)]
        detached: dict[str, Any] = {
            "dies_with_parent": False,
            "start_new_session": True,
            "cwd": attempt.folder,
        }
        pid = processes.run(command, stderr=log, pass_fds=[lock.fileno()], **detached).stdout
        lock.write(pid)
    return pid.strip()


def poll(attempts: Sequence[Attempt]) -> dict[str, tuple[str, str]]:
    return {a.label: (a.read(_LOCK) or "0", "running") for a in filter(_is_alive, attempts)}


def cancel(attempts: Sequence[Attempt]) -> None:
    for attempt in filter(_is_alive, attempts):
        with suppress(psutil.Error, IndexError):
            if supervisor := _supervisor_of(attempt):
                # The child is `timeout`, which forwards the signal and later sends SIGKILL.
                supervisor.children()[0].terminate()
        deadline = time.monotonic() + 2 * _GRACE_SECONDS
        while _is_alive(attempt) and time.monotonic() < deadline:
            time.sleep(LONGEST_POLL_SECONDS)


def energy_joules(attempts: Sequence[Attempt]) -> dict[str, float | None]:
    return {}


def _is_alive(attempt: Attempt) -> bool:
    """Return whether an attempt's local job is still running.

    The job's lock is visible from other hosts too. For file systems that have no locks, its process
    is checked as well, and so is the heartbeat of a measurement on another host.
    """
    if is_locked(attempt.folder / _LOCK) or _supervisor_of(attempt):
        return True
    with suppress(HarnessError):
        spools = read_spools(attempt.folder / RESULT)
        return any(not is_on_this_host(each.header.owner) and each.is_alive() for each in spools)
    return False


def _supervisor_of(attempt: Attempt) -> psutil.Process | None:
    """Return the shell process that supervises an attempt's job, if it is running on this host."""
    with suppress(psutil.Error, ValueError, OSError):
        process = psutil.Process(int(attempt.read(_LOCK)))
        if _SUPERVISOR in process.cmdline() and attempt.folder.samefile(process.cwd()):
            return process
    return None
