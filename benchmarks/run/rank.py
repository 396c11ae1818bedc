"""The life of one MPI process of a run, from MPI_Init to its exit code."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from mpi4py import MPI
from threadpoolctl import threadpool_limits

from solvemeter.benchmarks.exit_codes import BAD_INPUT, JOB_FAILED, SUCCESS
from solvemeter.benchmarks.run.measured_solve import MeasuredSolve
from solvemeter.benchmarks.run.preflight import Problem, prepare
from solvemeter.benchmarks.run.problem import RunConfig
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.benchmarks.run.result import record_crash
from solvemeter.harness.launch import library as mpi
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.errors import InputError
from solvemeter.solvers.resilience.ulfm import join_parents


@contextmanager
def started_mpi() -> Iterator[MPI.Intracomm]:
    MPI.Init_thread(MPI.THREAD_FUNNELED)
    try:
        yield MPI.COMM_WORLD
    finally:
        MPI.Finalize()


def run_rank(config: RunConfig, comm: MPI.Intracomm, reporter: Reporter) -> int:
    """Collective. Returns the exit code."""
    parents = join_parents()
    abort = _Abort(config, comm, reporter)
    try:
        if parents:
            problem = Problem.of(config, sys.maxsize)
        else:
            _require_one_job()
            with threadpool_limits(config.threads, "blas"):
                problem = prepare(config, comm)
    except InputError as error:
        if mpi.launched_rank() == 0:
            reporter.refuse(str(error))
        return BAD_INPUT
    except Exception as error:
        abort.crash(error)

    abort.config, abort.plan = problem.config, problem.plan
    try:
        with threadpool_limits(config.threads, "blas"):
            solve = MeasuredSolve(problem, parents or comm, reporter, abort.stall, bool(parents))
            exit_code = SUCCESS if solve.run() else JOB_FAILED
    except Exception as error:
        abort.crash(error)
    if solve.has_lost_process:
        solve.team.run_collective(lambda everyone: None)  # An exit must not cut off the report.
        _exit_now(exit_code)  # MPI_Finalize can hang after a death.
    return exit_code


def _require_one_job() -> None:
    launched = mpi.launched_ranks() or 1
    if MPI.COMM_WORLD.size == 1 < launched:
        raise InputError(
            f"the launcher started {launched} processes that cannot see each other; use the "
            f"launcher of the MPI that Python loads ({mpi.vendor()}), or srun --mpi=pmix"
        )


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
        self._end(
            "unrecoverable", f"a process died, and the others did not regroup in {seconds:g} s"
        )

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
