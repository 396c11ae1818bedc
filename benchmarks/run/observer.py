"""The solver's observer during a run: it feeds the recorder, the injector and the progress bar."""

import time
from collections.abc import Sequence

from solvemeter.benchmarks.run.problem import Problem
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.harness.faults.injection import FaultInjector
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.solvers.resilience.team import Team

_PROGRESS_GAP_SECONDS = 0.1


class RunObserver(FaultInjector):
    def __init__(
        self, problem: Problem, team: Team, recorder: Recorder, reporter: Reporter
    ) -> None:
        is_victim = (lambda ranks: team.rank in ranks) if problem.config.kills else None
        super().__init__(problem.faults, team.synchronise, recorder.now_seconds, is_victim)
        self._team, self._recorder, self._reporter = team, recorder, reporter
        self._fraction_done = self._reported_at = 0.0

    def enter_phase(self, name: str) -> None:
        super().enter_phase(name)
        self._recorder.enter_phase(name)
        if name == "diagnose":
            self.note("that second solve is not in the time, energy or memory of this run")
        self._report()

    def enter_part(self, name: str, step: int | None = None) -> None:
        self._recorder.enter_part(name, step)

    def reach_step(self, step: int, steps: int) -> None:
        self._fraction_done = 1 - self._team.plan.method.work_left(1 - step / steps)
        if step == steps or time.monotonic() - self._reported_at > _PROGRESS_GAP_SECONDS:
            self._report()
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
