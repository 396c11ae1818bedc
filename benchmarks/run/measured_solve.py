"""What every process does in a run: solve under an observer, and save what was measured."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from mpi4py import MPI

from solvemeter.benchmarks.run.observer import RunObserver
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.benchmarks.run.reporting import Reporter, rank_command
from solvemeter.benchmarks.run.result import Outcome, describe_run
from solvemeter.benchmarks.run.watchdog import Watchdog
from solvemeter.errors import SingularMatrixError, UnrecoverableError
from solvemeter.harness import machine
from solvemeter.harness.recording.gathering import save_run
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.recording.wrapping import wrap
from solvemeter.harness.storage.atomic import replacing
from solvemeter.solvers.checks.singularity import require_nonsingular
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.resilience.ulfm import UlfmTeam
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.solving import solve_on


class MeasuredSolve:
    """`on_timeout` ends the job if a recovery stalls. A `spawned` process joins late."""

    def __init__(
        self,
        problem: Problem,
        comm: MPI.Intracomm,
        reporter: Reporter,
        on_timeout: Callable[[], None],
        spawned: bool,
    ) -> None:
        self.problem, self.config, self.reporter = problem, problem.config, reporter
        self.outcomes: list[Outcome] = []
        self.solution: Solution | None = None
        self.recorder = Recorder(self.config, machine.blas(problem.method.is_external))
        if not spawned:
            self.recorder.attach(comm)
            self.recorder.measure_idle(comm)
        self.team = Team(wrap(comm), problem.plan)
        if self.config.kills:
            self.team = self._ulfm_team(comm, on_timeout, spawned)

    def run(self) -> bool:
        """Returns whether it passed."""
        try:
            for repetition in range(self.config.repeat):
                if repetition:
                    self.recorder.next_repetition()
                self.outcomes.append(self._solve_once())
                if self.outcomes[-1].status != "passed":
                    break
            self.team.run_collective(self.recorder.stop)
            self._diagnose()
            self.team.run_collective(self._save)
        finally:
            self.recorder.close()
            if self.config.kills:
                self.watchdog.stop()
        if self.team.everyone.rank == 0:
            self.reporter.finish(Path(self.config.output))
        return self.outcomes[-1].status == "passed"

    def _ulfm_team(
        self, comm: MPI.Intracomm, on_timeout: Callable[[], None], spawned: bool
    ) -> UlfmTeam:
        def on_change(everyone: MPI.Intracomm) -> None:
            self.watchdog.learn_processes(everyone)
            self.recorder.attach(everyone)
            self.observer.log = everyone.bcast(self.observer.log)

        timeout_seconds = self.config.recovery_timeout_seconds
        self.watchdog = Watchdog(timeout_seconds, on_timeout, lambda: team.standby_processes)
        command, plan = rank_command(self.reporter, self.config), self.problem.plan
        team = UlfmTeam(wrap(comm), plan, command, spawned, on_change, self.watchdog.deadline)
        return team

    def _solve_once(self) -> Outcome:
        team, self.solution = self.team, None
        self.observer = RunObserver(self.problem, team, self.recorder, self.reporter)
        self.recorder.enter_phase("standby" if team.is_replacement else "generate")
        try:
            self.solution = solve_on(team, self.problem.system, self.observer, verified=True)
        except (SingularMatrixError, UnrecoverableError) as error:
            return Outcome.of_error(error, self.observer.log)
        return Outcome.of_verdict(self.solution.verification, self.observer.log)

    def _diagnose(self) -> None:
        """It may take a second solve, so it waits until the measurements have stopped."""
        system, solution = self.problem.system, self.solution
        try:
            if solution:
                check = partial(require_nonsingular, system, solution, self.observer)
                self.team.run_collective(check)
        except SingularMatrixError as error:
            self.outcomes[-1] = Outcome.of_error(error, self.observer.log)

    def _save(self, comm: MPI.Intracomm) -> None:
        rank, plan = self.team.rank, self.problem.plan
        standing_by = comm.scan(rank is None)
        if rank is None:
            rank, role = plan.ranks + standing_by - 1, "standby"
        else:
            role = "compute" if rank < plan.compute_ranks else "spare"
        is_whole = not self.team.has_lost_process
        describe = partial(describe_run, self.problem, self.outcomes, is_whole)
        output = Path(self.config.output)
        save_run(self.recorder, comm, output, describe, rank, role, is_whole)
        has_passed = self.outcomes[-1].status == "passed"
        if comm.rank == 0 and self.config.solution and self.solution and has_passed:
            with replacing(Path(self.config.solution)) as temporary, temporary.open("wb") as file:
                np.save(file, self.solution.x[:, 0] if plan.nrhs == 1 else self.solution.x)
