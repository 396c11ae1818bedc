"""The accounting service of one node, which samples its meters and follows the hooks' events.

The first hook starts the service, and it then keeps running. A hook does not wait for the
shared file system: it writes an event into the node's state directory, and wakes the service
through a named pipe there. A running job's first event stays in that directory, so that a service
that replaces a dead one continues with the job.
"""

import math
import os
import select
import syslog
import time
from bisect import bisect
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from solvemeter.errors import InputError
from solvemeter.harness.accounting import schedulers
from solvemeter.harness.accounting.directory import LONGEST_PUBLISHING_SECONDS
from solvemeter.harness.accounting.following import FollowedJob
from solvemeter.harness.accounting.metering import Metering
from solvemeter.harness.accounting.publisher import Publisher
from solvemeter.harness.accounting.shares import Job, Share
from solvemeter.harness.accounting.sharing import Tally, settle
from solvemeter.harness.launch.signals import TERMINATING_SIGNALS, catching_signals
from solvemeter.harness.machine import read_text
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.locks import living_process, name_of_this_process, terminate

# The energy is split this often, and also whenever a job begins or ends.
_SETTLE_SECONDS = 5
# A counter that is read for less time than this may not have advanced yet.
_WARM_UP_SECONDS = 0.5
# The split waits this long for a slow meter's next reading, and then assumes its recent power. It
# is less patient while a hook waits for a job's share.
_METER_PATIENCE_SECONDS, _HOOK_PATIENCE_SECONDS = 30, 2
# A job that began this shortly before a list of the node's jobs may be missing from it.
_LISTING_SECONDS = 60
_URGENT_POLL_SECONDS, _STOP_SECONDS, _DAY_SECONDS = 0.05, 20, 86400


class ServiceSettings(Struct, frozen=True):
    """The settings of the service, which a hook holds as JSON."""

    scheduler: str
    directory: str
    options: MeasurementOptions


