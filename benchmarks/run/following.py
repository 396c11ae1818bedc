"""Following the output of a run's ranks until their attempt has ended."""

import math
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

import psutil

from solvemeter.benchmarks.run.reporting import Reporter, parse_event
from solvemeter.benchmarks.run.restarts import Attempt
from solvemeter.harness.launch import openmpi, processes
from solvemeter.harness.spool.folder import Spool

_POLL_SECONDS = 0.05
_EXIT_GRACE_SECONDS = 3


def follow(
    launcher: "subprocess.Popen[str]",
    lines: "SimpleQueue[str | None]",
    attempt: Attempt,
    spool: Spool,
    reporter: Reporter,
    may_wait: Callable[[], bool],
) -> None:
    """Fill in `attempt` from the launcher's lines. It stops as soon as `may_wait` returns False."""
    other_output, family = deque[str](maxlen=50), list[psutil.Process]()
    exit_deadline = math.inf

    def is_awaited() -> bool:
        return time.monotonic() < exit_deadline and may_wait()

    for line in _lines(launcher, lines, is_awaited):
        if crash := openmpi.CRASH_LINE.search(line):
            attempt.crash = f"a rank crashed: {crash[1].lower()}"
        match parse_event(line):
            case ["started"]:
                attempt.has_started_mpi, family = True, processes.descendants(launcher)
            case ["progress", phase, fraction]:
                attempt.has_begun = True
                attempt.has_loaded |= phase in ("encode", "solve")
                reporter.progress(phase, fraction)
            case ["spool", journal, missing]:
                spool.take_lines({journal: [missing]})
            case ["finish", problems]:
                attempt.problems = problems
                exit_deadline = min(exit_deadline, time.monotonic() + _EXIT_GRACE_SECONDS)
            case ["refuse", message]:
                attempt.refusal = message
                return
            case ["fail", status, error]:
                attempt.status, attempt.error = status, error
                return
            case _ if openmpi.DEATH_LINE.search(line) and not attempt.has_begun:
                attempt.failed_in_start = True
                attempt.error = "a process died while MPI was starting"
                return
            case _ if not line.strip() or openmpi.STATE_LINE.search(line):
                pass
            case _ if os.environ.get("SOLVEMETER_TRACEBACK"):
                sys.stderr.write(line)
            case _:
                other_output.append(line)
    if launcher.poll() is not None:
        processes.kill_all(family)  # Open MPI leaves this host's ranks when it loses another.
    output_end = processes.output_tail("".join(other_output))
    silent_end = f"the ranks ended without a result: {output_end}"
    attempt.error = attempt.error or attempt.crash or silent_end


def _lines(
    launcher: "subprocess.Popen[str]",
    lines: "SimpleQueue[str | None]",
    may_wait: Callable[[], bool],
) -> Iterator[str]:
    """Yield lines up to the last. What the launcher started may hold its output open after it."""
    while may_wait():
        has_ended = launcher.poll() is not None
        try:
            line = lines.get(timeout=_POLL_SECONDS)
        except Empty:
            if has_ended:
                return
            continue
        if line is None:
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(_EXIT_GRACE_SECONDS)
            return
        yield line
