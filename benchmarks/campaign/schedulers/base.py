"""The interface of a batch system."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from solvemeter.benchmarks.campaign.attempt import Attempt
from solvemeter.benchmarks.campaign.site import Site
from solvemeter.errors import InputError
from solvemeter.harness.launch.processes import output_tail, run

_COMMAND_SECONDS = 120
_IDS_PER_CALL = 200
# A user's own defaults would hide some of the campaign's jobs.
_FILTER_VARIABLES = ("SQUEUE_", "SCANCEL_")


class Refused(Exception):
    """The batch system said no, or did not answer. It may do better later."""


class Scheduler(Protocol):
    PREFIX: str
    #: Shell text that gives a job its own id.
    ID_VARIABLE: str
    #: How many jobs may be in the queue at once, if fewer than the site's window.
    MOST_QUEUED: int
    LONGEST_POLL_SECONDS: float
    #: Directives that keep a job alive when it loses a node other than its first.
    SURVIVE_LOST_NODE: tuple[str, ...]
    #: Directives that ask for a CPU frequency, with {} for it.
    SET_KILOHERTZ: tuple[str, ...]
    #: Whether it deletes a job that waits for one that was deleted unrun, or is forgotten.
    DELETES_DEPENDANTS: bool

    def directives(self, label: str, nodes: int, site: Site) -> list[str]:
        """Ask for whole nodes, no automatic rerun, and output into the attempt's log.

        The log is named without its folder, whose name may hold a pattern such as LSF's %J.
        """

    def submit(self, attempt: Attempt, after_id: str | None, site: Site) -> str:
        """Queue its script, to start once `after_id` has ended in any way. Returns its id."""

    def poll(self, attempts: Sequence[Attempt]) -> dict[str, tuple[str, str]]:
        """By label: the id, and "queued" or "running", of those still in the queue.

        An attempt may have no id yet, if its submitter died.
        """

    def cancel(self, attempts: Sequence[Attempt]) -> None: ...

    def energy_joules(self, attempts: Sequence[Attempt]) -> dict[str, float | None]:
        """By id: the batch system's own figure, for jobs that have ended."""


def call(*command: str, cwd: Path | None = None, script: str = "", harmless: str = "") -> str:
    """What a command prints. It may fail if each line of its error matches `harmless`."""
    filters = dict.fromkeys(name for name in os.environ if name.startswith(_FILTER_VARIABLES))
    if not shutil.which(command[0]):
        raise InputError(f"{command[0]} was not found; run this on a login node")
    try:
        done = run(command, filters, _COMMAND_SECONDS, script, cwd=cwd, is_tied=False)
    except subprocess.TimeoutExpired:
        raise Refused(f"{command[0]} gave no answer") from None
    error_lines = [line for line in (done.stderr or done.stdout).splitlines() if line.strip()]
    is_harmless = harmless and error_lines and all(re.search(harmless, e) for e in error_lines)
    if done.returncode and not is_harmless:
        raise Refused(f"{command[0]}: {output_tail(done.stderr or done.stdout)}")
    return done.stdout


def id_in(answer: str, pattern: str) -> str:
    if not (match := re.search(pattern, answer, re.MULTILINE)):
        raise Refused(f"there is no job id in the answer {answer.strip()!r}")
    return match[1]


def id_batches(attempts: Sequence[Attempt]) -> Iterator[list[str]]:
    ids = [attempt.scheduler_id for attempt in attempts if attempt.scheduler_id]
    return (ids[start : start + _IDS_PER_CALL] for start in range(0, len(ids), _IDS_PER_CALL))


def clock(seconds: int) -> str:
    return f"{seconds // 3600:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"
