"""Starting mpiexec for a run, and following it to a recorded end."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue

from solvemeter.benchmarks.run import resources
from solvemeter.benchmarks.run.problem import RunConfig
from solvemeter.benchmarks.run.reporting import EventReporter, Reporter, parse_event
from solvemeter.benchmarks.run.result import record_crash
from solvemeter.harness import machine
from solvemeter.harness.launch import library as mpi
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.allocation import count_nodes
from solvemeter.solvers.distribution.plan import Plan, choose_grid
from solvemeter.solvers.errors import InputError

_POLL_SECONDS = 0.1
_EXIT_GRACE_SECONDS = 3
_MOST_STANDBY_RANKS = 8
_STACK_FRAME = re.compile(r"\[\S+\] \[ ?\d+\] ")


def launch(config: RunConfig, reporter: Reporter) -> None:
    """Afterwards the output exists, whatever became of the ranks. Raises `InputError`."""
    config, plan = settle(config)
    command = mpi.plan_launch(
        plan.ranks + _count_standby(config, plan), config.threads, config.kills
    )
    program = [*processes.SOLVEMETER, "rank", EventReporter.name, config.to_json()]
    # Killed ranks leave their temporary files behind; these go with the folder.
    with tempfile.TemporaryDirectory(prefix="solvemeter-", ignore_cleanup_errors=True) as scratch:
        environment = command.environment | ({"TMPDIR": scratch} if _is_local() else {})
        with processes.streaming([*command.command, *program], environment) as (mpiexec, lines):
            message = _follow(config, mpiexec, lines, reporter)
    if message is not None:
        status = "unrecoverable" if config.kills else "failed"
        record_crash(config, plan, status, f"the ranks ended without a result: {message}")
    reporter.finish(Path(config.output))


def default_grid(threads: int = 1) -> tuple[int, int]:
    """A compute rank for each core. Spares come on top, so that a tolerance changes no share."""
    return choose_grid("lu", max(1, machine.usable_cores() // threads) * count_nodes())


def size_for_share(share: float, precision: str) -> int:
    """The allocation's other nodes are taken to be like this one."""
    return resources.size_for_memory(share, machine.total_memory_bytes() * count_nodes(), precision)


def settle(config: RunConfig) -> tuple[RunConfig, Plan]:
    """Refuse what can be refused without starting a rank."""
    grid = config.grid or default_grid(config.threads)
    config = replace(config, grid=grid)
    if config.memory_share is not None:
        config = replace(config, size=size_for_share(config.memory_share, config.precision))
    ranks = config.ranks_on(grid)
    system = config.open_system()
    plan = config.plan(system.size, system.nrhs, ranks)
    resources.require_memory(plan, -(-ranks // count_nodes()))
    resources.require_outputs(config)
    config.schedule(plan)
    if config.kills:
        mpi.require_ulfm()
    return config, plan


def _count_standby(config: RunConfig, plan: Plan) -> int:
    """Waiting ranks take over in milliseconds, where spawning one takes a second."""
    scheduled = sum(len(fault.ranks) for fault in config.schedule(plan))
    return min(max(scheduled, plan.tolerance), _MOST_STANDBY_RANKS) if config.kills else 0


def _is_local() -> bool:
    return count_nodes() == 1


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
