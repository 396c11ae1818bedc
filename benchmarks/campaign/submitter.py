"""Submitting a campaign's jobs, a limited number at a time, until all of them have run."""

import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.job import Job
from solvemeter.benchmarks.campaign.schedulers.base import Refused

_LONGEST_BACKOFF_SECONDS = 300
_CANCEL_POLL_SECONDS = 0.1
_IN_QUEUE = ("queued", "running")


@dataclass
class Submitter:
    """The loop that keeps the scheduler's queue filled with a campaign's jobs.

    `progress` is called after each poll of the queue, and `note` with each message for the user.
    """

    campaign: Campaign
    progress: Callable[[], None]
    note: Callable[[str], None]
    _submitted: list[Job] = field(default_factory=list)

    def run(self, retried: Collection[str], wait: bool) -> None:
        """Submit once each job that is planned or interrupted, or whose status is in `retried`.

        With `wait`, return when all jobs have ended. Otherwise return as soon as the queue has been
        filled, leaving unsubmitted the jobs that do not fit. Raise `Refused` if the scheduler keeps
        refusing while none of the jobs is queued. Ctrl-C cancels a local job, but leaves the jobs
        on a cluster running.
        """
        campaign = self.campaign
        with campaign.journal.locked():
            campaign.cancel_request.unlink(missing_ok=True)
            campaign.refresh(record=True)
            self._submitted = [j for j in campaign.jobs if campaign.status_of(j) in _IN_QUEUE]
            due = campaign.due_jobs(retried)
            campaign.require_runnable(due)
            try:
                self._feed(deque(due), wait)
            except KeyboardInterrupt:
                # Ctrl-C cancels a local job. Jobs on a cluster continue without the submitter.
                if campaign.settings.site.is_local:
                    campaign.withdraw()
                raise

    def _feed(self, due: deque[Job], wait: bool) -> None:
        """Poll the queue and submit the due jobs, until done or until `campaign cancel` asks.

        With `wait`, it is done when all jobs have ended, and otherwise once the queue has been
        filled.
        """
        campaign, refusals, began = self.campaign, 0, time.monotonic()
        while not campaign.cancel_request.exists():
            try:
                campaign.refresh(record=True)
                self._reschedule_dropped_jobs(due)
                self._fill_window(due)
                refusals = 0
            except Refused as refusal:
                refusals += 1
                # While jobs are queued, a refusal may come from a queue limit that will clear.
                is_queued = any(attempt.scheduler_id for attempt in campaign.open_attempts())
                if not is_queued and refusals > campaign.settings.site.submit_retries:
                    raise
                if refusals == 1:
                    self.note(f"{refusal}; trying again")
            self.progress()
            is_queued = any(attempt.scheduler_id for attempt in campaign.open_attempts())
            if (is_queued and not wait) or not (due or is_queued or self._submitted):
                return
            # Poll often at first, and less often later to spare the scheduler.
            age_seconds = time.monotonic() - began
            pause_seconds = min(0.5 + age_seconds / 30, campaign.scheduler.LONGEST_POLL_SECONDS)
            if refusals and not is_queued:
                pause_seconds = min(2 ** (refusals - 1), _LONGEST_BACKOFF_SECONDS)
            self._pause(pause_seconds)

    def _reschedule_dropped_jobs(self, due: deque[Job]) -> None:
        """Put jobs back at the front of `due` if they never reached the queue or left it unrun."""
        statuses = [(job, self.campaign.status_of(job)) for job in self._submitted]
        due.extendleft(job for job, status in reversed(statuses) if status == "planned")
        self._submitted = [job for job, status in statuses if status in _IN_QUEUE]

    def _fill_window(self, due: deque[Job]) -> None:
        """Submit due jobs until the queue holds as many as the site and the scheduler allow."""
        campaign = self.campaign
        window = min(campaign.settings.site.window, campaign.scheduler.MAX_QUEUED)
        while (
            due and len(campaign.open_attempts()) < window and not campaign.cancel_request.exists()
        ):
            self._submitted.append(due.popleft())
            campaign.submit(self._submitted[-1])

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.campaign.cancel_request.exists():
            time.sleep(_CANCEL_POLL_SECONDS)
