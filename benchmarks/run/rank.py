"""The life of one MPI process of a run, from its checks to its exit code."""

import os
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from mpi4py import MPI
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from solvemeter.benchmarks.exit_codes import BAD_INPUT, JOB_FAILED, SUCCESS
from solvemeter.benchmarks.run import resources
from solvemeter.benchmarks.run.measured_solve import MeasuredSolve
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.benchmarks.run.result import record_crash
from solvemeter.errors import InputError
from solvemeter.harness import machine
from solvemeter.harness.launch import allocation, library, openmpi
from solvemeter.harness.storage.configuration import RunConfig
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.resilience.ulfm import join_parents


def run_rank(config: RunConfig, comm: MPI.Intracomm, reporter: Reporter) -> int:
    """Collective. Returns the exit code."""
    parents, abort = join_parents(), _Abort(config, comm, reporter)
    try:
        problem = Problem.of(config) if parents else _prepare(config, comm)
        abort.config, abort.plan = problem.config, problem.plan
        with threadpool_limits(config.threads, "blas"):
            solve = MeasuredSolve(problem, parents or comm, reporter, abort.stall, bool(parents))
            exit_code = SUCCESS if solve.run() else JOB_FAILED
    except InputError as error:
        if allocation.launched_rank() == 0:
            reporter.refuse(str(error))
        return BAD_INPUT
    except Exception as error:
        abort.crash(error)
    if solve.team.has_lost_process:
        solve.team.run_collective(lambda everyone: None)  # An exit must not cut off the report.
        _exit_now(exit_code)  # MPI_Finalize can hang after a death.
    return exit_code


def _prepare(config: RunConfig, comm: MPI.Intracomm) -> Problem:
    """Settle what was left open. Raises the same `InputError` on every rank."""
    if MPI.COMM_WORLD.size == 1 < (launched := allocation.launched_ranks() or 1):
        raise InputError(
            f"the launcher started {launched} processes that cannot see each other; use the "
            f"launcher of the MPI that Python loads ({library.vendor()}), or srun --mpi=pmix"
        )
    config = replace(config, output=comm.bcast(config.output))  # The default depends on the time.
    ranks_here = comm.allgather(machine.node_name()).count(machine.node_name())
    if config.memory_share is not None and config.size is None:
        job_bytes = comm.size * comm.allreduce(machine.total_memory_bytes() // ranks_here, MPI.MIN)
        size = resources.size_for_memory(config.memory_share, job_bytes, config.precision)
        config = replace(config, size=size)

    def check_here() -> Problem:
        if config.kills:
            library.require_ulfm()
            openmpi.require_ulfm_options()
        problem = Problem.of(config, comm.size)
        problem.method.require_library()
        resources.require_memory(problem, ranks_here)
        if comm.rank == 0:
            resources.require_outputs(config)
        return problem

    return collectively(comm, check_here)


class _Abort:
    """An error on one rank ends the whole job, with one message and a record."""

    def __init__(self, config: RunConfig, comm: MPI.Intracomm, reporter: Reporter) -> None:
        self.config, self.comm, self.rank, self.reporter = config, comm, comm.rank, reporter
        self.plan: Plan | None = None

    def crash(self, error: Exception) -> NoReturn:
        if os.environ.get("SOLVEMETER_TRACEBACK"):
            traceback.print_exception(error)
        if self.config.kills and isinstance(error, MPI.Exception):
            self._end("unrecoverable", f"a process died outside the protected solve ({error})")
        self._end("failed", f"rank {self.rank} stopped: {type(error).__name__}: {error}")

    def stall(self) -> NoReturn:
        seconds = self.config.recovery_timeout_seconds
        error = f"a process died, and the others did not regroup in {seconds:g} s"
        self._end("unrecoverable", error)

    def _end(self, status: str, error: str) -> NoReturn:
        # If many ranks fail alike, the first ends the job before the others speak.
        time.sleep(0.5 * min(self.rank, 4))
        try:
            record_crash(self.config, self.plan, status, error)
            self.reporter.finish(Path(self.config.output))
        except OSError:
            print(f"solvemeter: {error}", file=sys.stderr, flush=True)
        with suppress(MPI.Exception):
            self.comm.Abort(JOB_FAILED)
        _exit_now(JOB_FAILED)


def _exit_now(exit_code: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)
