"""The life of one MPI process of a run, from its checks to its exit code."""

import math
from contextlib import ExitStack

from mpi4py import MPI
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from solvemeter.benchmarks.exit_codes import BAD_INPUT, JOB_FAILED, SUCCESS
from solvemeter.benchmarks.run import resources
from solvemeter.benchmarks.run.abort import Abort, exit_now
from solvemeter.benchmarks.run.measured_solve import MeasuredSolve
from solvemeter.benchmarks.run.outputs import RunOutputs, claiming_outputs
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.benchmarks.run.tries import Briefing, new_logbook
from solvemeter.benchmarks.run.watchdog import Watchdog
from solvemeter.errors import InputError
from solvemeter.harness import machine
from solvemeter.harness.launch import library, openmpi
from solvemeter.harness.launch.allocation import available_hosts
from solvemeter.harness.launch.launched import launched_rank, launched_ranks
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.storage.configuration import RunConfig
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.resilience.ulfm import join_parents

_LEAST_START_SECONDS = 60


def run_in_world(config: RunConfig, reporter: Reporter, briefing: Briefing | None = None) -> int:
    """Start MPI, and run on all of its processes. Returns the exit code."""
    if config.kills:
        openmpi.avoid_fragile_collectives()
    end_seconds = math.ceil(config.recovery_timeout_seconds) if config.kills else 0
    with library.started_mpi(_start_seconds(config), end_seconds) as world:
        return run_rank(config, world, reporter, briefing)


def run_rank(
    config: RunConfig, comm: MPI.Intracomm, reporter: Reporter, briefing: Briefing | None = None
) -> int:
    """Collective. Under the user's own launcher there is no `briefing`. Returns the exit code."""
    parents, abort = join_parents(), Abort(config, comm, reporter, briefing)
    watchdog = Watchdog(config.recovery_timeout_seconds, abort.give_up, config.kills)
    solve, claims = None, ExitStack()
    try:
        if parents and briefing:
            problem, comm = Problem.of(config), parents
        else:
            with library.dying_after(_start_seconds(config)):
                watchdog.learn_processes(comm)
            problem, briefing = _prepare(config, comm, briefing, claims)
        abort.learn(problem, briefing)
        with threadpool_limits(config.threads, "blas"):
            solve = MeasuredSolve(problem, comm, reporter, watchdog, briefing, bool(parents))
            exit_code = SUCCESS if solve.run() else JOB_FAILED
        claims.close()
        if solve.team.has_lost_process:
            solve.team.run_collective(lambda everyone: None)  # An exit must not cut off the report.
            exit_now(exit_code)  # MPI_Finalize can hang after a death.
    except InputError as error:
        if launched_rank() == 0:
            reporter.refuse(str(error))
        abort.remove_logbook()
        return BAD_INPUT
    except Exception as error:
        abort.crash(error, is_starting=solve is None)
    finally:
        watchdog.stop()
        claims.close()
    return exit_code


def _start_seconds(config: RunConfig) -> int:
    """Some systems start slowly, so only a run that is meant to survive faults has a limit."""
    if not (config.kills or config.checkpoint_dir):
        return 0
    return max(_LEAST_START_SECONDS, math.ceil(config.recovery_timeout_seconds))


def _prepare(
    config: RunConfig, comm: MPI.Intracomm, briefing: Briefing | None, claims: ExitStack
) -> tuple[Problem, Briefing]:
    """Settle what was left open. Raises the same `InputError` on every rank."""
    if MPI.COMM_WORLD.size == 1 < (launched := launched_ranks() or 1):
        raise InputError(
            f"the launcher started {launched} processes that cannot see each other; use the "
            f"launcher of the MPI that Python loads ({library.vendor()}), or srun --mpi=pmix"
        )
    config = replace(config, output=comm.bcast(config.output))  # The default depends on the time.
    nodes = comm.allgather(machine.node_name())
    ranks_here = nodes.count(machine.node_name())
    if config.memory_share is not None and config.size is None:
        job_bytes = comm.size * comm.allreduce(machine.total_memory_bytes() // ranks_here, MPI.MIN)
        size = resources.size_for_memory(config.memory_share, job_bytes, config.precision)
        config = replace(config, size=size)

    def check_here() -> tuple[Problem, Briefing | None]:
        if config.kills:
            library.require_ulfm()
            openmpi.require_ulfm_options()
        problem = Problem.of(config, comm.size)
        problem.method.require_library()
        resources.require_memory(problem, ranks_here)
        if comm.rank > 0 or briefing:
            return problem, briefing
        return problem, _own_briefing(config, nodes, claims.enter_context(claiming_outputs(config)))

    problem, briefing = collectively(comm, check_here)
    return problem, comm.bcast(briefing)


def _own_briefing(config: RunConfig, nodes: list[str], outputs: RunOutputs) -> Briefing:
    hosts, asked = available_hosts(), {}
    if config.nodes and config.nodes != len(hosts):
        hosts = {}  # Which of them were meant is not known.
    if config.placement:
        on = hosts or dict.fromkeys(nodes, 1)
        job = Placement(len(nodes), config.placement, on, config.cores_per_node, config.threads)
        asked = job.ranks_by_host
    return Briefing(outputs, new_logbook(config, len(set(nodes))), False, tuple(hosts), asked)
