"""What every process does in a run: solve, verify, and save."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from mpi4py import MPI

from solvemeter.benchmarks.run.observer import RunObserver
from solvemeter.benchmarks.run.preflight import Problem
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.benchmarks.run.result import (
    SOLVING_PHASES,
    Outcome,
    Row,
    describe_outcomes,
)
from solvemeter.benchmarks.run.watchdog import Watchdog
from solvemeter.harness import machine
from solvemeter.harness.efficiency import pop_efficiencies
from solvemeter.harness.launch.processes import SOLVEMETER
from solvemeter.harness.recording.gathering import Gathered, save_run
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.recording.wrapping import wrap
from solvemeter.harness.storage.atomic import replacing
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.checks.refinement import refine
from solvemeter.solvers.checks.singularity import require_nonsingular
from solvemeter.solvers.checks.verification import RESIDUAL_LIMIT, Verification, verify
from solvemeter.solvers.errors import SingularMatrixError, UnrecoverableError
from solvemeter.solvers.methods import scalapack
from solvemeter.solvers.methods.driver import Solution, run_solve
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.resilience.ulfm import UlfmTeam
from solvemeter.solvers.systems.stored import StoredSystem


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
        self.config, self.system, self.plan = problem.config, problem.system, problem.plan
        self.reporter, self.outcomes = reporter, list[Outcome]()
        self.x: Reals
        blas = machine.blas(of_native_library=self.plan.solver == "scalapack")
        self.recorder = Recorder(self.config.measurement, blas)
        if not spawned:
            self.recorder.attach(comm)
            self.recorder.measure_idle(comm)
        self.team = (
            self._ulfm_team(comm, on_timeout, spawned)
            if self.config.kills
            else Team(wrap(comm), self.plan)
        )

    @property
    def has_lost_process(self) -> bool:
        return isinstance(self.team, UlfmTeam) and self.team.has_lost_process

    def run(self) -> bool:
        """Returns whether it passed."""
        try:
            for repetition in range(self.config.repeat):
                if repetition:
                    self.recorder.next_repetition()
                self.outcomes.append(self._solve_once())
                if self.outcomes[-1].status != "passed":
                    break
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

        self.watchdog = Watchdog(
            self.config.recovery_timeout_seconds, on_timeout, lambda: team.standby_processes
        )
        team = UlfmTeam(
            wrap(comm),
            self.plan,
            spawn_command=[*SOLVEMETER, "rank", self.reporter.name, self.config.to_json()],
            spawned=spawned,
            on_change=on_change,
            deadline=self.watchdog.deadline,
        )
        return team

    def _solve_once(self) -> Outcome:
        team, faults = self.team, self.config.schedule(self.plan)
        self.observer = RunObserver(team, self.recorder, self.reporter, faults, self.config.kills)
        self.recorder.enter_phase("standby" if team.is_replacement else "generate")
        team.assemble()
        solve = scalapack.run_solve if self.plan.solver == "scalapack" else run_solve
        try:
            return self._judge(solve(self.system, team, self.observer))
        except (SingularMatrixError, UnrecoverableError) as error:
            status = "singular" if isinstance(error, SingularMatrixError) else "unrecoverable"
            return Outcome(status, self.observer.log, str(error))

    def _judge(self, solution: Solution) -> Outcome:
        self.observer.enter_phase("verify")
        if isinstance(self.system, StoredSystem):
            self.team.run_collective(lambda comm: require_nonsingular(self.system, solution, comm))
        self.x = solution.x
        check = self._verify()
        if not check.passed and self.plan.solver == "ime" and self.observer.log.losses:
            self.observer.note(
                f"recovery left a residual of {check.residual:.3g}, so x was refined"
            )
            self.observer.enter_phase("refine")
            self.x = self.team.run_collective(
                lambda comm: refine(self.system, solution.x, self.plan, comm)
            )
            check = self._verify()
        error = f"the scaled residual is {check.residual:.3g}, not below {RESIDUAL_LIMIT:g}"
        return Outcome(
            "passed" if check.passed else "failed",
            self.observer.log,
            None if check.passed else error,
            check.residual,
            check.relative_error,
        )

    def _verify(self) -> Verification:
        self.observer.enter_phase("verify")
        return self.team.run_collective(lambda comm: verify(self.system, self.x, comm))

    def _save(self, comm: MPI.Intracomm) -> None:
        rank, plan = self.team.rank, self.plan
        standing_by = comm.scan(rank is None)
        if rank is None:
            rank, role = plan.ranks + standing_by - 1, "standby"
        else:
            role = "compute" if rank < plan.compute_ranks else "spare"
        save_run(
            self.recorder,
            comm,
            Path(self.config.output),
            kind="solve",
            rank=rank,
            role=role,
            configuration=self.config.record(),
            describe=self._describe,
            has_all_processes=not self.has_lost_process,
        )
        if comm.rank == 0 and self.config.solution and self.outcomes[-1].status == "passed":
            with replacing(Path(self.config.solution)) as temporary, temporary.open("wb") as file:
                np.save(file, self.x[:, 0] if plan.nrhs == 1 else self.x)

    def _describe(self, gathered: Gathered) -> tuple[Row, list[str]]:
        result = describe_outcomes(gathered.writer, self.plan, self.outcomes)
        log, timeline = self.outcomes[-1].log, gathered.writer.timeline
        notes = list(dict.fromkeys(log.notes))

        useful_seconds = gathered.useful_seconds(range(self.plan.compute_ranks), SOLVING_PHASES)
        if self.has_lost_process or self.plan.solver == "scalapack":
            useful_seconds = []
        seconds = np.diff(timeline.boundaries)[np.isin(timeline.phases, SOLVING_PHASES)].sum()
        result |= pop_efficiencies(useful_seconds, float(seconds))

        killed = sorted({rank for loss in log.losses for rank in loss.ranks})
        result["ranks_with_lost_measurements"] = killed if self.config.kills else []
        if self.has_lost_process:
            whose = "a process outside the solve"
            if killed:
                whose = f"rank{'s' * (len(killed) > 1)} {', '.join(map(str, killed))}"
            notes.append(f"the bursts and CPU time of {whose} before dying were lost")
            if not gathered.writer.energy.is_measured:
                notes.append("the estimate of energy lacks that CPU time, and is too low")
        if log.resumed_from_step is not None:
            notes.append(f"resumed after step {log.resumed_from_step}, so there is no rate")
        if log.pending and result["status"] == "passed":
            notes.append(f"{len(log.pending)} of the faults never came due")
        return result, notes
