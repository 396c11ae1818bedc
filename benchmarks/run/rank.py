"""The life of one MPI process of a run, from its checks to its exit code.

Ending a run from one of its ranks, with one message and with what it has measured.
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

from solvemeter.benchmarks.run.launch_settings import Briefing
from solvemeter.benchmarks.run.measured_solve import MeasuredSolve
from solvemeter.benchmarks.run.outputs import RunOutputs, claiming_outputs
from solvemeter.benchmarks.run.problem import Problem, require_memory, size_for_memory
from solvemeter.benchmarks.run.reporting import Reporter, tell_supervisor
from solvemeter.benchmarks.run.restarts import start_seconds
from solvemeter.benchmarks.run.watchdog import LAUNCHER_ENDED, Watchdog
from solvemeter.errors import BAD_INPUT, JOB_FAILED, SUCCESS, HarnessError, InputError
from solvemeter.harness import machine
from solvemeter.harness.assembly.saving import recording, save, save_cut_short
from solvemeter.harness.interception.library import interposer
from solvemeter.harness.launch import library, openmpi
from solvemeter.harness.launch.allocation import available_hosts
from solvemeter.harness.launch.launched import launched_rank, launched_ranks
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.harness.records.result import INTERRUPTED
from solvemeter.harness.spool.directory import Spool
from solvemeter.harness.spool.events import Ended, Planned
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.resilience.ulfm import is_process_failure, join_parents

_ABORT_SECONDS = 5


class Abort:
    """The ways in which one rank ends the whole run. Set `spool` as soon as there is one."""

    def __init__(
        self, config: RunConfig, comm: MPI.Intracomm, reporter: Reporter, is_supervised: bool
    ) -> None:
        self._config, self._comm, self._rank, self._reporter = config, comm, comm.rank, reporter
        self._is_supervised = is_supervised
        self.spool: Spool | None = None

    def crash(self, error: Exception, is_starting: bool) -> NoReturn:
        """Until a team stands, any error may come from a collective that a death cut short."""
        if os.environ.get("SOLVEMETER_TRACEBACK"):
            traceback.print_exception(error)
        if self._config.kills and (
            isinstance(error, MPI.Exception)
            or (is_starting and is_process_failure(error, self._comm))
        ):
            self.end("unrecoverable", f"a process died outside the protected solve ({error})")
        self.end("failed", f"rank {self._rank} stopped: {type(error).__name__}: {error}")

    def give_up(self, cause: str) -> NoReturn:
        is_protected = self._is_supervised or self._config.kills
        is_from_outside = cause == LAUNCHER_ENDED and not is_protected
        self.end(INTERRUPTED if is_from_outside else "unrecoverable", cause)

    def terminate(self) -> None:
        """Save the run, since SIGTERM is about to end this rank. A supervisor does so itself."""
        if not self._is_supervised:
            self._record(INTERRUPTED, "the job was ended by SIGTERM")

    def end(self, status: str, error: str) -> NoReturn:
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
        with suppress(MPI.Exception), library.dying_after(_ABORT_SECONDS):
            self._comm.Abort(JOB_FAILED)
        exit_now(JOB_FAILED)

    def _record(self, status: str, error: str) -> None:
        if self.spool:
            ending = Ended(self.spool.now_seconds(), status, error)
            kept = save_cut_short(self.spool, ending, is_first=self._rank == 0)
        else:
            # If many ranks fail alike, the first records it before the others look.
            time.sleep(0.5 * min(self._rank, 4))
            with recording(Path(self._config.output), self._config.force, self._config) as spool:
                spool.record(Ended(0, status, error))
                kept = save(spool)
        if kept:
            self._reporter.finish(kept)


def exit_now(exit_code: int) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    interposer().solvemeter_journal_exit()  # A trace would take this rank for one that was killed.
    os._exit(exit_code)


def run_in_world(config: RunConfig, reporter: Reporter, briefing: Briefing | None = None) -> int:
    """Start MPI, and run on all of its processes. Returns the exit code."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Python's handlers cannot run inside MPI.
    if config.kills:
        openmpi.avoid_fragile_collectives()
    end_seconds = math.ceil(config.recovery_timeout_seconds) if config.kills else 0
    with library.started_mpi(start_seconds(config), end_seconds) as world:
        return run_rank(config, world, reporter, briefing)


def run_rank(
    config: RunConfig, comm: MPI.Intracomm, reporter: Reporter, briefing: Briefing | None = None
) -> int:
    """Collective. Under the user's own launcher there is no `briefing`. Returns the exit code."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    is_supervised = briefing is not None and briefing.is_supervised
    parents, abort = join_parents(), Abort(config, comm, reporter, is_supervised)
    watchdog = Watchdog(config.recovery_timeout_seconds, abort.give_up, config.kills)
    solve, claims = None, ExitStack()
    try:
        if parents and briefing:
            problem, comm = Problem.of(config), parents
        else:
            with library.dying_after(start_seconds(config)):
                watchdog.learn_processes(comm)
            if is_supervised and comm.rank == 0:
                tell_supervisor("started")
            problem, briefing = _prepare(config, comm, briefing, claims, abort)
        # What a full disk does not take goes to the supervisor, which outlives the ranks.
        divert = partial(tell_supervisor, "spool") if is_supervised else None
        abort.spool = spool = abort.spool or Spool.of_rank(
            briefing.spool, briefing.is_guest, divert
        )
        with threadpool_limits(config.threads, "blas"):
            blas = machine.blas(problem.method.is_external)
            recorder = Recorder(spool, problem.config, blas, abort.terminate, briefing.attempt)
            claims.callback(recorder.close)
            helpers = reporter, watchdog, briefing, recorder
            solve = MeasuredSolve(problem, comm, *helpers, spawned=bool(parents))
            exit_code = SUCCESS if solve.run() else JOB_FAILED
        claims.close()
        if solve.team.has_lost_process:
            solve.team.run_collective(lambda everyone: None)  # An exit must not cut off the report.
            exit_now(exit_code)  # MPI_Finalize can hang after a death.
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
        claims.close()
    return exit_code


def _prepare(
    config: RunConfig,
    comm: MPI.Intracomm,
    briefing: Briefing | None,
    claims: ExitStack,
    abort: Abort,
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
        size = size_for_memory(config.memory_share, job_bytes, config.precision)
        config = replace(config, size=size)

    def check_here() -> tuple[Problem, Briefing | None]:
        if config.kills:
            library.require_ulfm()
            openmpi.require_ulfm_options()
        problem = Problem.of(config, comm.size)
        problem.method.require_library()
        require_memory(problem, ranks_here)
        if comm.rank > 0 or briefing:
            return problem, briefing
        outputs = claims.enter_context(claiming_outputs(problem.config))
        abort.spool = outputs.spool
        outputs.spool.record(Planned(-1, problem.planned_result()))
        return problem, _own_briefing(config, nodes, outputs)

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
    spool = outputs.spool
    return Briefing(spool.header, outputs.solution, False, spool.is_guest, tuple(hosts), asked)
