"""The accounting service of one node, which samples its meters and follows the hooks' events.

The first hook starts the service, and it then keeps running. A hook never waits for Python or for
a shared file system: it writes an event into the node's state directory, and wakes the service
through a named pipe there. A running job's first event stays in that directory, so that a service
that replaces a dead one continues with the job.
"""

import math
import os
import select
import signal
import syslog
import time
from bisect import bisect
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from solvemeter.errors import InputError
from solvemeter.harness.accounting import schedulers
from solvemeter.harness.accounting.directory import LONGEST_PUBLISHING_SECONDS
from solvemeter.harness.accounting.publisher import Publisher
from solvemeter.harness.accounting.shares import Job, Share
from solvemeter.harness.accounting.sharing import Tally, settle
from solvemeter.harness.launch.signals import TERMINATING_SIGNALS, catching_signals
from solvemeter.harness.machine import read_text
from solvemeter.harness.meters.base import DiscoverySettings
from solvemeter.harness.meters.sample_log import NodeSamples, Series
from solvemeter.harness.meters.sampler import Sampler
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.locks import living_process, name_of_this_process

# The energy is split this often, and also whenever a job begins or ends.
_SETTLE_SECONDS = 5
# The split waits this long for a slow meter's next reading, and then assumes its recent power. It
# is less patient while a hook waits for a job's share.
_METER_PATIENCE_SECONDS, _HOOK_PATIENCE_SECONDS = 30, 2
_HISTORY_SECONDS, _URGENT_POLL_SECONDS, _STOP_SECONDS, _DAY_SECONDS = 60, 0.05, 20, 86400


class ServiceSettings(Struct, frozen=True):
    """The settings of the service, which a hook holds as JSON."""

    scheduler: str
    directory: str
    options: MeasurementOptions


@dataclass
class _FollowedJob:
    """A job on this node, with the files of its events and the last reading of its cgroup."""

    tally: Tally
    begin_file: Path
    reply_file: Path | None = None
    cgroup: Path | None = None
    cgroup_seconds: float = 0

    def read_cgroup(self, now: float, is_first: bool = False) -> None:
        """Add a reading of the job's CPU time, if it has a cgroup now.

        A scheduler may create the cgroup after the first hook, and again for each step. Such a
        cgroup counts from 0, whereas one that exists at the `is_first` reading counts from then.
        """
        self.cgroup = self.cgroup or schedulers.find_cgroup(self.tally.job)
        seconds = schedulers.read_cpu_seconds(self.cgroup) if self.cgroup else None
        readings = self.tally.cpu_readings
        if seconds is None:
            self.cgroup, self.cgroup_seconds = None, 0
            readings += [(now, readings[-1][1])] if readings else []
            return
        used = seconds - self.cgroup_seconds if seconds >= self.cgroup_seconds else seconds
        readings += [] if readings or is_first else [(self.tally.start, 0.0)]
        readings.append((now, 0.0 if is_first else readings[-1][1] + used))
        self.cgroup_seconds = seconds


