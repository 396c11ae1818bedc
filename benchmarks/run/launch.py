"""The entry points of a run, and the defaults and checks that come before any rank starts."""

import re
import sys

from msgspec.structs import replace

from solvemeter.benchmarks.run.outputs import reserving_outputs
from solvemeter.benchmarks.run.problem import (
    Problem,
    checkpointing_of,
    require_memory,
    size_for_memory,
)
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.benchmarks.run.supervisor import FinishedRun, Supervisor
from solvemeter.errors import JOB_FAILED, SUCCESS, InputError
from solvemeter.harness import machine
from solvemeter.harness.launch import library, processes
from solvemeter.harness.launch.launched import is_under_launcher
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.launch.signals import catching_signals
from solvemeter.harness.records.configuration import LaunchOptions, RunConfig
from solvemeter.harness.records.result import SolveResult
from solvemeter.harness.storage.run_file import read_saved_run
from solvemeter.solvers.resilience.disk import saved_shape

_MAX_STANDBY_RANKS = 8
_SLOW_THREADS_PER_CORE = 4
_PRINT_MEMORY = "import solvemeter.harness.machine as m; print('memory', m.total_memory_bytes())"
_PROBE_SECONDS = 120


def run(config: RunConfig, reporter: Reporter) -> int:
    """Carry out one measured solve, and return the exit code of `solvemeter run`.

    Under a launcher, this process takes part as one of its ranks. Otherwise it starts the ranks and
    supervises them.
    """
    if not is_under_launcher():
        saved, status, _ = _supervise(config, reporter)
        return SUCCESS if status == "passed" and not saved.problems else JOB_FAILED
    library.load_library()
    from solvemeter.benchmarks.run.rank import run_in_world

    return run_in_world(config, reporter)


def launch(config: RunConfig, reporter: Reporter) -> SolveResult:
    """Start the ranks for one measured solve, wait for them, and return the saved result.

    The output file is written even if the solve fails or the ranks die. Raises `StorageError` if a
    file could not be saved under its requested name.
    """
    saved = _supervise(config, reporter).saved
    saved.require_in_place()
    return read_saved_run(saved).solve


def _supervise(config: RunConfig, reporter: Reporter) -> FinishedRun:
    """Start the ranks under a supervisor, and return how the run finished.

    If a signal interrupts the run, save the result and then exit with 128 plus the signal's number.
    """
    problem = prepare_problem(config)
    config, plan = problem.config, problem.plan
    # A standby process replaces a dead rank in milliseconds, whereas spawning one takes a second.
    expected_deaths = max(sum(len(fault.ranks) for fault in problem.faults), plan.tolerance)
    ranks = plan.ranks + (min(expected_deaths, _MAX_STANDBY_RANKS) if config.kills else 0)
    job = Placement.from_options(config, ranks, config.threads, config.kills)
    if job.threads_per_core >= _SLOW_THREADS_PER_CORE:
        cores = sum(job.cores_by_host.values())
        threads = f" of {config.threads} threads" if config.threads > 1 else ""
        load = f"{ranks} rank{'s' * (ranks != 1)}{threads} on {cores} core{'s' * (cores != 1)}"
        reporter.note(f"starting {load}, which will be slow; use fewer ranks or threads")
    with catching_signals() as signals, reserving_outputs(config) as outputs:
        finished = Supervisor(problem, job, outputs, reporter, signals).run()
    reporter.finish(finished.saved)
    if finished.signal:
        sys.exit(128 + finished.signal)
    return finished


def default_compute_ranks(options: LaunchOptions, threads: int = 1) -> int:
    """Return the default number of compute ranks: one for every `threads` cores of the job's nodes.

    Spare ranks are added to these, so that a tolerance does not change the size of a local matrix.
    """
    cores = Placement.from_options(options, 1).cores_by_host.values()
    return sum(max(1, host_cores // threads) for host_cores in cores)


def size_for_memory_fraction(fraction: float, precision: str, options: LaunchOptions) -> int:
    """Return the order n of a matrix that fills this fraction of the memory of the job's nodes.

    All nodes are assumed to have as much memory as this one, or as the first if this is not one of
    them. From 768 on, n is rounded down to a multiple of 768.
    """
    job = Placement.from_options(options, 1)
    node_bytes = (
        machine.total_memory_bytes() if job.includes_this_host else _remote_memory(job, options)
    )
    return size_for_memory(fraction, node_bytes * len(job.cores_by_host), precision)


def _remote_memory(job: Placement, options: LaunchOptions) -> int:
    """Return the bytes of memory that a job has on its first host, by starting a process there."""
    host = next(iter(job.hosts))
    start = Launcher.from_options(options).plan(Placement(1, "agents", {host: 1}))
    command = [*start.command, *processes.PYTHON, "-c", _PRINT_MEMORY]
    output = processes.output_of(command, start.environment, _PROBE_SECONDS)
    if not (found := re.search(r"memory (\d+)", output)):
        cause = f"cannot find out how much memory {host} has: {processes.output_tail(output)}"
        raise InputError(f"{cause}; give the size as a number")
    return int(found[1])


def prepare_problem(config: RunConfig) -> Problem:
    """Fill in a configuration's size, grid and block size, check it, and return the problem.

    The completed copy is `problem.config`. Raises `InputError` if the settings are invalid, this
    node has too little memory for its ranks, or kill mode is requested of an MPI without ULFM. No
    rank is started.
    """
    library.load_library()
    if config.memory_share is not None:
        config = replace(
            config, size=size_for_memory_fraction(config.memory_share, config.precision, config)
        )
    cores = 1 if config.grid else default_compute_ranks(config, config.threads)
    problem = Problem.of(config, None, saved_shape(checkpointing_of(config)), cores)
    job = Placement.from_options(config, problem.plan.ranks)
    if job.includes_this_host:  # The ranks check the memory of their own nodes in any case.
        require_memory(problem, job.ranks_per_node)
    if config.kills:
        library.require_ulfm()
    return problem
