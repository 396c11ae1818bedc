"""The work of one MPI process in a run: solve, verify, and record the outcome.

`MeasuredSolve` runs the repetitions. Its observer passes the solver's phases and steps on to the
recorder, the fault injector and the progress bar.
"""

import time
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from mpi4py import MPI
from msgspec import structs

from solvemeter.benchmarks.run import hosts
from solvemeter.benchmarks.run.launch_settings import LaunchSettings
from solvemeter.benchmarks.run.problem import Problem, has_memory_for_second_solve
from solvemeter.benchmarks.run.reporting import Reporter, rank_command, tell_supervisor
from solvemeter.benchmarks.run.restarts import can_restart
from solvemeter.benchmarks.run.watchdog import Watchdog
from solvemeter.errors import InputError, SingularMatrixError, UnrecoverableError
from solvemeter.harness import machine
from solvemeter.harness.assembly.history import History
from solvemeter.harness.assembly.saving import save
from solvemeter.harness.assembly.solves import ERROR_METRICS
from solvemeter.harness.faults.injection import FaultInjector, FaultLog
from solvemeter.harness.recording.gathering import gather_missing_records
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.records.result import INTERRUPTED, SOLVING_PHASES
from solvemeter.harness.spool import events
from solvemeter.harness.spool.events import Faulted
from solvemeter.harness.storage.output import SavedResult, through_memory
from solvemeter.kernels.products import choose_gemm
from solvemeter.solvers.diagnosis import diagnose, needs_second_solve
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.resilience.ulfm import UlfmProcessGroup
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.solving import solve_on
from solvemeter.solvers.systems.sparse_rows import hash_of_rows
from solvemeter.solvers.systems.stored import StoredSystem

_PROGRESS_GAP_SECONDS = 0.1
_STANDARD_PHASES = (*SOLVING_PHASES, "generate", "inject", "verify", "diagnose")


class _RunObserver(FaultInjector):
    """The solver's observer in a run, which injects faults, records phases and shows progress."""

    def __init__(
        self,
        problem: Problem,
        group: ProcessGroup,
        recorder: Recorder,
        reporter: Reporter,
        attempt: int,
    ) -> None:
        is_victim = (lambda ranks: group.rank in ranks) if problem.config.kills else None
        clock, is_estimate = recorder.spool.now_seconds, problem.plan.steps is None
        super().__init__(problem.faults, group.synchronise, clock, is_victim, is_estimate)
        self.schedule_flips(problem.flips, lambda: group.grid.comm)
        self._group, self._recorder, self._reporter = group, recorder, reporter
        self._problem, self._attempt = problem, attempt
        self._steps_done = self._reported_at = 0.0
        self._unrecorded_steps: list[int] = []
        self._can_restart = can_restart(problem.config)
        # A method in between would take longer than the recording itself.
        self.enter_part = recorder.bursts.enter_part  # type: ignore[method-assign]

    def enter_phase(self, name: str) -> None:
        is_new = self._problem.workload.names_own_phases and self._adopt_phase(name)
        super().enter_phase(name)
        self._recorder.enter_phase(name)
        if name == "diagnose":
            self.note("the run's time, energy and memory do not include the second solve")
        if (rank := getattr(self._group, "rank", None)) is not None:
            self._recorder.record_rank(rank, self._group.plan.ranks, self._problem.role_of(rank))
        has_news = is_new or self.log.losses or self.log.flips or self.log.alarms
        if self._recorder.is_first and (has_news or self._can_restart):
            self.record_faults()
        if name in _STANDARD_PHASES or time.monotonic() - self._reported_at > _PROGRESS_GAP_SECONDS:
            self._report()

    def _adopt_phase(self, name: str) -> bool:
        """Count a phase of a user's solver as solving, and return whether it is the first time.

        That applies to a name of the solver's own, and to "generate" if the solver never left it.
        """
        if not (isinstance(name, str) and name):
            raise TypeError(f"a phase needs a name, not {name!r}")
        if name == "verify" and self.log.phase == "generate":
            self.note('the solver ended in the phase "generate", so that phase counts as solving')
            name = "generate"
        elif name in _STANDARD_PHASES:
            return False
        if is_new := name not in self.log.own_phases:
            self.log.own_phases.append(name)
        return is_new

    def record_faults(self) -> None:
        """Append the fault log to the spool, for the result and for a restart to read.

        Step times that an earlier call recorded are left out.
        """
        spool, times = self._recorder.spool, self.log.step_times_seconds
        new_times = {step: times[step] for step in self._unrecorded_steps if step in times}
        log, self._unrecorded_steps = replace(self.log, step_times_seconds=new_times), []
        spool.record(Faulted(self._attempt, spool.now_seconds(), self._recorder.repetition, log))

    def reach_step(self, step: int, steps: int) -> None:
        self._steps_done = step / max(1, step, steps)
        if step == steps or time.monotonic() - self._reported_at > _PROGRESS_GAP_SECONDS:
            self._report()
        if self._can_restart:
            self._unrecorded_steps.append(step)
        super().reach_step(step, steps)

    def lose_ranks(self, ranks: Sequence[int]) -> None:
        super().lose_ranks(ranks)
        # A fault that kills every rank leaves only standby processes. They did not see it being
        # injected, so they recognise it by its ranks.
        plan, loss = self._group.plan, self.log.losses[-1]
        for fault in self.log.pending if len(loss.ranks) == plan.ranks else ():
            if fault.ranks == loss.ranks and not loss.injected:
                loss.injected, loss.step = True, fault.step(plan.steps or 0) or 0

    def _report(self) -> None:
        self._reported_at = time.monotonic()
        if self._group.everyone.rank == 0:
            work_left = self._group.plan.workload.work_left(1 - self._steps_done)
            self._reporter.progress(self.log.phase, 1 - work_left)


