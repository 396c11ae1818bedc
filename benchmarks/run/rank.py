"""The main function of each MPI process in a run, from its checks to its exit code.

If one rank meets an error, it terminates the whole job with one message, after saving what has been
measured.
"""

import math
import os
import signal
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from mpi4py import MPI
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from solvemeter.benchmarks.run.launch_settings import LaunchSettings
from solvemeter.benchmarks.run.measured_solve import MeasuredSolve
from solvemeter.benchmarks.run.outputs import RunOutputs, reserving_outputs
from solvemeter.benchmarks.run.problem import (
    Problem,
    checkpointing_of,
    require_memory,
    size_for_memory,
)
from solvemeter.benchmarks.run.reporting import Reporter, tell_supervisor
from solvemeter.benchmarks.run.restarts import start_timeout_seconds
from solvemeter.benchmarks.run.watchdog import LAUNCHER_ENDED, Watchdog
from solvemeter.errors import BAD_INPUT, JOB_FAILED, SUCCESS, HarnessError, InputError
from solvemeter.harness import machine
from solvemeter.harness.assembly.saving import recording, save, save_cut_short
from solvemeter.harness.interception.library import interposer
from solvemeter.harness.launch import library, openmpi
from solvemeter.harness.launch.allocation import available_hosts
from solvemeter.harness.launch.launched import launched_rank, launched_ranks
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.nodes.limits import limits_applied
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.records.configuration import NO_LIMITS, RunConfig
from solvemeter.harness.records.result import INTERRUPTED
from solvemeter.harness.spool.directory import Spool
from solvemeter.harness.spool.events import Ended, Planned
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.own.finding import describe_error
from solvemeter.solvers.resilience.ulfm import is_process_failure, join_parents
from solvemeter.solvers.solving import shape_saved_for

_ABORT_SECONDS = 5


def run_in_world(
    config: RunConfig, reporter: Reporter, settings: LaunchSettings | None = None
) -> int:
    """Start MPI, run the measured solve on all of its processes, and return the exit code."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Python's handlers cannot run inside MPI.
    if config.kills:
        openmpi.avoid_fragile_collectives()
    finalize_seconds = math.ceil(config.recovery_timeout_seconds) if config.kills else 0
    with library.started_mpi(start_timeout_seconds(config), finalize_seconds) as world:
        return run_rank(config, world, reporter, settings)


def run_rank(
    config: RunConfig,
    comm: MPI.Intracomm,
    reporter: Reporter,
    settings: LaunchSettings | None = None,
) -> int:
    """Run this process's part of a measured solve on `comm`, and return the exit code.

    Collective. `settings` is None under the user's own launcher, where rank 0 reserves the outputs
    itself. Bad input is passed to `reporter` and returns an exit code, whereas an unexpected error
    aborts the whole MPI job. If a process died during the solve, the survivors exit without
    returning, because MPI_Finalize could hang.
    """
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    is_supervised = settings is not None and settings.is_supervised
    parents, abort = join_parents(), _Abort(config, comm, reporter, is_supervised)
    watchdog = Watchdog(config.recovery_timeout_seconds, abort.give_up, config.kills)
    solve, reservations = None, ExitStack()
    try:
        if parents and settings:
            problem, comm = Problem.of(config), parents
        else:
            with library.alarm_timeout(start_timeout_seconds(config)):
                watchdog.watch_processes(comm)
            if is_supervised and comm.rank == 0:
                tell_supervisor("started")
            problem, settings = _prepare(config, comm, settings, reservations, abort)
        # Lines that do not fit on a full disk go to the supervisor, which outlives the ranks.
        divert = partial(tell_supervisor, "spool") if is_supervised else None
        abort.spool = spool = abort.spool or Spool.of_rank(
            settings.spool, settings.is_guest, divert
        )
        with threadpool_limits(config.threads, "blas"):
            blas = machine.blas(problem.workload.is_external)
            recorder = Recorder(spool, problem.config, blas, abort.terminate, settings.attempt)
            reservations.callback(recorder.close)
            helpers = reporter, watchdog, settings, recorder
            solve = MeasuredSolve(problem, comm, *helpers, spawned=bool(parents))
            exit_code = SUCCESS if solve.run() else JOB_FAILED
        reservations.close()
        if solve.group.has_lost_process:
            # Wait for all, so that no exit cuts off the report.
            solve.group.run_collective(lambda everyone: None)
            _exit_now(exit_code)  # MPI_Finalize can hang after a death.
    except InputError as error:
        if launched_rank() == 0:
            reporter.refuse(str(error))
        if abort.spool and comm.rank == 0 and not abort.spool.is_guest:
            abort.spool.remove()
        return BAD_INPUT
    except KeyboardInterrupt:
        abort.end(INTERRUPTED, "the job was ended by SIGINT")
    except Exception as error:
        abort.crash(error, is_starting=solve is None)
    finally:
        watchdog.stop()
        reservations.close()
    return exit_code


class _Abort:
    """The ways in which one rank terminates the whole run, and gets its measurements saved.

    The caller sets `spool` as soon as the run has one.
    """

    def __init__(
        self, config: RunConfig, comm: MPI.Intracomm, reporter: Reporter, is_supervised: bool
    ) -> None:
        self._config, self._comm, self._rank, self._reporter = config, comm, comm.rank, reporter
        self._is_supervised = is_supervised
        self.spool: Spool | None = None

    def crash(self, error: Exception, is_starting: bool) -> NoReturn:
        """Terminate the run after an unexpected exception.

        In kill mode, an error that a process's death explains makes the run `unrecoverable` instead
        of `failed`. Before the process group exists (`is_starting`), a death can cut a collective
        short and so cause an error of any type.
        """
        if os.environ.get("SOLVEMETER_TRACEBACK"):
            traceback.print_exception(error)
        if self._config.kills and (
            isinstance(error, MPI.Exception)
            or (is_starting and is_process_failure(error, self._comm))
        ):
            self.end("unrecoverable", f"a process died outside the protected solve ({error})")
        self.end("failed", f"rank {self._rank} stopped: {describe_error(error)}")

    def give_up(self, cause: str) -> NoReturn:
        """Terminate the run for a cause that the watchdog found.

        The status is `unrecoverable`, except that the end of the user's own launcher outside kill
        mode counts as an interruption.
        """
        is_protected = self._is_supervised or self._config.kills
        is_from_outside = cause == LAUNCHER_ENDED and not is_protected
        self.end(INTERRUPTED if is_from_outside else "unrecoverable", cause)

    def terminate(self) -> None:
        """Save the run as interrupted when SIGTERM arrives, unless a supervisor will save it.

        This method does not terminate the process itself.
        """
        if not self._is_supervised:
            self._record(INTERRUPTED, "the job was ended by SIGTERM")

    def end(self, status: str, error: str) -> NoReturn:
        """Abort the MPI job, after saving the run with this status and error.

        Under a supervisor, they are sent to the supervisor, which saves the run.
        """
        try:
            if self._is_supervised:
                if self.spool:
                    self.spool.flush()
                tell_supervisor("fail", status, error)
            else:
                self._record(status, error)
        except (OSError, HarnessError):
            with suppress(OSError):
                print(f"solvemeter: {error}", file=sys.stderr, flush=True)
        with suppress(MPI.Exception), library.alarm_timeout(_ABORT_SECONDS):
            self._comm.Abort(JOB_FAILED)
        _exit_now(JOB_FAILED)

    def _record(self, status: str, error: str) -> None:
        if self.spool:
            ending = Ended(self.spool.now_seconds(), status, error)
            saved = save_cut_short(self.spool, ending, is_first=self._rank == 0)
        else:
            # Wait by rank, so that if many ranks fail together, the lowest records the error.
            time.sleep(0.5 * min(self._rank, 4))
            with recording(Path(self._config.output), self._config.force, self._config) as spool:
                spool.record(Ended(0, status, error))
                saved = save(spool)
        if saved:
            self._reporter.finish(saved)


def _exit_now(exit_code: int) -> NoReturn:
    """Flush the output and exit the process immediately, without finalising MPI."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    interposer().solvemeter_journal_exit()  # Otherwise a trace reports this rank as killed.
    os._exit(exit_code)


