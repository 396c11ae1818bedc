"""Where a campaign's jobs stand, and the steps that move them on."""

import shutil
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from solvemeter.benchmarks.campaign.attempt import INTERRUPTED, SCRIPT, STARTED, Attempt
from solvemeter.benchmarks.campaign.job import Job
from solvemeter.benchmarks.campaign.journal import Busy, Journal
from solvemeter.benchmarks.campaign.schedulers import SCHEDULERS
from solvemeter.benchmarks.campaign.script import job_script
from solvemeter.benchmarks.campaign.settings import read_settings
from solvemeter.benchmarks.campaign.sweep import plan_jobs
from solvemeter.benchmarks.campaign.user_command import require_no_shell_syntax
from solvemeter.errors import InputError
from solvemeter.harness.storage.output import naming_failure

_CANCEL_SECONDS = 300


class Campaign:
    def __init__(self, path: Path) -> None:
        self.settings = read_settings(path)
        self.journal = Journal(self.settings.folder)
        self.jobs = plan_jobs(self.settings, self.journal)
        self.scheduler = SCHEDULERS[self.settings.site.scheduler]
        self.cancel_request = self.settings.folder / "cancel"
        self._checkpoint_directories = {job.name: job.run.checkpoint_dir for job in self.jobs}
        self._live: dict[str, str] = {}
        # Jobs that have run can be followed and collected, whatever their command holds.
        begun = {job.command for job in self.jobs if job.name in self.journal.attempts}
        self.require_runnable([job for job in self.jobs if job.command not in begun])

    def require_runnable(self, jobs: Iterable[Job]) -> None:
        """Refuse jobs whose command would need a shell."""
        try:
            for command in dict.fromkeys(job.command for job in jobs if job.command):
                require_no_shell_syntax(command)
        except InputError as error:
            raise InputError(f"{self.settings.path}: {error}") from None

    def script(self, job: Job) -> str:
        return job_script(job, self.settings, self.journal.next_attempt(job.name))

    def open_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.journal.attempts.values() if attempt.status is None]

    def status_of(self, job: Job) -> str:
        """As of the last `refresh`."""
        attempt = self.journal.attempts.get(job.name)
        return attempt.status or self._live.get(job.name, "queued") if attempt else "planned"

    def due_jobs(self, retried: Collection[str]) -> list[Job]:
        due = "planned", *INTERRUPTED, *retried
        return [job for job in self.jobs if self.status_of(job) in due]

    def refresh(self, record: bool) -> None:
        """Ask the batch system. To `record` what has ended, the journal must be locked."""
        attempts = self.open_attempts()
        if attempts and self.journal.scheduler != self.settings.site.scheduler:
            remedy = "set site.scheduler back, and cancel them"
            raise InputError(f"jobs may still be with {self.journal.scheduler}; {remedy}")
        queue = self.scheduler.poll(attempts) if attempts else {}
        for attempt in attempts:
            found_id, status = queue.get(attempt.label, (attempt.read(STARTED), None))
            if record and found_id and not attempt.scheduler_id:
                self.journal.accept(attempt, found_id)
            if status is None:
                was_queued = attempt.scheduler_id or found_id
                had_turn = was_queued and not self._went_with_awaited(attempt, queue)
                status = attempt.final_status() if had_turn else "planned"
                if record:
                    self._close(attempt, status)
            self._live[attempt.job_name] = status

    def _close(self, attempt: Attempt, status: str) -> None:
        """Record an attempt's end. A script that was killed has not removed its checkpoints."""
        self.journal.close(attempt, status)
        directory = self._checkpoint_directories.get(attempt.job_name)
        if directory and status == "passed":
            shutil.rmtree(attempt.checkpoints(directory), ignore_errors=True)

    def _went_with_awaited(self, attempt: Attempt, queued_labels: Collection[str]) -> bool:
        """Whether the batch system deleted it, unrun, because of the job that it waited for."""
        is_orphan = attempt.awaited is not None and attempt.awaited not in queued_labels
        return self.scheduler.DELETES_DEPENDANTS and is_orphan and not attempt.has_begun()

    def submit(self, job: Job) -> None:
        """Queue a job behind the last one that is still there. Raises `Refused`."""
        awaited = next(reversed(self.open_attempts()), None)
        script, attempt = self.script(job), self.journal.next_attempt(job.name)
        attempt = self.journal.begin(attempt, self.settings.site.scheduler, awaited)
        with naming_failure(attempt.folder / SCRIPT):
            attempt.folder.mkdir(parents=True, exist_ok=True)
            (attempt.folder / SCRIPT).write_text(script, errors="surrogateescape")
        after_id = awaited.scheduler_id if awaited else None
        with naming_failure(attempt.folder):
            scheduler_id = self.scheduler.submit(attempt, after_id, self.settings.site)
        self.journal.accept(attempt, scheduler_id)
        self._live.pop(job.name, None)

    def withdraw(self) -> int:
        """Take every job out of the queue, the last first so that none is set free. Locked."""
        self.refresh(record=True)
        attempts = self.open_attempts()[::-1]
        self.scheduler.cancel(attempts)
        for attempt in attempts:
            self._close(attempt, attempt.status_after_cancelling())
        return len(attempts)

    def cancel(self) -> int:
        """Stop the submitter, on whichever host it runs, and withdraw the jobs."""
        deadline = time.monotonic() + _CANCEL_SECONDS
        try:
            while time.monotonic() < deadline:
                with suppress(Busy), self.journal.locked():
                    return self.withdraw()
                self.cancel_request.touch()
                time.sleep(0.1)
        finally:
            self.cancel_request.unlink(missing_ok=True)
        raise InputError("the submitter does not stop; end it, and cancel again")