@dataclass(frozen=True)
class _Outcome:
    """The status of one repetition of a solve, and the metrics of its verification.

    `metrics` has fields of the result by name. It is empty if the solve gave no x.
    """

    status: str
    error: str | None
    metrics: dict[str, Any] = field(default_factory=dict)
    caveat: str | None = None

    @classmethod
    def of_error(cls, error: Exception) -> Self:
        status = "singular" if isinstance(error, SingularMatrixError) else "unrecoverable"
        return cls(status, str(error))

    @classmethod
    def of_solution(cls, solution: Solution, problem: Problem) -> Self:
        check = solution.verification
        assert check
        operations = problem.workload.count_operations(problem.plan, solution)
        metrics = {name: getattr(check, name) for name in (*ERROR_METRICS, "relative_residual")}
        metrics |= {name: getattr(solution, name) for name in ("iterations", "nonzeros")}
        metrics["gigaflop"] = None if operations is None else operations / 1e9
        if isinstance(problem.plan, DensePlan):
            metrics["refinement_steps"] = solution.refinement_steps
            metrics["factor_precision"] = "single" if solution.has_single_factors else "double"
            metrics["pivot_growth"] = solution.pivot_growth
        return cls("passed" if check.passed else "failed", check.failure, metrics, check.caveat)


