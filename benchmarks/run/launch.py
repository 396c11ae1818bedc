"""Starting a run: what is settled before any rank exists."""

import sys

from msgspec.structs import replace

from solvemeter.benchmarks.run.outputs import claiming_outputs
from solvemeter.benchmarks.run.problem import Problem, require_memory, size_for_memory
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.benchmarks.run.supervisor import Ending, Supervisor
from solvemeter.errors import JOB_FAILED, SUCCESS
from solvemeter.harness import machine
from solvemeter.harness.launch import library
from solvemeter.harness.launch.launched import is_under_launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.launch.signals import catching
from solvemeter.harness.records.configuration import LaunchOptions, RunConfig
from solvemeter.harness.records.result import SolveResult
from solvemeter.harness.storage.run_file import read_kept
from solvemeter.solvers.distribution.plan import choose_grid

_MOST_STANDBY_RANKS = 8
_FAR_MORE_THREADS_PER_CORE = 4


def run(config: RunConfig, reporter: Reporter) -> int:
    """On the ranks that a launcher gave, or on ranks started here. Returns the exit code."""
    if not is_under_launcher():
        kept, status, _ = _supervise(config, reporter)
        return SUCCESS if status == "passed" and not kept.problems else JOB_FAILED
    library.load_library()
    from solvemeter.benchmarks.run.rank import run_in_world

    return run_in_world(config, reporter)


def launch(config: RunConfig, reporter: Reporter) -> SolveResult:
    """The output exists whatever became of the ranks, or else it raises `StorageError`."""
    kept = _supervise(config, reporter).kept
    kept.require_in_place()
    return read_kept(kept).solve


def _supervise(config: RunConfig, reporter: Reporter) -> Ending:
    """Run the solve. If a signal interrupts it, exit as the signal would, once it is saved."""
    problem = settle(config)
    config, plan = problem.config, problem.plan
    # Standby ranks take over in milliseconds, where spawning one takes a second.
    victims = max(sum(len(fault.ranks) for fault in problem.faults), plan.tolerance)
    ranks = plan.ranks + (min(victims, _MOST_STANDBY_RANKS) if config.kills else 0)
    job = Placement.asked_by(config, ranks, config.threads, config.kills)
    if job.threads_per_core >= _FAR_MORE_THREADS_PER_CORE:
        crowd = f"{ranks} ranks, where the cores number {sum(job.cores_by_host.values())}"
        reporter.note(f"starting {crowd}; so many more ranks than cores will be slow")
    with catching() as signals, claiming_outputs(config) as outputs:
        ending = Supervisor(problem, job, outputs, reporter, signals).run()
    reporter.finish(ending.kept)
    if ending.signal:
        sys.exit(128 + ending.signal)
    return ending


def default_grid(options: LaunchOptions, threads: int = 1) -> tuple[int, int]:
    """A compute rank for each core. Spares come on top, so that a tolerance changes no share."""
    cores = Placement.asked_by(options, 1).cores_by_host.values()
    return choose_grid(sum(max(1, of_host // threads) for of_host in cores))


def size_for_share(share: float, precision: str, options: LaunchOptions) -> int:
    """The allocation's other nodes are taken to be like this one."""
    nodes = len(Placement.asked_by(options, 1).cores_by_host)
    return size_for_memory(share, machine.total_memory_bytes() * nodes, precision)


def settle(config: RunConfig) -> Problem:
    """Refuse what can be refused without starting a rank."""
    library.load_library()
    if config.memory_share is not None:
        config = replace(config, size=size_for_share(config.memory_share, config.precision, config))
    problem = Problem.of(replace(config, grid=config.grid or default_grid(config, config.threads)))
    require_memory(problem, Placement.asked_by(config, problem.plan.ranks).ranks_per_node)
    if config.kills:
        library.require_ulfm()
    return problem