class _Service:
    """The state of a node's service, whose `step` is called after each event and each interval."""

    def __init__(self, settings: ServiceSettings, state: Path, node: str) -> None:
        self._settings, self._state, self._node = settings, state, node
        self._lines, self._samples = deque[str](), NodeSamples()
        self.sampler = Sampler(DiscoverySettings(settings.options), self._lines.append)
        self.publisher = Publisher(Path(settings.directory), node)
        self._started = self._settled = self._published = self._last_event = time.monotonic()
        self._cgroups_read = self._started
        self._jobs: list[_FollowedJob] = []
        self._idle = self._new_tally(Job(scheduler=settings.scheduler), self._started)
        self._seen_events: set[Path] = set()
        self._has_news = True

    @property
    def is_waiting_for_meters(self) -> bool:
        """Whether a job has begun or ended since the time up to which the energy is split."""
        return self._last_event >= self._settled

    def step(self, is_last: bool = False) -> None:
        """Take in the new events and readings, and split and publish the energy if that is due."""
        now = time.monotonic()
        is_hook_writing = self._is_hook_writing()
        self._read_events()
        is_old = now - self._cgroups_read >= self._settings.options.sample_seconds / 2
        if is_old or is_last or self._last_event > self._cgroups_read:
            self._cgroups_read = now
            for job in self._jobs:
                job.read_cgroup(time.monotonic())
        while self._lines:
            self._samples.add(self._lines.popleft())
        until = self._sampled_until(now)
        is_due = is_last or self.is_waiting_for_meters or until > self._settled + _SETTLE_SECONDS
        if is_due and until > self._settled and not is_hook_writing:
            since = max(self._started, until - _HISTORY_SECONDS)
            tallies = [job.tally for job in self._jobs]
            settle(self._samples, tallies, self._idle, since, (self._settled, until))
            self._settled = until
            self._forget_before(until - 2 * _HISTORY_SECONDS)
        if is_due:
            self._publish(is_last)

    def _is_hook_writing(self) -> bool:
        """Return whether a hook is writing an event, whose time may already be past."""
        with suppress(FileNotFoundError):
            ages = (time.time() - draft.stat().st_mtime for draft in self._state.glob("*.draft"))
            return any(0 <= age < _HOOK_PATIENCE_SECONDS for age in ages)
        return False

    def _read_events(self) -> None:
        """Begin and end the jobs for which hooks have written events, in order of time."""
        files, events = set(self._state.glob("*.event")), []
        for path in files - self._seen_events:
            pairs = (pair.partition("=") for pair in read_text(path).split("\0"))
            variables = {name: value for name, _, value in pairs}
            # A hook reads /proc/uptime, which also counts the time that the machine was suspended.
            moment = float(variables["uptime"]) - _suspended_seconds()
            events.append((moment, variables["event"] == "end", path, variables))
        self._seen_events = files
        if events:
            self._last_event = time.monotonic()
            self.sampler.sample_now()
        for moment, is_end, path, variables in sorted(events, key=lambda event: event[:3]):
            job_id = schedulers.job_id_of(self._settings.scheduler, variables)
            # A job that begins again was requeued, and its earlier run's last hook did not run.
            for job in self._jobs:
                if job.tally.job.job_id == job_id and job.tally.ended == math.inf:
                    self._end(job, moment, variables if is_end else None, path)
            if job_id and not is_end:
                self._begin(moment, variables, path)
            else:
                path.unlink()
            self._has_news = True

    def _begin(self, moment: float, variables: schedulers.Variables, path: Path) -> None:
        scheduler = self._settings.scheduler
        # A job of an earlier service may have ended without a hook, as when its node went down.
        is_old = moment < self._started - _HOOK_PATIENCE_SECONDS
        if is_old and schedulers.has_left(scheduler, variables, self._node):
            path.unlink()
            return
        description = schedulers.describe(scheduler, variables, self._node)
        self._jobs.append(job := _FollowedJob(self._new_tally(description, moment), path))
        job.read_cgroup(time.monotonic(), is_first=True)

    def _end(
        self, job: _FollowedJob, moment: float, variables: schedulers.Variables | None, path: Path
    ) -> None:
        tally = job.tally
        tally.ended = max(moment, tally.start, self._settled)
        job.begin_file.unlink(missing_ok=True)
        if variables:
            tally.job.status, tally.job.exit_code = schedulers.outcome(variables)
            job.reply_file = path.with_suffix(".reply") if variables["wants_reply"] else None

    def _new_tally(self, job: Job, began: float) -> Tally:
        began_unix_seconds = time.time() - (time.monotonic() - began)
        return Tally(job, began, max(began, self._settled), began_unix_seconds)

    def _sampled_until(self, now: float) -> float:
        """Return the time up to which the cgroups and the meters, unless overdue, are read."""
        last_readings = (
            _last_exact_reading(series)
            for series in self._samples.series.values()
            if series.times_ns and series.sensor.quantity in ("energy", "power")
        )
        has_waiting_hook = any(job.reply_file for job in self._jobs)
        patience = _HOOK_PATIENCE_SECONDS if has_waiting_hook else _METER_PATIENCE_SECONDS
        return min(self._cgroups_read, max(min(last_readings, default=now), now - patience))

    def _forget_before(self, moment: float) -> None:
        """Drop the older readings, except the last few, which bridge the gap to the newer ones."""
        for series in self._samples.series.values():
            old = max(bisect(series.times_ns, moment * 1e9) - 3, 0)
            del series.times_ns[:old], series.values[:old]
        for readings in (job.tally.cpu_readings for job in self._jobs):
            del readings[: max(bisect(readings, (self._settled, 0.0)) - 1, 0)]

    def _publish(self, is_last: bool) -> None:
        """Publish the shares if a job has begun or ended, or if the last ones have grown old."""
        final = [self._finish(job) for job in self._jobs if job.tally.ended <= self._settled]
        self._jobs = [job for job in self._jobs if job.tally.ended > self._settled]
        # The idle rest gets a record for each day, so that no record stays open for months.
        if self._idle.began_unix_seconds // _DAY_SECONDS != time.time() // _DAY_SECONDS:
            final.append(self._idle.share(self._node, "ended"))
            self._idle = self._new_tally(self._idle.job, self._settled)
        # A young job is published more often, so that a crash loses only a small part of it.
        ages = (job.tally.seconds / 10 for job in self._jobs)
        is_old = self._settled - self._published >= min([LONGEST_PUBLISHING_SECONDS, *ages])
        if not (final or is_last or self._has_news or (is_old and not self.is_waiting_for_meters)):
            return
        tallies = [self._idle, *(job.tally for job in self._jobs)]
        running = [tally.share(self._node, "cut" if is_last else "running") for tally in tallies]
        self.publisher.publish(*((final + running, []) if is_last else (final, running)))
        self._published, self._has_news = self._settled, False

    def _finish(self, job: _FollowedJob) -> Share:
        """Return the share of a job that has ended, and give it to the hook if that waits."""
        share = job.tally.share(self._node, "ended")
        if job.reply_file:
            (draft := job.reply_file.with_suffix(".draft")).write_bytes(msgspec.json.encode(share))
            draft.replace(job.reply_file)
        return share