class MeasuredSolve:
    """A single process's part in a run: all repetitions of the solve, and saving their results.

    Creating it is collective, except on a `spawned` process. Such a process replaces a dead one,
    joins late, and learns from the others what it has missed.
    """

    def __init__(
        self,
        problem: Problem,
        comm: MPI.Intracomm,
        reporter: Reporter,
        watchdog: Watchdog,
        settings: LaunchSettings,
        recorder: Recorder,
        spawned: bool,
    ) -> None:
        self.problem, self.config, self.reporter = problem, problem.config, reporter
        self.watchdog, self.settings, self.recorder = watchdog, settings, recorder
        self.spool = recorder.spool
        self.outcomes: list[_Outcome] = []
        self.solution: Solution | None = None
        self.earlier_faults: FaultLog | None = None
        self._saved: SavedResult | None = None
        self._saved_solution: SavedResult | None = None
        if not spawned:
            comm = self._assign_ranks(comm)
            recorder.attach(comm)
            if settings.attempt:
                is_reader = comm.rank == 0 and self.spool.exists()
                logs = History(self.spool).fault_logs() if is_reader else {}
                self.earlier_faults = comm.bcast(logs.get(0))
            else:
                recorder.measure_idle(comm)
        self.group = ProcessGroup(comm, problem.plan)
        if self.config.kills:
            self.group = self._create_ulfm_group(comm, spawned)

    def run(self) -> bool:
        """Solve, verify and record all repetitions, and return whether the run succeeded.

        Collective. The repetitions stop at the first that fails. Success means that the last
        repetition passed and that the files were saved under their requested names. Under a
        supervisor, the supervisor writes the result file and checks the files.
        """
        for repetition in range(self.config.repeat):
            if repetition:
                self.recorder.next_repetition()
            self.outcomes.append(outcome := self._solve_once())
            may_pass = self._may_pass()
            # If verifying x needs a second solve, the status is `interrupted` until that has run.
            is_undecided = self.solution and needs_second_solve(self.problem.system, self.solution)
            self._record(
                repetition, replace(outcome, status=INTERRUPTED) if is_undecided else outcome
            )
            if not may_pass:
                break
        self.group.run_collective(self.recorder.stop)
        self._diagnose()
        solution = self.group.run_collective(self._conclude)
        self.group.run_collective(self._record_matrix_hash)
        assembles = not self.spool.is_guest
        missing = self.group.run_collective(
            partial(gather_missing_records, self.recorder, assembles=assembles)
        )
        if self.settings.is_supervised:
            for journal, lines in missing.items():
                for line in lines:
                    tell_supervisor("spool", journal, line)
            # Every process reports the end, since rank 0 may die at this very moment.
            tell_supervisor("finish", solution.problems)
            return self.outcomes[-1].status == "passed"
        self.spool.take_lines(missing)
        saved = self.group.run_collective(self._save)
        saved = structs.replace(saved, problems=saved.problems + solution.problems)
        if self.recorder.is_first:
            self.reporter.finish(saved)
        return self.outcomes[-1].status == "passed" and not saved.problems

    def _assign_ranks(self, comm: MPI.Intracomm) -> MPI.Intracomm:
        """Give each process its rank in the solve, and return a communicator in that order.

        Collective. The processes keep their ranks, unless a supervisor started them, the user chose
        no placement, and another order lets the solve survive the loss of a host. Each process
        records its rank and role in the spool. Rank 0 also records the solve's settings, the number
        of ranks on each host, and any warnings about the placement.
        """
        problem = self.problem
        assignments = comm.allgather(
            hosts.RankAssignment(machine.node_name(), machine.allowed_cores())
        )
        if self.settings.is_supervised and not self.config.placement:
            order = hosts.order_processes(problem, [each.host for each in assignments])
            if order != sorted(order):
                comm = cast(MPI.Intracomm, comm.Split(0, order.index(comm.rank)))
                assignments = [assignments[process] for process in order]
                self.watchdog.watch_processes(comm)
        self.recorder.record_rank(comm.rank, problem.plan.ranks, problem.role_of(comm.rank))
        if comm.rank == 0:
            planned = structs.replace(
                problem.planned_result(),
                gemm=choose_gemm()[0] if problem.workload.uses_own_gemm else None,
                ranks_by_host=hosts.ranks_by_host(problem, assignments),
                notes=tuple(hosts.placement_notes(problem, assignments, self.settings)),
            )
            self.spool.record(events.Planned(self.settings.attempt, planned))
        return comm

    def _create_ulfm_group(self, comm: MPI.Intracomm, spawned: bool) -> UlfmProcessGroup:
        """Create the process group for kill mode, which replaces ranks that die.

        `spawned` says that this process was itself started to replace a dead one.
        """

        def on_change(everyone: MPI.Intracomm) -> None:
            self.watchdog.watch_processes(everyone)
            self.recorder.attach(everyone, has_deadline=True)
            self.observer.log = everyone.bcast(self.observer.log)

        command = rank_command(self.reporter, self.config, self.settings)
        plan, deadline = self.problem.plan, self.watchdog.deadline
        group = UlfmProcessGroup(comm, plan, command, spawned, on_change, deadline)
        self.watchdog.standby_processes = lambda: group.standby_processes
        return group

    def _solve_once(self) -> _Outcome:
        group, attempt, self.solution = self.group, self.settings.attempt, None
        self.observer = _RunObserver(self.problem, group, self.recorder, self.reporter, attempt)
        if attempt and not group.has_lost_process:
            self.observer.restart_after(self.earlier_faults, self.settings.earlier_seconds)
        self.recorder.enter_phase("standby" if group.is_replacement else "generate")
        try:
            self.solution = solve_on(
                self.problem.workload, group, self.problem.system, self.observer, verified=True
            )
        except UnrecoverableError as error:
            return _Outcome.of_error(error)
        return _Outcome.of_solution(self.solution, self.problem)

    def _record(self, repetition: int, outcome: _Outcome) -> None:
        if self.recorder.is_first:
            self.observer.record_faults()
            when = self.spool.now_seconds(), self.settings.attempt, repetition
            self.spool.record(events.Solved(*when, *astuple(outcome)))

    def _may_pass(self) -> bool:
        """Return whether the last repetition passed, or may still pass after a second solve."""
        if self.solution is None or (check := self.solution.verification) is None:
            return False
        is_undecided = (
            needs_second_solve(self.problem.system, self.solution) and not check.backward_failure
        )
        return check.passed or is_undecided

    def _diagnose(self) -> None:
        """Complete the verification of x, and update the repetitions' outcomes.

        Collective. The verification may take a second solve, so the caller stops the measurements
        first. A second solve decides the outcome of every repetition; otherwise only the last
        outcome is updated. Nothing is done if there is no solution.
        """
        if (solution := self.solution) is None:
            return

        def diagnose_on(comm: MPI.Intracomm) -> Solution:
            system = self.problem.system
            has_memory = partial(has_memory_for_second_solve, comm=comm)
            return diagnose(
                system, solution, self.problem.workload, self.observer, comm, has_memory
            )

        try:
            self.solution = self.group.run_collective(diagnose_on)
            final = _Outcome.of_solution(self.solution, self.problem)
        except SingularMatrixError as error:
            final = _Outcome.of_error(error)
        # All repetitions solve the same system in the same way, so one second solve decides all.
        changed = len(self.outcomes) if needs_second_solve(self.problem.system, solution) else 1
        self.outcomes[-changed:] = [final] * changed

    def _conclude(self, comm: MPI.Intracomm) -> SavedResult:
        """Save x, record the run's final status, and return where x was saved. Collective.

        Each process also records its final rank and role, and rank 0 records the watchdogs' notes
        and the outcome of every repetition.
        """
        rank, plan, last, spool = self.group.rank, self.problem.plan, self.outcomes[-1], self.spool
        standing_by = comm.scan(rank is None)
        rank = plan.ranks + standing_by - 1 if rank is None else rank
        self.recorder.record_rank(rank, plan.ranks, self.problem.role_of(rank))
        notes, saved = comm.allreduce(self.watchdog.notes), SavedResult(None)
        if comm.rank == 0:
            self.reporter.progress("write", 1)
            saved = self._save_solution()
            for note in (*notes, *saved.problems):
                spool.record(events.Noted(note))
            for repetition, outcome in enumerate(self.outcomes):
                self._record(repetition, outcome)
            ending = last.status, last.error, self.settings.attempt
            spool.record(events.Ended(spool.now_seconds(), *ending, is_verdict=True))
        return comm.bcast(saved)

    def _record_matrix_hash(self, comm: MPI.Intracomm) -> None:
        """Record a stored matrix's hash in the spool, or a note if the matrix cannot be read again.

        Collective. This takes one more pass over the entries, or over the non-zeros after an
        iterative solve. A generated matrix is not hashed.
        """
        if not isinstance(system := self.problem.system, StoredSystem):
            return
        event: events.Event
        try:
            if system.is_sparse and self.config.rtol is not None:
                event = events.MatrixHashed(hash_of_rows(system.sparse_rows(comm), comm))
            else:
                event = events.MatrixHashed(system.matrix_hash(comm))
        except InputError as error:  # The solve's result stands, even if the file has since gone.
            event = events.Noted(f"the matrix has no hash, as it could not be read again: {error}")
        if comm.rank == 0:
            self.spool.record(event)

    def _save_solution(self) -> SavedResult:
        """Write x to its file, if the user asked for one and the solve passed.

        Return where it was saved, or an empty result if it was not. A second call writes nothing,
        and returns the same result.
        """
        output, solution = self.settings.solution, self.solution
        if not (output and solution and self.outcomes[-1].status == "passed"):
            return SavedResult(None)

        def write(path: Path) -> None:
            with through_memory(path) as file:
                np.save(file, solution.x[:, 0] if self.problem.plan.nrhs == 1 else solution.x)

        if self._saved_solution is None:  # After a death, `_conclude` runs again.
            self._saved_solution = output.save(write)
            output.release()  # The process that reserved the file may have died.
        return self._saved_solution

    def _save(self, comm: MPI.Intracomm) -> SavedResult:
        """Write the result file on rank 0, and return where it was saved on every rank.

        Collective. The file is not written again if an earlier rank 0 wrote it before it died.
        """
        if comm.rank == 0 and self._saved is None:
            with self.recorder.ending_lock:
                is_saved = not self.spool.exists() and self.group.has_lost_process
                output = self.spool.header.output
                self._saved = SavedResult(output.name) if is_saved else save(self.spool)
            if not self.spool.is_guest:
                output.release()
        return comm.bcast(self._saved)
