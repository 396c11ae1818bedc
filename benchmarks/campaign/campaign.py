"""The state of a campaign's jobs, and the operations that submit, follow and cancel them."""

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
    """A campaign, read from its TOML file: the settings, the planned jobs and their journal."""

    def __init__(self, path: Path) -> None:
        self.settings = read_settings(path)
        self.journal = Journal(self.settings.folder)
        self.jobs = plan_jobs(self.settings, self.journal)
        self.scheduler = SCHEDULERS[self.settings.site.scheduler]
        self.cancel_request = self.settings.folder / "cancel"
        self._checkpoint_directories = {job.name: job.run.checkpoint_dir for job in self.jobs}
        self._live: dict[str, str] = {}
        # A command that was already submitted is not checked, so its jobs can still be collected.
        begun = {job.command for job in self.jobs if job.name in self.journal.attempts}
        self.require_runnable([job for job in self.jobs if job.command not in begun])

    def require_runnable(self, jobs: Iterable[Job]) -> None:
        """Raise `InputError` if the command of any of these jobs uses unquoted shell syntax."""
        try:
            for command in dict.fromkeys(job.command for job in jobs if job.command):
                require_no_shell_syntax(command)
        except InputError as error:
            raise InputError(f"{self.settings.path}: {error}") from None

    def script(self, job: Job) -> str:
        """Return the batch script for the job's next attempt."""
        return job_script(job, self.settings, self.journal.next_attempt(job.name))

    def open_attempts(self) -> list[Attempt]:
        """Return the attempts whose end the journal has not recorded, in order of submission."""
        return [attempt for attempt in self.journal.attempts.values() if attempt.status is None]

    def status_of(self, job: Job) -> str:
        """Return a job's status as of the last call of `refresh`, or "planned" if not submitted."""
        attempt = self.journal.attempts.get(job.name)
        return attempt.status or self._live.get(job.name, "queued") if attempt else "planned"

    def due_jobs(self, retried: Collection[str]) -> list[Job]:
        """Return the jobs to submit: those planned, vanished or cancelled, and those to retry.

        `retried` has the statuses of the jobs to retry.
        """
        due = "planned", *INTERRUPTED, *retried
        return [job for job in self.jobs if self.status_of(job) in due]

    def refresh(self, record: bool) -> None:
        """Poll the scheduler, and update the status of every attempt that was still open.

        With `record`, attempts that have ended are written to the journal, which must be locked,
        and the checkpoints of jobs that passed are removed. Raise `InputError` if the campaign's
        scheduler has changed while attempts are open.
        """
        attempts = self.open_attempts()
        if attempts and self.journal.scheduler != self.settings.site.scheduler:
            raise InputError(
                "site.scheduler has changed, but jobs may still be queued with "
                f"{self.journal.scheduler}; change it back, and cancel them"
            )
        queue = self.scheduler.poll(attempts) if attempts else {}
        for attempt in attempts:
            found_id, status = queue.get(attempt.label, (attempt.read(STARTED), None))
            if record and found_id and not attempt.scheduler_id:
                self.journal.accept(attempt, found_id)
            if status is None:
                was_queued = attempt.scheduler_id or found_id
                was_run = was_queued and not self._was_deleted_with_awaited(attempt, queue)
                status = attempt.final_status() if was_run else "planned"
                if record:
                    self._close(attempt, status)
            self._live[attempt.job_name] = status

    def _close(self, attempt: Attempt, status: str) -> None:
        """Record an attempt's final status, and remove the job's checkpoints if it passed.

        The job script removes them itself, unless it is killed first.
        """
        self.journal.close(attempt, status)
        directory = self._checkpoint_directories.get(attempt.job_name)
        if directory and status == "passed":
            shutil.rmtree(attempt.checkpoints(directory), ignore_errors=True)

    def _was_deleted_with_awaited(self, attempt: Attempt, queued_labels: Collection[str]) -> bool:
        """Return whether the scheduler deleted an unstarted attempt with the job it waited for.

        Only some schedulers do that. It is assumed to have happened if the awaited attempt's label
        is not in `queued_labels`.
        """
        is_orphan = attempt.awaited is not None and attempt.awaited not in queued_labels
        return self.scheduler.DELETES_DEPENDANTS and is_orphan and not attempt.has_begun()

    def submit(self, job: Job) -> None:
        """Submit a job, to start after the campaign's last queued job has ended.

        The job's script is written into a new attempt's directory, and the attempt is recorded in
        the journal, which must be locked. Raise `Refused` if the scheduler does not accept the job.
        The attempt then stays open until the next `refresh` records its end.
        """
        awaited = next(reversed(self.open_attempts()), None)
        script, attempt = self.script(job), self.journal.next_attempt(job.name)
        attempt = self.journal.begin(attempt, self.settings.site.scheduler, awaited)
        with naming_failure(attempt.folder / SCRIPT):
            attempt.folder.mkdir(parents=True, exist_ok=True)
            (attempt.folder / SCRIPT).write_text(script, errors="surrogateescape")
            attempt.write_settings(job.specification)
        after_id = awaited.scheduler_id if awaited else None
        with naming_failure(attempt.folder):
            scheduler_id = self.scheduler.submit(attempt, after_id, self.settings.site)
        self.journal.accept(attempt, scheduler_id)
        self._live.pop(job.name, None)

    def withdraw(self) -> int:
        """Cancel all of the campaign's queued and running jobs, and return their number.

        The journal must be locked. The last job is cancelled first, so that cancelling a job does
        not release the job that waits for it.
        """
        self.refresh(record=True)
        attempts = self.open_attempts()[::-1]
        self.scheduler.cancel(attempts)
        for attempt in attempts:
            self._close(attempt, attempt.status_after_cancelling())
        return len(attempts)

    def cancel(self) -> int:
        """Stop the submitter on whichever host it runs, cancel the jobs, and return their count.

        This waits for the journal's lock, and raises `InputError` if the submitter has not released
        it after five minutes.
        """
        deadline = time.monotonic() + _CANCEL_SECONDS
        try:
            while time.monotonic() < deadline:
                with suppress(Busy), self.journal.locked():
                    return self.withdraw()
                self.cancel_request.touch()
                time.sleep(0.1)
        finally:
            self.cancel_request.unlink(missing_ok=True)
        raise InputError(
            "the running campaign submit does not stop; terminate it, and cancel again"
        )