def serve(settings: ServiceSettings, state: Path, node: str) -> None:
    """Run a node's service until a terminating signal arrives.

    The hook that starts it holds the lock in the directory `state` for it. Errors go to syslog.
    """
    syslog.openlog("solvemeter", syslog.LOG_PID, syslog.LOG_DAEMON)
    os.umask(0o022)
    wake = os.open(state / "wake", os.O_RDWR | os.O_NONBLOCK)
    try:
        with catching_signals(TERMINATING_SIGNALS) as signals:
            signals.listener = lambda _: _nudge(wake)
            service = _Service(settings, state, node)
            (state / "ready").write_text(name_of_this_process())
            while not signals.received:
                service.step()
                is_urgent = service.is_waiting_for_meters
                seconds = _URGENT_POLL_SECONDS if is_urgent else settings.options.sample_seconds
                if select.select([wake], [], [], seconds)[0]:
                    os.read(wake, 65536)
            service.sampler.stop()
            service.step(is_last=True)
            if not service.publisher.wait(_STOP_SECONDS):
                syslog.syslog(syslog.LOG_ERR, "the service stops with shares that are unpublished")
    except Exception as error:
        syslog.syslog(syslog.LOG_ERR, f"the accounting service has failed: {error!r}")
        raise


def stop_service(states: Path) -> bool:
    """Stop this node's service, and return whether there was one.

    `states` is the directory that the hook keeps its state below. Raise `InputError` if it cannot
    be read, or if the service does not stop.
    """
    if states.exists() and not os.access(states, os.R_OK):
        raise InputError(f"cannot read {states}; run this as the user that runs the hooks")
    name = next(filter(living_process, map(read_text, states.glob("*/ready"))), "")
    if not (process := living_process(name)):
        return False
    process.send_signal(signal.SIGTERM)
    deadline = time.monotonic() + 2 * _STOP_SECONDS
    while living_process(name):
        if time.monotonic() > deadline:
            raise InputError(f"the service (process {process.pid}) does not stop; kill it")
        time.sleep(_URGENT_POLL_SECONDS)
    return True


def _last_exact_reading(series: Series) -> float:
    """Return the time of a sensor's last reading, or of the last step of a coarse counter."""
    last = len(series.values) - 1
    while series.sensor.may_be_coarse and last and series.values[last] == series.values[last - 1]:
        last -= 1
    return series.times_ns[last] / 1e9


def _suspended_seconds() -> float:
    """Return how far the boot clock is ahead of the monotonic one."""
    # A delay between the two readings lowers the difference, so the largest is the best.
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic() for _ in range(3))


def _nudge(pipe: int) -> None:
    with suppress(BlockingIOError):
        os.write(pipe, b"\n")
