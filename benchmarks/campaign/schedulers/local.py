"""This machine, one job at a time. A job holds a lock while it lives, and outlasts a submitter."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from solvemeter.benchmarks.campaign.attempt import LOCAL_TIMEOUT_MARK, LOG, SCRIPT, Attempt
from solvemeter.benchmarks.campaign.site import Site
from solvemeter.harness.launch import processes
from solvemeter.locks import is_locked, lock_for_children

PREFIX, ID_VARIABLE, MOST_QUEUED, LONGEST_POLL_SECONDS = "#", "$PPID", 1, 0.1
SURVIVE_LOST_NODE: tuple[str, ...] = ()
SET_KILOHERTZ: tuple[str, ...] = ()
DELETES_DEPENDANTS = False
_LOCK = "lock"
_GRACE_SECONDS = 10
_SUPERVISOR = f"""
timeout --kill-after {_GRACE_SECONDS} "$1" bash {SCRIPT}
case $? in 124|137) [ $SECONDS -lt "$1" ] || echo "{LOCAL_TIMEOUT_MARK}";; esac
"""


def directives(label: str, nodes: int, site: Site) -> list[str]:
    return [label]


def submit(attempt: Attempt, after_id: str | None, site: Site) -> str:
    with (attempt.folder / _LOCK).open("w") as lock, (attempt.folder / LOG).open("a") as log:
        lock_for_children(lock.fileno())
        # The outer shell returns at once, so that the job is no child of the submitter.
        detach = 'bash -c "$1" job "$2" >&2 & echo $!'
        command = ["bash", "-c", detach, "start", _SUPERVISOR, str(site.wall_time)]
        apart: dict[str, Any] = {"is_tied": False, "start_new_session": True, "cwd": attempt.folder}
        pid = processes.run(command, stderr=log, pass_fds=[lock.fileno()], **apart).stdout
        lock.write(pid)
    return pid.strip()


def poll(attempts: Sequence[Attempt]) -> dict[str, tuple[str, str]]:
    return {a.label: (a.read(_LOCK) or "0", "running") for a in filter(_is_alive, attempts)}


def cancel(attempts: Sequence[Attempt]) -> None:
    for attempt in filter(_is_alive, attempts):
        with suppress(psutil.Error, IndexError):
            if supervisor := _supervisor_of(attempt):
                supervisor.children()[0].terminate()  # timeout passes it on, and then insists.
        deadline = time.monotonic() + 2 * _GRACE_SECONDS
        while _is_alive(attempt) and time.monotonic() < deadline:
            time.sleep(LONGEST_POLL_SECONDS)


def energy_joules(attempts: Sequence[Attempt]) -> dict[str, float | None]:
    return {}


def _is_alive(attempt: Attempt) -> bool:
    """Return whether the job still runs.

    Its lock is seen from other hosts too, and its process also where there are no locks.
    """
    return is_locked(attempt.folder / _LOCK) or _supervisor_of(attempt) is not None


def _supervisor_of(attempt: Attempt) -> psutil.Process | None:
    with suppress(psutil.Error, ValueError, OSError):
        process = psutil.Process(int(attempt.read(_LOCK)))
        if _SUPERVISOR in process.cmdline() and attempt.folder.samefile(process.cwd()):
            return process
    return None
