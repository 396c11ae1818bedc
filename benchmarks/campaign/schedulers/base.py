"""The interface of a scheduler, and helpers for running a scheduler's commands."""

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
# Environment variables with these prefixes are removed: they could hide the campaign's jobs.
_FILTER_VARIABLES = ("SQUEUE_", "SCANCEL_")


class Refused(Exception):
    """The error for a scheduler command that failed or timed out, and may succeed later."""


class Scheduler(Protocol):
    """The constants and functions that the module of each batch system provides."""

    #: The text that starts a directive in a job script, such as "#SBATCH".
    PREFIX: str
    #: The shell expression that expands to the job's id inside its script.
    ID_VARIABLE: str
    #: The most jobs that may be queued at the same time. `site.window` may lower the limit.
    MAX_QUEUED: int
    LONGEST_POLL_SECONDS: float
    #: Directives that keep a job alive when it loses a node other than its first.
    SURVIVE_LOST_NODE: tuple[str, ...]
    #: Directives that request a CPU frequency, with {} in place of the value in kHz.
    SET_KILOHERTZ: tuple[str, ...]
    #: Whether the scheduler deletes a job whose dependency was deleted unrun, or is unknown to it.
    DELETES_DEPENDANTS: bool

    def directives(self, label: str, nodes: int, site: Site) -> list[str]:
        """Return the directives that request exclusive nodes, no automatic rerun, and a log file.

        The directives do not include `PREFIX`. The log is named without its directory, whose name
        may contain a pattern such as LSF's %J.
        """

    def submit(self, attempt: Attempt, after_id: str | None, site: Site) -> str:
        """Submit an attempt's script, and return the scheduler's id for the job.

        The job starts once the job `after_id` has ended, whether or not that succeeded.
        """

    def poll(self, attempts: Sequence[Attempt]) -> dict[str, tuple[str, str]]:
        """Return the job id and the state of each attempt that is still in the queue, by its label.

        The state is "queued" or "running". An attempt may have no id yet, if its submitter died.
        """

    def cancel(self, attempts: Sequence[Attempt]) -> None: ...

    def energy_joules(self, attempts: Sequence[Attempt]) -> dict[str, float | None]:
        """Return the energy that the scheduler recorded for each finished job, by job id.

        A job for which it recorded none has None, or is missing from the result.
        """


def call(*command: str, cwd: Path | None = None, script: str = "", harmless: str = "") -> str:
    """Run a scheduler command with `script` as its standard input, and return its output.

    Raise `InputError` if the command is not installed, and otherwise fail as `run_command` does.
    """
    if not shutil.which(command[0]):
        raise InputError(f"{command[0]} was not found; run this on a login node")
    return run_command(command, _COMMAND_SECONDS, cwd, script, harmless)


def run_command(
    command: Sequence[str],
    seconds: float,
    cwd: Path | None = None,
    script: str = "",
    harmless: str = "",
) -> str:
    """Return the output of a scheduler command, run without the user's default filters.

    Raise `Refused` if the command takes over `seconds` or fails, and `InputError` if it cannot be
    started. A failure is ignored if every line of its error message matches the regular expression
    `harmless`.
    """
    filters = dict.fromkeys(name for name in os.environ if name.startswith(_FILTER_VARIABLES))
    try:
        done = run(command, filters, seconds, script, cwd=cwd, dies_with_parent=False)
    except subprocess.TimeoutExpired:
        raise Refused(f"{command[0]} did not respond in {seconds} s") from None
    error_lines = [line for line in (done.stderr or done.stdout).splitlines() if line.strip()]
    is_harmless = harmless and error_lines and all(re.search(harmless, e) for e in error_lines)
    if done.returncode and not is_harmless:
        raise Refused(f"{command[0]}: {output_tail(done.stderr or done.stdout)}")
    return done.stdout


def id_in(answer: str, pattern: str) -> str:
    """Extract the job id from a submit command's output, as the first group of `pattern`.

    Raise `Refused` if the pattern does not match.
    """
    if not (match := re.search(pattern, answer, re.MULTILINE)):
        raise Refused(f"there is no job id in the scheduler's answer {answer.strip()!r}")
    return match[1]


def id_batches(attempts: Sequence[Attempt]) -> Iterator[list[str]]:
    """Yield the attempts' job ids in lists that are short enough for one command line.

    An attempt without an id is skipped.
    """
    ids = [attempt.scheduler_id for attempt in attempts if attempt.scheduler_id]
    return (ids[start : start + _IDS_PER_CALL] for start in range(0, len(ids), _IDS_PER_CALL))


def clock(seconds: int) -> str:
    """Format a number of seconds as HH:MM:SS."""
    return f"{seconds // 3600:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"
