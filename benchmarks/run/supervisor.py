"""Seeing a run through to a recorded end, over as many tries as it takes.

Open MPI ends a job that loses a host, even under ULFM. So, as with SCR and FTI, a process outside
MPI starts it again.
"""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from solvemeter.benchmarks.run.following import Try, try_once
from solvemeter.benchmarks.run.outputs import RunOutputs
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.benchmarks.run.result import write_crash
from solvemeter.benchmarks.run.tries import Briefing, Progress, new_logbook
from solvemeter.errors import InputError
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.storage.output import Kept
from solvemeter.harness.storage.run_file import read_kept
from solvemeter.solvers.resilience.disk import checkpoints_in

MOST_FRUITLESS_TRIES = 4
_LEAST_ANSWER_SECONDS = 5


class Supervisor:
    def __init__(
        self, problem: Problem, job: Placement, outputs: RunOutputs, reporter: Reporter
    ) -> None:
        self._outputs, self._kept = outputs, Kept(None)
        self._config, self._plan = problem.config, problem.plan
        self._job, self._reporter = job, reporter
        self._launcher = Launcher.asked_by(problem.config)
        self._logbook = new_logbook(problem.config, len(job.hosts))
        self._restarts: list[str] = []
        self._fruitless_tries = 0
        self._began = time.monotonic()

    def run(self) -> Kept:
        """The run is recorded, whatever became of the ranks. Raises `InputError`."""
        try:
            while not self._try():
                self._reporter.note(f"{self._restarts[-1]}; starting again")
        except BaseException:
            self._outputs.publish(self._outputs.drafted() or Kept(None))
            raise
        finally:
            self._logbook.remove()
        return self._outputs.publish(self._kept)

    def _try(self) -> bool:
        """Returns whether the run is recorded."""
        config, briefing = self._config, self._briefing()
        earlier_draft, earlier_checkpoints = self._outputs.draft_version(), self._checkpoints()
        attempt = try_once(config, self._launcher, self._job, briefing, self._reporter)
        if attempt.refusal and not self._restarts:
            raise InputError(attempt.refusal)
        if attempt.refusal:
            error = f"{self._restarts[-1]}, and the run cannot start again: {attempt.refusal}"
            self._record_crash("unrecoverable", error, briefing)
            return True

        # The ranks may have died between their writing and their saying so.
        has_drafted = self._outputs.draft_version() != earlier_draft
        if kept := attempt.kept or (self._outputs.drafted() if has_drafted else None):
            self._kept, result = kept, read_kept(kept).solve
            # A schedule of faults that is beyond the tolerance is meant to fail.
            is_accident = result.status == "unrecoverable" and result.faults_from_outside
            if not (is_accident and (config.checkpoint_dir or attempt.crash)):
                return True
            attempt.error = attempt.crash or result.error or ""
        self._begin_restart_phase()
        lost_hosts = self._drop_lost_hosts()
        # A launcher that never started a process on any host is more likely at fault than they.
        if lost_hosts and (self._job.hosts or attempt.has_begun or self._restarts):
            attempt.status, attempt.error = "unrecoverable", _describe_loss(lost_hosts, attempt)
        has_advanced = lost_hosts or self._checkpoints() != earlier_checkpoints
        self._fruitless_tries = 0 if has_advanced else self._fruitless_tries + 1

        if self._may_restart(attempt, lost_hosts):
            self._restarts.append(attempt.error)
            if config.checkpoint_dir and attempt.has_loaded:  # Until then, they may be another's.
                self._config = structs.replace(config, resume=True)
            return False
        if not kept:
            status = attempt.status or ("unrecoverable" if config.kills else "failed")
            remedy = "; with --checkpoint-dir it would have been started again"
            has_remedy = lost_hosts and self._job.hosts and not config.checkpoint_dir
            error = attempt.error + (remedy if has_remedy else "")
            self._record_crash(status, error, briefing)
        return True

    def _record_crash(self, status: str, error: str, briefing: Briefing) -> None:
        write = partial(write_crash, self._config, self._plan, status, error, briefing)
        self._kept = self._outputs.result.store(write)

    def _may_restart(self, attempt: Try, lost_hosts: list[str]) -> bool:
        """An error of the program's own would only come again."""
        config = self._config
        if attempt.status == "failed" or self._fruitless_tries >= MOST_FRUITLESS_TRIES:
            return False
        if lost_hosts:
            return bool(config.checkpoint_dir and self._job.hosts)
        if attempt.died_in_start:
            return True
        is_protected = config.checkpoint_dir or (config.kills and config.tolerance)
        return bool(is_protected and (attempt.has_begun or attempt.status))

    def _briefing(self) -> Briefing:
        job, seconds = self._job, time.monotonic() - self._began if self._restarts else 0.0
        asked = job.ranks_by_host if job.hosts else {}
        places, restarts = (self._outputs, self._logbook), tuple(self._restarts)
        return Briefing(*places, True, tuple(job.hosts), asked, restarts, seconds)

    def _checkpoints(self) -> list[Path]:
        directory = self._config.checkpoint_dir
        return checkpoints_in(Path(directory)) if directory else []

    def _drop_lost_hosts(self) -> list[str]:
        hosts = self._job.hosts
        seconds = max(self._config.recovery_timeout_seconds / 2, _LEAST_ANSWER_SECONDS)
        self._job = replace(self._job, hosts=self._launcher.living(hosts, seconds))
        return [host for host in hosts if host not in self._job.hosts]

    def _begin_restart_phase(self) -> None:
        if progress := Progress.load(self._logbook):
            timeline = progress.timeline
            timeline.begin("restart", 0, time.time() - timeline.origin_unix_seconds)
            self._logbook.save_progress(progress)


def _describe_loss(hosts: list[str], attempt: Try) -> str:
    """A host may be unreachable for another reason, so the launcher's words are kept."""
    loss = f"{', '.join(hosts)} {'were' if hosts[1:] else 'was'} lost"
    return loss if attempt.has_begun and not attempt.status else f"{loss} ({attempt.error})"
