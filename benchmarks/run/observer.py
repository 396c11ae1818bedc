"""The solver's observer during a run: it feeds the recorder, the injector and the progress bar."""

import time
from collections.abc import Sequence
from dataclasses import replace

from solvemeter.benchmarks.run.problem import Problem
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.benchmarks.run.restarts import can_restart
from solvemeter.harness.faults.injection import FaultInjector
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.spool.events import Faulted
from solvemeter.solvers.resilience.team import Team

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
