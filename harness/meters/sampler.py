"""Polling a node's meters. Each has a thread, so one that hangs holds up nothing else."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from solvemeter.harness.errors import Unavailable
from solvemeter.harness.meters import sample_log
from solvemeter.harness.meters.base import Meter, Search
from solvemeter.harness.meters.registry import Discovery, chosen_meters

_TIMEOUT_SECONDS = 3.0
_LEAST_GAP_SECONDS = 0.02
# The interval grows with the run's age, to keep a day's samples few. No counter wraps in 1 s.
_SAMPLES_PER_AGE, _SLOWEST_SECONDS = 2000, 1.0


class Sampler:
    """Passes the lines of a sample log to `write`, from when it is made until `stop`."""

    def __init__(self, search: Search, write: Callable[[str], object]) -> None:
        self._search, self._write, self._lock = search, write, threading.Lock()
        self._is_stopping = self._is_closed = False
        self._budget_spent_until = 0.0
        self._pollers = {
            name: _Poller(self, name, discover) for name, discover in chosen_meters(search).items()
        }
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        for name, poller in self._pollers.items():
            if not poller.has_begun.wait(max(0, deadline - time.monotonic())):
                self._emit(sample_log.problem_line(name, "its first reading was slow to come"))

    def sample_now(self) -> None:
        """Ask the quick meters for an extra reading, as at a change of phase."""
        # Samples cost the program time, so one with thousands of phases gets a few at a time.
        now = time.monotonic()
        self._budget_spent_until = max(self._budget_spent_until, now - 10 * _LEAST_GAP_SECONDS)
        if self._budget_spent_until > now:
            return
        self._budget_spent_until += _LEAST_GAP_SECONDS
        for poller in self._pollers.values():
            if poller.is_quick:
                poller.wake.set()

    def stop(self) -> None:
        """Take a last reading of every meter that answers in time."""
        self._is_stopping = True
        for poller in self._pollers.values():
            poller.wake.set()
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        for name, poller in self._pollers.items():
            poller.join(max(0, deadline - time.monotonic()))
            if poller.is_alive():
                self._emit(sample_log.problem_line(name, "a reading hung"))
        with self._lock:
            self._is_closed = True

    def _emit(self, line: str) -> None:
        # A full disk shows as a gap in the samples; it must not stop the job.
        with self._lock, suppress(OSError):
            if not self._is_closed:
                self._write(line)


class _Poller(threading.Thread):
    def __init__(self, sampler: Sampler, name: str, discover: Discovery) -> None:
        super().__init__(name=name, daemon=True)
        self._sampler, self._discover = sampler, discover
        self.has_begun, self.wake = threading.Event(), threading.Event()
        self.is_quick = self._has_failed = False
        self.start()

    def run(self) -> None:
        sampler = self._sampler
        try:
            meter = self._discover(sampler._search)
        except Exception as error:
            reason = str(error) if isinstance(error, Unavailable) else repr(error)
            sampler._emit(sample_log.absence_line(self.name, reason))
            self.has_begun.set()
            return
        for line in sample_log.sensor_lines(self.name, meter.sensors):
            sampler._emit(line)
        self.is_quick = meter.least_interval_seconds == 0
        interval_seconds = max(sampler._search.options.sample_seconds, meter.least_interval_seconds)
        began = time.monotonic()
        while True:
            self.wake.clear()
            is_last = sampler._is_stopping
            self._sample(meter)
            self.has_begun.set()
            if is_last:
                return
            age_seconds = min((time.monotonic() - began) / _SAMPLES_PER_AGE, _SLOWEST_SECONDS)
            self.wake.wait(max(interval_seconds, age_seconds))

    def _sample(self, meter: Meter) -> None:
        before_ns = time.monotonic_ns()
        try:
            values = meter.read()
        except Exception as error:
            values = [math.nan] * len(meter.sensors)
            if not self._has_failed:
                self._sampler._emit(sample_log.problem_line(self.name, f"a read failed: {error}"))
            self._has_failed = True
        middle_ns = (before_ns + time.monotonic_ns()) // 2
        self._sampler._emit(sample_log.sample_line(self.name, middle_ns, values))
