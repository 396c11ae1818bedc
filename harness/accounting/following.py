"""Following one job on a node: the CPU time of its cgroup, and whether it is still there."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

from solvemeter.harness.accounting import schedulers
from solvemeter.harness.accounting.shares import Share
from solvemeter.harness.accounting.sharing import Tally

# The scheduler is asked about a job that shows no CPU time at half the job's age, within these
# limits. It is asked sooner if the answer is urgent.
_ASKING_SECONDS, _URGENT_ASKING_SECONDS = (30, 600), 10
# LSF calls a job done before it runs the job's last hook.
_LAST_HOOK_DELAY_SECONDS = {"lsf": 30}


@dataclass
class FollowedJob:
    """A job on this node. `variables` are those of its first hook, whose event is in `begin_file`.

    A job can leave without its last hook, as when its node is declared down. It is then `lost_at`
    some time, and keeps only `last_confirmed`, which is its share when it was last known to run.
    """

    tally: Tally
    node: str
    variables: schedulers.Variables
    begin_file: Path
    reply_file: Path | None = None
    last_confirmed: Share | None = None
    lost_at: float = math.inf
    _checked_at: float = -math.inf
    _checked_cgroup_seconds: float = math.inf
    _cgroup: Path | None = None
    _cgroup_seconds: float = 0

    @property
    def is_running(self) -> bool:
        return self.tally.ended == math.inf

    def read_cgroup(self, is_first: bool = False) -> None:
        """Add a reading of the job's CPU time, if it has a cgroup now.

        A scheduler may create the cgroup after the first hook, and again for each step. Such a
        cgroup counts from 0, whereas one that exists at the `is_first` reading counts from then.
        """
        self._cgroup = self._cgroup or schedulers.find_cgroup(self.tally.job)
        seconds = schedulers.read_cpu_seconds(self._cgroup) if self._cgroup else None
        now, readings, earlier = time.monotonic(), self.tally.cpu_readings, self._cgroup_seconds
        if seconds is None:
            self._cgroup, self._cgroup_seconds = None, 0
            readings += [(now, readings[-1][1])] if readings else []
            return
        used = seconds - earlier if seconds >= earlier else seconds
        readings += [] if readings or is_first else [(self.tally.start, 0.0)]
        readings.append((now, 0.0 if is_first else readings[-1][1] + used))
        self._cgroup_seconds = seconds

    def check_presence(self, is_urgent: bool) -> None:
        """Find out whether the job is still on the node, from its CPU time or its scheduler."""
        now, (shortest, longest) = time.monotonic(), _ASKING_SECONDS
        age = now - self.tally.began
        interval = _URGENT_ASKING_SECONDS if is_urgent else min(max(shortest, age / 2), longest)
        # A cgroup may be left behind, so only one whose CPU time grows shows that the job runs.
        if self._cgroup_seconds > self._checked_cgroup_seconds:
            self._checked_at = now
            self.note_presence(True)
        elif now - self._checked_at > interval and (is_urgent or age > interval):
            self._checked_at, scheduler = now, self.tally.job.scheduler
            self.note_presence(schedulers.is_on_node(scheduler, self.variables, self.node))
        self._checked_cgroup_seconds = self._cgroup_seconds

    def note_presence(self, is_present: bool | None) -> None:
        """Note whether the job is on the node now. None means that this is not known."""
        if is_present:
            self.last_confirmed, self.lost_at = self.tally.share(self.node, "lost"), math.inf
        elif is_present is not None:
            delay = _LAST_HOOK_DELAY_SECONDS.get(self.tally.job.scheduler, 0)
            self.lost_at = min(self.lost_at, time.monotonic() + delay)
