"""What every process does in a run: solve under an observer, and record what came of it.

How one repetition of a solve ended.

The solver's observer during a run: it feeds the recorder, the injector and the progress bar.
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
from solvemeter.benchmarks.run.launch_settings import Briefing
from solvemeter.benchmarks.run.problem import Problem, fits_beside
from solvemeter.benchmarks.run.reporting import Reporter, rank_command, tell_supervisor
from solvemeter.benchmarks.run.restarts import can_restart
from solvemeter.benchmarks.run.watchdog import Watchdog
from solvemeter.errors import SingularMatrixError, UnrecoverableError
from solvemeter.harness import machine
from solvemeter.harness.assembly.history import History
from solvemeter.harness.assembly.saving import save
from solvemeter.harness.assembly.solves import ERRORS
from solvemeter.harness.faults.injection import FaultInjector, FaultLog
from solvemeter.harness.recording.gathering import hand_in
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.records.result import INTERRUPTED
from solvemeter.harness.spool import events
from solvemeter.harness.spool.events import Faulted
from solvemeter.harness.storage.output import Kept, through_memory
from solvemeter.kernels.products import choose_gemm
from solvemeter.solvers.diagnosis import diagnose, is_unsettled
from solvemeter.solvers.resilience.process_group import Team
from solvemeter.solvers.resilience.ulfm import UlfmTeam
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.solving import solve_on

_PROGRESS_GAP_SECONDS = 0.1


class RunObserver(FaultInjector):
    def __init__(
        self, problem: Problem, team: Team, recorder: Recorder, reporter: Reporter, attempt: int
    ) -> None:
        is_victim = (lambda ranks: team.rank in ranks) if problem.config.kills else None
        super().__init__(problem.faults, team.synchronise, recorder.spool.now_seconds, is_victim)
        self._team, self._recorder, self._reporter = team, recorder, reporter
        self._problem, self._attempt = problem, attempt
        self._fraction_done = self._reported_at = 0.0
        self._unrecorded_steps: list[int] = []

    def enter_phase(self, name: str) -> None:
        super().enter_phase(name)
        self._recorder.enter_phase(name)
        if name == "diagnose":
            self.note("that second solve is not in the time, energy or memory of this run")
        if (rank := getattr(self._team, "rank", None)) is not None:
            self._recorder.take_seat(rank, self._team.plan.ranks, self._problem.role_of(rank))
        if self._recorder.is_first and (self.log.losses or can_restart(self._problem.config)):
            self.record_faults()
        self._report()

    def record_faults(self) -> None:
        """Append the account of the faults to the spool, for the result and for a restart."""
        spool, times = self._recorder.spool, self.log.step_times_seconds
        new_times = {step: times[step] for step in self._unrecorded_steps if step in times}
        log, self._unrecorded_steps = replace(self.log, step_times_seconds=new_times), []
        spool.record(Faulted(self._attempt, spool.now_seconds(), self._recorder.repetition, log))

    def enter_part(self, name: str, step: int | None = None) -> None:
        self._recorder.enter_part(name, step)

    def reach_step(self, step: int, steps: int) -> None:
        self._fraction_done = 1 - self._team.plan.method.work_left(1 - step / steps)
        if step == steps or time.monotonic() - self._reported_at > _PROGRESS_GAP_SECONDS:
            self._report()
        if can_restart(self._problem.config):
            self._unrecorded_steps.append(step)
        super().reach_step(step, steps)

    def lose_ranks(self, ranks: Sequence[int]) -> None:
        super().lose_ranks(ranks)
        # A fault that kills every rank leaves only standby processes, which did not see it strike.
        plan, loss = self._team.plan, self.log.losses[-1]
        for fault in self.log.pending if len(loss.ranks) == plan.ranks else ():
            if fault.ranks == loss.ranks and not loss.injected:
                loss.injected, loss.step = True, fault.step(plan.steps) or 0

    def _report(self) -> None:
        self._reported_at = time.monotonic()
        if self._team.everyone.rank == 0:
            self._reporter.progress(self.log.phase, self._fraction_done)


@dataclass(frozen=True)
class Outcome:
    """The status of one repetition, and the figures of its verdict.

    `figures` are fields of the result. They are empty if the solve gave no x.
    """

    status: str
    error: str | None
    figures: dict[str, Any] = field(default_factory=dict)
    caveat: str | None = None

    @classmethod
    def of_error(cls, error: Exception) -> Self:
        status = "singular" if isinstance(error, SingularMatrixError) else "unrecoverable"
        return cls(status, str(error))

    @classmethod
    def of_solution(cls, solution: Solution) -> Self:
        check = solution.verification
        assert check
        figures = {name: getattr(check, name) for name in ERRORS} | {
            "refinement_steps": solution.refinement_steps,
            "factor_precision": "single" if solution.has_single_factors else "double",
            "pivot_growth": solution.pivot_growth,
        }
        return cls("passed" if check.passed else "failed", check.failure, figures, check.caveat)


class MeasuredSolve:
    """One process's part in all repetitions of a solve.

    A `spawned` process joins late, and learns from the others what it has missed.
    """

    def __init__(
        self,
        problem: Problem,
        comm: MPI.Intracomm,
        reporter: Reporter,
        watchdog: Watchdog,
        briefing: Briefing,
        recorder: Recorder,
        spawned: bool,
    ) -> None:
        self.problem, self.config, self.reporter = problem, problem.config, reporter
        self.watchdog, self.briefing, self.recorder = watchdog, briefing, recorder
        self.spool = recorder.spool
        self.outcomes: list[Outcome] = []
        self.solution: Solution | None = None
        self.earlier_faults: FaultLog | None = None
        self._kept: Kept | None = None
        self._solution_kept: Kept | None = None
        if not spawned:
            comm = self._take_seats(comm)
            recorder.attach(comm)
            if briefing.attempt:
                is_reader = comm.rank == 0 and self.spool.exists()
                logs = History(self.spool).fault_logs() if is_reader else {}
                self.earlier_faults = comm.bcast(logs.get(0))
            else:
                recorder.measure_idle(comm)
        self.team = Team(comm, problem.plan)
        if self.config.kills:
            self.team = self._ulfm_team(comm, spawned)

    def run(self) -> bool:
        """Return whether it passed, and its files are where they were asked for."""
        for repetition in range(self.config.repeat):
            if repetition:
                self.recorder.next_repetition()
            self.outcomes.append(outcome := self._solve_once())
            may_pass = self._may_pass()
            # A verdict that needs a second solve stays open if the job is ended before that.
            is_open = self.solution and is_unsettled(self.problem.system, self.solution)
            self._record(repetition, replace(outcome, status=INTERRUPTED) if is_open else outcome)
            if not may_pass:
                break
        self.team.run_collective(self.recorder.stop)
        self._diagnose()
        solution = self.team.run_collective(self._conclude)
        assembles = not self.spool.is_guest
        missing = self.team.run_collective(partial(hand_in, self.recorder, assembles=assembles))
        if self.briefing.is_supervised:
            for journal, lines in missing.items():
                for line in lines:
                    tell_supervisor("spool", journal, line)
            # The first may die just now, and a supervisor does not mind hearing it from each.
            tell_supervisor("finish", solution.problems)
            return self.outcomes[-1].status == "passed"
        self.spool.take_lines(missing)
        kept = self.team.run_collective(self._save)
        kept = structs.replace(kept, problems=kept.problems + solution.problems)
        if self.recorder.is_first:
            self.reporter.finish(kept)
        return self.outcomes[-1].status == "passed" and not kept.problems

    def _take_seats(self, comm: MPI.Intracomm) -> MPI.Intracomm:
        """Return the processes in the order of their ranks. The user's own placement is kept."""
        problem = self.problem
        seats = comm.allgather(hosts.Seat(machine.node_name(), machine.allowed_cores()))
        if self.briefing.is_supervised and not self.config.placement:
            order = hosts.order_processes(problem, [seat.host for seat in seats])
            if order != sorted(order):
                comm = cast(MPI.Intracomm, comm.Split(0, order.index(comm.rank)))
                seats = [seats[process] for process in order]
                self.watchdog.learn_processes(comm)
        self.recorder.take_seat(comm.rank, problem.plan.ranks, problem.role_of(comm.rank))
        if comm.rank == 0:
            planned = structs.replace(
                problem.planned_result(),
                gemm=None if problem.method.is_external else choose_gemm(),
                ranks_by_host=hosts.ranks_by_host(problem, seats),
                notes=tuple(hosts.placement_notes(problem, seats, self.briefing)),
            )
            self.spool.record(events.Planned(self.briefing.attempt, planned))
        return comm

    def _ulfm_team(self, comm: MPI.Intracomm, spawned: bool) -> UlfmTeam:
        def on_change(everyone: MPI.Intracomm) -> None:
            self.watchdog.learn_processes(everyone)
            self.recorder.attach(everyone)
            self.observer.log = everyone.bcast(self.observer.log)

        command = rank_command(self.reporter, self.config, self.briefing)
        plan, deadline = self.problem.plan, self.watchdog.deadline
        team = UlfmTeam(comm, plan, command, spawned, on_change, deadline)
        self.watchdog.standby_processes = lambda: team.standby_processes
        return team

    def _solve_once(self) -> Outcome:
        team, attempt, self.solution = self.team, self.briefing.attempt, None
        self.observer = RunObserver(self.problem, team, self.recorder, self.reporter, attempt)
        if attempt and not team.has_lost_process:
            self.observer.restart_after(self.earlier_faults, self.briefing.earlier_seconds)
        self.recorder.enter_phase("standby" if team.is_replacement else "generate")
        try:
            self.solution = solve_on(team, self.problem.system, self.observer, verified=True)
        except UnrecoverableError as error:
            return Outcome.of_error(error)
        return Outcome.of_solution(self.solution)

    def _record(self, repetition: int, outcome: Outcome) -> None:
        if self.recorder.is_first:
            self.observer.record_faults()
            when = self.spool.now_seconds(), self.briefing.attempt, repetition
            self.spool.record(events.Solved(*when, *astuple(outcome)))

    def _may_pass(self) -> bool:
        """Return whether the last repetition passed, or may yet pass once it is diagnosed."""
        if self.solution is None or (check := self.solution.verification) is None:
            return False
        is_open = is_unsettled(self.problem.system, self.solution) and not check.backward_failure
        return check.passed or is_open

    def _diagnose(self) -> None:
        """Settle the verdict. That may take a second solve, so the measurements stop first."""
        if (solution := self.solution) is None:
            return

        def settle(comm: MPI.Intracomm) -> Solution:
            system, has_room = self.problem.system, partial(fits_beside, comm=comm)
            return diagnose(system, solution, self.config.solver, self.observer, comm, has_room)

        try:
            self.solution = self.team.run_collective(settle)
            settled = Outcome.of_solution(self.solution)
        except SingularMatrixError as error:
            settled = Outcome.of_error(error)
        # The repetitions solve one system in one way, so those that were open share the verdict.
        changed = len(self.outcomes) if is_unsettled(self.problem.system, solution) else 1
        self.outcomes[-changed:] = [settled] * changed

    def _conclude(self, comm: MPI.Intracomm) -> Kept:
        """Save x, and record the verdict. Return what became of x."""
        rank, plan, last, spool = self.team.rank, self.problem.plan, self.outcomes[-1], self.spool
        standing_by = comm.scan(rank is None)
        rank = plan.ranks + standing_by - 1 if rank is None else rank
        self.recorder.take_seat(rank, plan.ranks, self.problem.role_of(rank))
        notes, kept = comm.allreduce(self.watchdog.notes), Kept(None)
        if comm.rank == 0:
            self.reporter.progress("write", 1)
            kept = self._save_solution()
            for note in (*notes, *kept.problems):
                spool.record(events.Noted(note))
            for repetition, outcome in enumerate(self.outcomes):
                self._record(repetition, outcome)
            verdict = last.status, last.error, self.briefing.attempt
            spool.record(events.Ended(spool.now_seconds(), *verdict, is_verdict=True))
        return comm.bcast(kept)

    def _save_solution(self) -> Kept:
        output, solution = self.briefing.solution, self.solution
        if not (output and solution and self.outcomes[-1].status == "passed"):
            return Kept(None)

        def write(path: Path) -> None:
            with through_memory(path) as file:
                np.save(file, solution.x[:, 0] if self.problem.plan.nrhs == 1 else solution.x)

        if self._solution_kept is None:  # A death may make the collective start again.
            self._solution_kept = output.keep(write)
            output.release()  # The process that holds the claim may have died.
        return self._solution_kept

    def _save(self, comm: MPI.Intracomm) -> Kept:
        """Write the file on the first rank, unless one that has died since did so."""
        if comm.rank == 0 and self._kept is None:
            with self.recorder.ending:
                is_saved = not self.spool.exists() and self.team.has_lost_process
                output = self.spool.header.output
                self._kept = Kept(output.name) if is_saved else save(self.spool)
            if not self.spool.is_guest:
                output.release()
        return comm.bcast(self._kept)
