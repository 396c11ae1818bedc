"""Polling a node's meters. Each has a thread, so one that hangs holds up nothing else.

Every kind of meter, by name.
"""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Lock, Thread

from solvemeter.errors import Unavailable
from solvemeter.harness.meters import (
    cray,
    hwmon,
    ipmi,
    job_cpu,
    limits,
    load,
    nvml,
    rapl,
    rapl_perf,
    site,
)
from solvemeter.harness.meters.base import Meter, Search, Unreadable
from solvemeter.harness.meters.sample_log import log_line, sample_line, sensor_lines
from solvemeter.harness.records.configuration import NO_LIMITS

Discovery = Callable[[Search], Meter]

ENERGY_METERS: dict[str, Discovery] = {
    "site": site.discover,
    "cray": cray.discover,
    "nvml": nvml.discover,
    "rapl": rapl.discover,
    "rapl-perf": rapl_perf.discover,
    "hwmon": hwmon.discover,
    "ipmi": ipmi.discover,
}
OTHER_METERS: dict[str, Discovery] = {"climate": hwmon.discover_climate, "load": load.discover}


def chosen_meters(search: Search) -> dict[str, Discovery]:
    names = list(ENERGY_METERS if search.options.meters is None else search.options.meters)
    if search.options.meter_command:
        names.append("site")
    reading_back = {} if search.limits == NO_LIMITS else {limits.NAME: limits.discover}
    of_job = {job_cpu.NAME: lambda _: meter} if (meter := search.job_cpu) else {}
    return {name: ENERGY_METERS[name] for name in names} | OTHER_METERS | reading_back | of_job


_TIMEOUT_SECONDS = 3.0
# The interval grows with the run's age, up to this. No counter wraps in that time.
_SLOWEST_SECONDS = 1.0


class Sampler:
    """Passes the lines of a sample log to `write`, from when it is made until `stop`."""

    def __init__(self, search: Search, write: Callable[[str], object]) -> None:
        self._write, self._lock, self._is_closed = write, Lock(), False
        self._emit(log_line("start", time.monotonic_ns(), os.cpu_count() or 1))
        meters = chosen_meters(search).items()
        self._pollers = [_Poller(name, discover, search, self._emit) for name, discover in meters]
        self._await(lambda poller: poller.has_begun, "its first reading was slow to come")

    def sample_now(self) -> None:
        """Ask the quick meters for an extra reading, as at a change of phase."""
        for poller in self._pollers:
            if poller.is_quick():
                poller.wake.set()

    def stop(self) -> None:
        """Take a last reading of every meter that answers in time."""
        for poller in self._pollers:
            poller.is_stopping = True
            poller.wake.set()
        self._await(lambda poller: poller.has_ended, "a reading hung")
        with self._lock:
            self._is_closed = True

    def _await(self, event_of: Callable[["_Poller"], Event], problem: str) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        for poller in self._pollers:
            if not event_of(poller).wait(max(0, deadline - time.monotonic())):
                self._emit(log_line("problem", poller.name, problem))

    def _emit(self, line: str) -> None:
        # An agent's pipe may close; that must not stop the job.
        with self._lock, suppress(OSError):
            if not self._is_closed:
                self._write(line)


class _Poller(Thread):
    def __init__(self, name: str, discover: Discovery, search: Search, emit: Callable[[str], None]):
        super().__init__(name=name, daemon=True)
        self._discover, self._search, self._emit = discover, search, emit
        self.has_begun, self.has_ended, self.wake = Event(), Event(), Event()
        self.is_stopping = self._has_failed = False
        self.is_quick: Callable[[], bool] = lambda: False
        self.start()

    def run(self) -> None:
        try:
            self._poll(self._discover(self._search))
        except Exception as error:
            reason = str(error) if isinstance(error, Unavailable) else repr(error)
            self._emit(log_line("absent", self.name, reason))
            if isinstance(error, Unreadable):
                self._emit(log_line("left out", self.name, {"its sensors": reason}))
        self.has_begun.set()
        self.has_ended.set()

    def _poll(self, meter: Meter) -> None:
        for line in sensor_lines(self.name, meter.sensors):
            self._emit(line)
        if meter.left_out:
            self._emit(log_line("left out", self.name, meter.left_out))
        self.is_quick = lambda: meter.least_interval_seconds == 0 or meter.can_read_early()
        began = time.monotonic()
        interval_seconds = max(self._search.options.sample_seconds, meter.least_interval_seconds)
        while True:
            self.wake.clear()
            is_last = self.is_stopping
            self._sample(meter)
            self.has_begun.set()
            if is_last:
                return
            by_age_seconds = (time.monotonic() - began) / meter.samples_per_age
            self.wake.wait(max(interval_seconds, min(by_age_seconds, _SLOWEST_SECONDS)))

    def _sample(self, meter: Meter) -> None:
        before_ns = time.monotonic_ns()
        try:
            values = meter.read()
        except Exception as error:
            values = [math.nan] * len(meter.sensors)
            if not self._has_failed:
                self._emit(log_line("problem", self.name, f"a read failed: {error}"))
            self._has_failed = True
        self._emit(sample_line(self.name, (before_ns + time.monotonic_ns()) // 2, values))