def _prepare(
    config: RunConfig,
    comm: MPI.Intracomm,
    settings: LaunchSettings | None,
    reservations: ExitStack,
    abort: _Abort,
) -> tuple[Problem, LaunchSettings]:
    """Complete and check the configuration, and return the problem and the launch settings.

    Collective. Without `settings`, rank 0 reserves the outputs, and the first rank of each node
    applies any power limits. Bad input raises the same `InputError` on every rank.
    """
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
        size = size_for_memory(config.memory_share, job_bytes, config.precision)
        config = replace(config, size=size)
    has_shape = config.grid and config.block
    saved = None if has_shape else shape_saved_for(comm, checkpointing_of(config))

    def check_here() -> tuple[Problem, LaunchSettings | None]:
        if config.kills:
            library.require_ulfm()
            openmpi.require_ulfm_options()
        problem = Problem.of(config, comm.size, saved)
        problem.workload.require_library()
        require_memory(problem, ranks_here)
        if comm.rank > 0 or settings:
            return problem, settings
        outputs = reservations.enter_context(reserving_outputs(problem.config))
        abort.spool = outputs.spool
        outputs.spool.record(Planned(-1, problem.planned_result()))
        return problem, _unsupervised_settings(config, nodes, outputs)

    def limit_this_node() -> None:
        if config.kills:
            raise InputError(
                "a killed rank would lift its node's frequency or power cap; start run without a "
                "launcher, or give those options to solvemeter measure around the launcher"
            )
        if nodes.index(machine.node_name()) == comm.rank:
            reservations.enter_context(limits_applied(config.limits))

    has_supervisor = settings is not None
    problem, settings = collectively(comm, check_here)
    if config.limits != NO_LIMITS and not has_supervisor:
        collectively(comm, limit_this_node)
    return problem, comm.bcast(settings)


def _unsupervised_settings(
    config: RunConfig, nodes: list[str], outputs: RunOutputs
) -> LaunchSettings:
    """Return the launch settings of a run that the user's own launcher started."""
    hosts, requested = available_hosts(), {}
    if config.nodes and config.nodes != len(hosts):
        hosts = {}  # The user asked for some of the hosts, and it is not known which.
    if config.placement:
        on = hosts or dict.fromkeys(nodes, 1)
        job = Placement(len(nodes), config.placement, on, config.cores_per_node, config.threads)
        requested = job.ranks_by_host
    spool = outputs.spool
    return LaunchSettings(
        spool.header, outputs.solution, False, spool.is_guest, tuple(hosts), requested
    )
