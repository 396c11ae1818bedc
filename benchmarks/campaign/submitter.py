"""Keeping a window of jobs in the queue until the campaign is over."""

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
    """`progress` is called after each look at the queue."""

    campaign: Campaign
    progress: Callable[[], None]
    note: Callable[[str], None]
    _submitted: list[Job] = field(default_factory=list)

    def run(self, retried: Collection[str], wait: bool) -> None:
        """Each job gets one turn. Raises `Refused` if nothing is queued and nothing can be."""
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
                # Ctrl-C frees this machine. Jobs in a real queue go on without their submitter.
                if campaign.settings.site.is_local:
                    campaign.withdraw()
                raise

    def _feed(self, due: deque[Job], wait: bool) -> None:
        campaign, refusals, began = self.campaign, 0, time.monotonic()
        while not campaign.cancel_request.exists():
            try:
                campaign.refresh(record=True)
                self._take_back_lost_turns(due)
                self._fill_window(due)
                refusals = 0
            except Refused as refusal:
                refusals += 1
                # With jobs of ours in the queue, a refusal may be its limit, which will pass.
                is_queued = any(attempt.scheduler_id for attempt in campaign.open_attempts())
                if not is_queued and refusals > campaign.settings.site.submit_retries:
                    raise
                if refusals == 1:
                    self.note(f"{refusal}; trying again")
            self.progress()
            is_queued = any(attempt.scheduler_id for attempt in campaign.open_attempts())
            if (is_queued and not wait) or not (due or is_queued or self._submitted):
                return
            # A young campaign is watched closely, and an old one spares the batch system.
            age_seconds = time.monotonic() - began
            pause_seconds = min(0.5 + age_seconds / 30, campaign.scheduler.LONGEST_POLL_SECONDS)
            if refusals and not is_queued:
                pause_seconds = min(2 ** (refusals - 1), _LONGEST_BACKOFF_SECONDS)
            self._pause(pause_seconds)

    def _take_back_lost_turns(self, due: deque[Job]) -> None:
        """The queue has just told which submissions failed, and which jobs it dropped unrun."""
        statuses = [(job, self.campaign.status_of(job)) for job in self._submitted]
        due.extendleft(job for job, status in reversed(statuses) if status == "planned")
        self._submitted = [job for job, status in statuses if status in _IN_QUEUE]

    def _fill_window(self, due: deque[Job]) -> None:
        campaign = self.campaign
        window = min(campaign.settings.site.window, campaign.scheduler.MOST_QUEUED)
        while (
            due and len(campaign.open_attempts()) < window and not campaign.cancel_request.exists()
        ):
            self._submitted.append(due.popleft())
            campaign.submit(self._submitted[-1])

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.campaign.cancel_request.exists():
            time.sleep(_CANCEL_POLL_SECONDS)
