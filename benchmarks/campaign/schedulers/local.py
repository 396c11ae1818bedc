"""This machine, one job at a time. A job holds a lock while it lives, and outlasts a submitter."""

import fcntl
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from solvemeter.benchmarks.campaign.attempt import LOCAL_TIMEOUT_MARK, LOG, SCRIPT, Attempt
from solvemeter.benchmarks.campaign.site import Site
from solvemeter.locks import try_lock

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
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The outer shell returns at once, so that the job is no child of the submitter.
        detach = 'bash -c "$1" job "$2" >&2 & echo $!'
        command = ["bash", "-c", detach, "start", _SUPERVISOR, str(site.wall_time)]
        pid = subprocess.check_output(
            command,
            cwd=attempt.folder,
            stdin=subprocess.DEVNULL,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
            text=True,
        )
        lock.write(pid)
    return pid.strip()


def poll(attempts: Sequence[Attempt]) -> dict[str, tuple[str, str]]:
    return {a.label: (a.read(_LOCK) or "0", "running") for a in filter(_is_alive, attempts)}


def cancel(attempts: Sequence[Attempt]) -> None:
    for attempt in filter(_is_alive, attempts):
        with suppress(psutil.Error, ValueError):
            supervisor = psutil.Process(int(attempt.read(_LOCK)))
            if attempt.folder.samefile(supervisor.cwd()):
                supervisor.children()[0].terminate()  # timeout passes it on, and then insists.
        deadline = time.monotonic() + 2 * _GRACE_SECONDS
        while _is_alive(attempt) and time.monotonic() < deadline:
            time.sleep(LONGEST_POLL_SECONDS)


def energy_joules(attempts: Sequence[Attempt]) -> dict[str, float | None]:
    return {}


def _is_alive(attempt: Attempt) -> bool:
    with suppress(OSError), (attempt.folder / _LOCK).open() as lock:
        return not try_lock(lock, fcntl.LOCK_SH)
    return False
