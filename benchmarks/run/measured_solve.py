"""What every process does in a run: solve under an observer, and save what was measured."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
from mpi4py import MPI
from msgspec import structs

from solvemeter.benchmarks.run import hosts
from solvemeter.benchmarks.run.observer import RunObserver
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.benchmarks.run.reporting import Reporter, rank_command
from solvemeter.benchmarks.run.resources import fits_beside
from solvemeter.benchmarks.run.result import Outcome, Setting, describe_run
from solvemeter.benchmarks.run.tries import Briefing, Progress
from solvemeter.benchmarks.run.watchdog import Watchdog
from solvemeter.errors import SingularMatrixError, UnrecoverableError
from solvemeter.harness import machine
from solvemeter.harness.recording.gathering import save_run
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.storage.output import Kept, through_memory
from solvemeter.solvers.diagnosis import diagnose, is_unsettled
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.resilience.ulfm import UlfmTeam
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.solving import solve_on


class MeasuredSolve:
    """A `spawned` process joins late, and learns from the others what it has missed."""

    def __init__(
        self,
        problem: Problem,
        comm: MPI.Intracomm,
        reporter: Reporter,
        watchdog: Watchdog,
        briefing: Briefing,
        spawned: bool,
    ) -> None:
        self.problem, self.config, self.reporter = problem, problem.config, reporter
        self.watchdog, self.briefing = watchdog, briefing
        self.outcomes: list[Outcome] = []
        self.solution: Solution | None = None
        self.setting = Setting(briefing.restarts)
        self.earlier: Progress | None = None
        blas = machine.blas(problem.method.is_external)
        self.recorder = Recorder(self.config, blas, briefing.logbook)
        if not spawned:
            comm = self._take_seats(comm)
            self._take_up_earlier_tries(comm)
            self.recorder.attach(comm)
            self.recorder.measure_idle(comm)
        self.is_first, self._saved_phases = comm.rank == 0, 0
        self.team = Team(comm, problem.plan)
        if self.config.kills:
            self.team = self._ulfm_team(comm, spawned)

    def run(self) -> bool:
        """Returns whether it passed, and its files are where they were asked for."""
        is_last_try = False
        try:
            for repetition in range(self.config.repeat):
                if repetition:
                    self.recorder.next_repetition()
                self.outcomes.append(self._solve_once())
                if not self._may_pass():
                    break
            self.team.run_collective(self.recorder.stop)
            self._diagnose()
            kept = self.team.run_collective(self._save)
            if not self.briefing.is_supervised:
                kept = self.team.run_collective(partial(self._publish, kept))
            is_last_try = self.outcomes[-1].status != "unrecoverable"
        finally:
            self.recorder.close(keep_samples=not is_last_try)
        if self.is_first and not self.briefing.is_supervised:
            self.briefing.logbook.remove()
        # The first may die just now, and a supervisor does not mind hearing it from each.
        if self.is_first or self.briefing.is_supervised:
            self.reporter.finish(kept)
        return self.outcomes[-1].status == "passed" and not kept.problems

    def _take_seats(self, comm: MPI.Intracomm) -> MPI.Intracomm:
        """The processes in the order of their ranks. A placement that the user chose is kept."""
        seats = comm.allgather(hosts.Seat(machine.node_name(), machine.allowed_cores()))
        if self.briefing.is_supervised and not self.config.placement:
            order = hosts.order_processes(self.problem, [seat.host for seat in seats])
            if order != sorted(order):
                comm = cast(MPI.Intracomm, comm.Split(0, order.index(comm.rank)))
                seats = [seats[process] for process in order]
                self.watchdog.learn_processes(comm)
        self.setting.ranks_by_host = hosts.ranks_by_host(self.problem, seats)
        self.setting.notes = list(hosts.placement_notes(self.problem, seats, self.briefing))
        return comm

    def _take_up_earlier_tries(self, comm: MPI.Intracomm) -> None:
        if self.briefing.restarts:
            self.earlier = comm.bcast(None if comm.rank else Progress.load(self.briefing.logbook))
        if self.earlier:
            self.recorder.continue_from(self.earlier.timeline, self.earlier.nodes)

    def _ulfm_team(self, comm: MPI.Intracomm, spawned: bool) -> UlfmTeam:
        def on_change(everyone: MPI.Intracomm) -> None:
            self.is_first = everyone.rank == 0
            self.watchdog.learn_processes(everyone)
            self.recorder.attach(everyone)
            self.observer.log, self.setting = everyone.bcast((self.observer.log, self.setting))

        command = rank_command(self.reporter, self.config, self.briefing)
        plan, deadline = self.problem.plan, self.watchdog.deadline
        team = UlfmTeam(comm, plan, command, spawned, on_change, deadline)
        self.watchdog.standby_processes = lambda: team.standby_processes
        return team

    def _solve_once(self) -> Outcome:
        team, self.solution = self.team, None
        self.observer = RunObserver(self.problem, team, self.recorder, self.reporter)
        if self.briefing.restarts and not team.has_lost_process:
            earlier_log = self.earlier.faults if self.earlier else None
            self.observer.restart_after(earlier_log, self.briefing.earlier_seconds)
        self.recorder.enter_phase("standby" if team.is_replacement else "generate")
        self.watchdog.on_tick = self._save_progress
        try:
            self.solution = solve_on(team, self.problem.system, self.observer, verified=True)
        except UnrecoverableError as error:
            return Outcome.of_error(error, self.observer.log)
        return Outcome.of_solution(self.solution, self.observer.log)

    def _save_progress(self) -> None:
        """Mostly from the watchdog's thread, so that the solve never waits for the disk."""
        recorder, phases = self.recorder, len(self.recorder.timeline.phases)
        if self.is_first and phases != self._saved_phases:
            self._saved_phases = phases
            where = recorder.nodes, self.setting.ranks_by_host
            recorder.logbook.save_progress(Progress(recorder.timeline, *where, self.observer.log))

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
            settled = Outcome.of_solution(self.solution, self.observer.log)
        except SingularMatrixError as error:
            settled = Outcome.of_error(error, self.observer.log)
        # The repetitions solve one system in one way, so those that were open share the verdict.
        is_open = is_unsettled(self.problem.system, solution)
        for number, outcome in enumerate(self.outcomes):
            if is_open or number == len(self.outcomes) - 1:
                self.outcomes[number] = replace(settled, log=outcome.log)

    def _save(self, comm: MPI.Intracomm) -> Kept:
        rank, plan = self.team.rank, self.problem.plan
        standing_by = comm.scan(rank is None)
        if rank is None:
            rank, role = plan.ranks + standing_by - 1, "standby"
        else:
            role = "compute" if rank < plan.compute_ranks else "spare"
        self.watchdog.on_tick = lambda: None
        self._save_progress()
        is_whole = not (self.team.has_lost_process or self.earlier)
        if comm.rank == 0:
            self.reporter.progress("write", 1)
        problems = comm.bcast(None if comm.rank else self._store_solution())
        notes = [*self.setting.notes, *comm.allreduce(self.watchdog.notes), *problems]
        setting, output = replace(self.setting, notes=notes), self.briefing.outputs.result
        describe = partial(describe_run, self.problem, self.outcomes, setting, is_whole)
        kept = save_run(self.recorder, comm, output, describe, rank, role, is_whole)
        return structs.replace(kept, problems=kept.problems + problems)

    def _store_solution(self) -> tuple[str, ...]:
        """Returns what went wrong."""
        output, solution = self.briefing.outputs.solution, self.solution
        if not (output and solution and self.outcomes[-1].status == "passed"):
            return ()

        def write(path: Path) -> None:
            with through_memory(path) as file:
                np.save(file, solution.x[:, 0] if self.problem.plan.nrhs == 1 else solution.x)

        return output.store(write).problems

    def _publish(self, kept: Kept, comm: MPI.Intracomm) -> Kept:
        return comm.bcast(None if comm.rank else self.briefing.outputs.publish(kept))
