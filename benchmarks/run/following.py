"""Starting a run's ranks once, and following them until they end."""

import os
import subprocess
import sys
import tempfile
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

import psutil
from msgspec import convert

from solvemeter.benchmarks.run.reporting import EventReporter, Reporter, parse_event, rank_command
from solvemeter.benchmarks.run.tries import Briefing
from solvemeter.harness.launch import openmpi, processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.storage.configuration import RunConfig
from solvemeter.harness.storage.output import Kept

_POLL_SECONDS = 0.1
_EXIT_GRACE_SECONDS = 3


@dataclass
class Try:
    """How it went. `status` is what a rank said of its failure, if one could."""

    has_begun: bool = False
    has_loaded: bool = False
    died_in_start: bool = False
    kept: Kept | None = None
    crash: str | None = None
    refusal: str | None = None
    status: str | None = None
    error: str = ""


def try_once(
    config: RunConfig, launcher: Launcher, job: Placement, briefing: Briefing, reporter: Reporter
) -> Try:
    start = launcher.plan(job)
    command = [*start.command, *rank_command(EventReporter(), config, briefing)]
    environment = start.environment | (openmpi.LOG_STATES if job.ulfm else {})
    # Killed ranks leave their temporary files behind; these go with the folder.
    with tempfile.TemporaryDirectory(prefix="solvemeter-", ignore_cleanup_errors=True) as scratch:
        environment |= {} if job.hosts else {"TMPDIR": scratch}
        with processes.streaming(command, environment) as (mpiexec, lines):
            return _follow(mpiexec, lines, reporter)


def _follow(
    mpiexec: "subprocess.Popen[str]", lines: "SimpleQueue[str | None]", reporter: Reporter
) -> Try:
    attempt, other_output = Try(), deque[str](maxlen=50)
    family: list[psutil.Process] = []
    while (line := _next_line(mpiexec, lines)) is not None:
        if crash := openmpi.CRASH_LINE.search(line):
            attempt.crash = f"a rank crashed: {crash[1].lower()}"
        match parse_event(line):
            case ["progress", phase, fraction]:
                family = family or processes.descendants(mpiexec)
                attempt.has_begun = True
                attempt.has_loaded |= phase in ("encode", "solve")
                reporter.progress(phase, fraction)
            case ["finish", kept]:
                attempt.kept = convert(kept, Kept)
                with suppress(subprocess.TimeoutExpired):
                    mpiexec.wait(_EXIT_GRACE_SECONDS)
                return attempt
            case ["refuse", message]:
                attempt.refusal = message
                return attempt
            case ["fail", status, error]:
                attempt.status, attempt.error = status, error
                return attempt
            case _ if openmpi.DEATH_LINE.search(line) and not attempt.has_begun:
                attempt.died_in_start, attempt.error = True, "a process died while MPI was starting"
                return attempt
            case _ if not line.strip() or openmpi.STATE_LINE.search(line):
                pass
            case _ if os.environ.get("SOLVEMETER_TRACEBACK"):
                sys.stderr.write(line)
            case _:
                other_output.append(line)
    processes.kill_all(family)  # Open MPI leaves this host's ranks running when it loses another.
    output_end = processes.output_tail("".join(other_output))
    attempt.error = attempt.crash or f"the ranks ended without a result: {output_end}"
    return attempt


def _next_line(mpiexec: "subprocess.Popen[str]", lines: "SimpleQueue[str | None]") -> str | None:
    """None after the last. What the launcher started may hold its output open when it is gone."""
    while True:
        has_ended = mpiexec.poll() is not None
        try:
            return lines.get(timeout=_POLL_SECONDS)
        except Empty:
            if has_ended:
                return None