class _Service:
    """The state of a node's service, whose `step` is called after each event and each interval."""

    def __init__(self, settings: ServiceSettings, state: Path, node: str) -> None:
        self._settings, self._state, self._node = settings, state, node
        self.metering = Metering(settings.options)
        self.publisher = Publisher(Path(settings.directory), node)
        self._started = self._settled = self._published = time.monotonic()
        self._cgroups_read = self._last_event = self._started
        self._jobs: list[FollowedJob] = []
        self._idle = self._new_tally(Job(scheduler=settings.scheduler), self._started)
        self._seen_events: set[Path] = set()
        self._has_news = True

    @property
    def is_waiting_for_meters(self) -> bool:
        """Whether a job has begun or ended since the time up to which the energy is split."""
        return self._last_event >= self._settled

    def step(self, is_last: bool = False) -> None:
        """Take in the new events and readings, and split and publish the energy if that is due."""
        now, is_hook_writing = time.monotonic(), self._is_hook_writing()
        self._read_events()
        is_old = now - self._cgroups_read >= self._settings.options.sample_seconds / 2
        if is_old or is_last or self._last_event > self._cgroups_read:
            self._cgroups_read = now
            for job in self._jobs:
                job.read_cgroup()
        has_waiting_hook = any(job.reply_file for job in self._jobs)
        patience = (
            _HOOK_PATIENCE_SECONDS if has_waiting_hook or is_last else _METER_PATIENCE_SECONDS
        )
        until = min(self._cgroups_read, self.metering.read_until(now, patience))
        if is_last or self.is_waiting_for_meters or until > self._settled + _SETTLE_SECONDS:
            is_warm = is_last or until > self._started + _WARM_UP_SECONDS
            if until > self._settled and is_warm and not is_hook_writing:
                self._settle(until)
            self._publish(is_last)

    def _is_hook_writing(self) -> bool:
        """Return whether a hook is writing an event, whose time may already be past."""
        with suppress(FileNotFoundError):
            ages = (time.time() - draft.stat().st_mtime for draft in self._state.glob("*.draft"))
            return any(0 <= age < _HOOK_PATIENCE_SECONDS for age in ages)
        return False

    def _read_events(self) -> None:
        """Apply the events that hooks have written, in order of time, and drop any lost job.

        A job counts as lost only after the events are read again, since its last hook may have
        run just before the scheduler was asked.
        """
        has_begun = False
        while events := self._new_events():
            self._last_event, self._has_news = time.monotonic(), True
            self.metering.sampler.sample_now()
            for moment, path, variables in events:
                self._apply(moment, path, variables)
            # A job that has left unnoticed must not take a part of a new job's energy.
            newest = max((at for at, _, each in events if each["event"] == "begin"), default=None)
            if newest is not None and not has_begun:
                has_begun = True
                self._check_presence(max(newest, self._started) - _HOOK_PATIENCE_SECONDS)
        for job in self._jobs:
            if job.is_running and job.lost_at <= time.monotonic():
                self._end(job, self._settled)

    def _new_events(self) -> list[tuple[float, Path, schedulers.Variables]]:
        """Return the time, file and variables of each event that is new, the earliest first."""
        files, events = set(self._state.glob("*.event")), []
        for path in files - self._seen_events:
            pairs = (pair.partition("=") for pair in read_text(path).split("\0"))
            variables = {name: value for name, _, value in pairs}
            # A hook reads /proc/uptime, which also counts the time that the machine was suspended.
            order = float(variables["uptime"]), path.stat().st_mtime_ns, variables["event"]
            events.append((order, path, variables))
        self._seen_events, suspended_seconds = files, _suspended_seconds()
        events.sort(key=lambda event: event[0])
        return [
            (order[0] - suspended_seconds, path, variables) for order, path, variables in events
        ]

    def _apply(self, moment: float, path: Path, variables: schedulers.Variables) -> None:
        """Apply one event, which is a job's `begin` or `end`, or a `list` of the node's jobs."""
        scheduler, event = self._settings.scheduler, variables["event"]
        job_id = schedulers.job_id_of(scheduler, variables)
        for job in (job for job in self._jobs if job.is_running):
            if event == "list" and job.tally.began < moment - _LISTING_SECONDS:
                job.note_presence(job.tally.job.job_id in variables["JOBS_ON_NODE"].split())
            elif job.tally.job.job_id == job_id and event == "end":
                job.lost_at = math.inf
                job.tally.job.status, job.tally.job.exit_code = schedulers.outcome(variables)
                job.reply_file = path.with_suffix(".reply") if variables["wants_reply"] else None
                self._end(job, moment)
            elif job.tally.job.job_id == job_id:  # The earlier run's last hook did not run.
                job.lost_at = moment
                self._end(job, moment)
        if job_id and event == "begin":
            tally = self._new_tally(schedulers.describe(scheduler, variables, self._node), moment)
            tally.hook_call = path.stem[:8]
            self._jobs.append(FollowedJob(tally, self._node, variables, path))
            self._jobs[-1].read_cgroup(is_first=True)
        else:
            path.unlink()

    def _end(self, job: FollowedJob, moment: float) -> None:
        job.tally.ended = max(moment, job.tally.start, self._settled)
        job.begin_file.unlink(missing_ok=True)

    def _check_presence(self, urgent_before: float = -math.inf) -> None:
        """Check that the jobs are still here, and at once for those that began before a time."""
        deadline = time.monotonic() + _HOOK_PATIENCE_SECONDS  # The scheduler may be hanging.
        for job in self._jobs:
            if job.is_running and time.monotonic() < deadline:
                job.check_presence(is_urgent=job.tally.began < urgent_before)

    def _new_tally(self, job: Job, began: float) -> Tally:
        began_unix_seconds = time.time() - (time.monotonic() - began)
        return Tally(job, began, max(began, self._settled), began_unix_seconds)

    def _settle(self, until: float) -> None:
        """Split the energy up to a time among the jobs, and forget the readings before it."""
        tallies = [job.tally for job in self._jobs]
        node = settle(self.metering.samples, tallies, self._idle, (self._settled, until))
        self._settled = until
        self.metering.report_problems(node)
        self.metering.forget_before(until)
        for readings in (tally.cpu_readings for tally in tallies):
            del readings[: max(bisect(readings, (until, 0.0)) - 1, 0)]
        self._check_presence()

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

    def _finish(self, job: FollowedJob) -> Share:
        """Return the final share of a job, and give it to the hook if that is waiting for it.

        What the job was charged but does not keep goes to the idle rest.
        """
        tally = job.tally
        share = tally.share(self._node, "ended")
        if job.lost_at < math.inf:
            empty = Tally(
                tally.job, tally.began, tally.start, tally.began_unix_seconds, tally.hook_call
            )
            share = job.last_confirmed or empty.share(self._node, "lost")
        self._idle.joules += tally.joules - (share.energy_joules or 0)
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
            service.metering.sampler.stop()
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
    if not terminate(name, 2 * _STOP_SECONDS):
        raise InputError(f"the service (process {process.pid}) does not stop; kill it")
    return True


def _suspended_seconds() -> float:
    """Return how far the boot clock is ahead of the monotonic one."""
    # A delay between the two readings lowers the difference, so the largest is the best.
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic() for _ in range(3))


def _nudge(pipe: int) -> None:
    with suppress(BlockingIOError):
        os.write(pipe, b"\n")
