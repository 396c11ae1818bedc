"""Starting a run's ranks, and following them to a recorded end."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from solvemeter.benchmarks.exit_codes import JOB_FAILED, SUCCESS
from solvemeter.benchmarks.run import resources
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.benchmarks.run.reporting import EventReporter, Reporter, parse_event, rank_command
from solvemeter.benchmarks.run.result import record_crash
from solvemeter.errors import InputError
from solvemeter.harness import machine
from solvemeter.harness.launch import library, processes
from solvemeter.harness.launch.allocation import count_nodes, is_under_launcher
from solvemeter.harness.launch.launchers import plan_launch
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.storage.configuration import RunConfig
from solvemeter.harness.storage.result import SolveResult
from solvemeter.harness.storage.run_file import read_run
from solvemeter.solvers.distribution.plan import choose_grid

_POLL_SECONDS = 0.1
_EXIT_GRACE_SECONDS = 3
_MOST_STANDBY_RANKS = 8
_STACK_FRAME = re.compile(r"\[\S+\] \[ ?\d+\] ")


def run(config: RunConfig, reporter: Reporter) -> int:
    """On the ranks that a launcher gave, or on ranks started here. Returns the exit code."""
    if not is_under_launcher():
        return SUCCESS if launch(config, reporter).status == "passed" else JOB_FAILED
    with library.started_mpi() as world:
        from solvemeter.benchmarks.run.rank import run_rank

        return run_rank(config, world, reporter)


def launch(config: RunConfig, reporter: Reporter) -> SolveResult:
    """Afterwards the output exists, whatever became of the ranks. Raises `InputError`."""
    problem = settle(config)
    config, plan = problem.config, problem.plan
    # Standby ranks take over in milliseconds, where spawning one takes a second.
    victims = max(sum(len(fault.ranks) for fault in problem.faults), plan.tolerance)
    ranks = plan.ranks + (min(victims, _MOST_STANDBY_RANKS) if config.kills else 0)
    job = Placement(ranks, threads=config.threads, ulfm=config.kills)
    start = plan_launch(job).require_program()
    command = [*start.command, *rank_command(EventReporter(), config)]
    # Killed ranks leave their temporary files behind; these go with the folder.
    with tempfile.TemporaryDirectory(prefix="solvemeter-", ignore_cleanup_errors=True) as scratch:
        environment = start.environment | ({"TMPDIR": scratch} if job.nodes == 1 else {})
        with processes.streaming(command, environment) as (mpiexec, lines):
            failure = _follow(config, mpiexec, lines, reporter)
    if failure is not None:
        status = "unrecoverable" if config.kills else "failed"
        record_crash(config, plan, status, f"the ranks ended without a result: {failure}")
    reporter.finish(Path(config.output))
    return read_run(Path(config.output)).solve


def default_grid(threads: int = 1) -> tuple[int, int]:
    """A compute rank for each core. Spares come on top, so that a tolerance changes no share."""
    return choose_grid(max(1, machine.usable_cores() // threads) * count_nodes())


def size_for_share(share: float, precision: str) -> int:
    """The allocation's other nodes are taken to be like this one."""
    return resources.size_for_memory(share, machine.total_memory_bytes() * count_nodes(), precision)


def settle(config: RunConfig) -> Problem:
    """Refuse what can be refused without starting a rank."""
    if config.memory_share is not None:
        config = replace(config, size=size_for_share(config.memory_share, config.precision))
    problem = Problem.of(replace(config, grid=config.grid or default_grid(config.threads)))
    resources.require_memory(problem, Placement(problem.plan.ranks).ranks_per_node)
    resources.require_outputs(config)
    if config.kills:
        library.require_ulfm()
    return problem


def _follow(
    config: RunConfig,
    mpiexec: "subprocess.Popen[str]",
    lines: "SimpleQueue[str | None]",
    reporter: Reporter,
) -> str | None:
    """Relay the ranks' events. Returns what went wrong if they recorded nothing."""
    other_output: deque[str] = deque(maxlen=50)
    startup = _StartupWatch(mpiexec, config.recovery_timeout_seconds)
    while True:
        try:
            line = lines.get(timeout=_POLL_SECONDS)
        except Empty:
            if startup.has_stalled():
                return "one died while MPI was starting"
            line = "" if mpiexec.poll() is None else None
        if line is None:
            return processes.output_tail("".join(other_output))
        match parse_event(line):
            case ["progress", phase, fraction]:
                startup.is_over = True
                reporter.progress(phase, fraction)
            case ["finish"]:
                with suppress(subprocess.TimeoutExpired):
                    mpiexec.wait(_EXIT_GRACE_SECONDS)
                return None
            case ["refuse", message]:
                raise InputError(message)
            case _ if line.strip() and os.environ.get("SOLVEMETER_TRACEBACK"):
                sys.stderr.write(line)
            case _ if line.strip() and not _STACK_FRAME.match(line):
                other_output.append(line)


class _StartupWatch:
    """The ranks have a watchdog once they run. Until then, a death leaves the others waiting."""

    def __init__(self, mpiexec: "subprocess.Popen[str]", timeout_seconds: float) -> None:
        self._mpiexec, self._timeout_seconds = mpiexec, timeout_seconds
        self._most_processes, self._whole_at = 0, time.monotonic()
        self.is_over = False

    def has_stalled(self) -> bool:
        if self.is_over:
            return False
        count = len(processes.descendants(self._mpiexec, recursive=False))
        if count >= self._most_processes:
            self._most_processes, self._whole_at = count, time.monotonic()
        return time.monotonic() - self._whole_at > self._timeout_seconds
