"""The registry of meters, and the sampler that polls them.

Each meter is polled by its own thread, so a meter that hangs does not delay the others.
"""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Lock, Thread

from solvemeter.errors import Unavailable
from solvemeter.harness.launch.signals import is_terminating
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
    redfish,
    site,
)
from solvemeter.harness.meters.base import DiscoverySettings, Meter, Unreadable
from solvemeter.harness.meters.sample_log import log_line, sample_line, sensor_lines
from solvemeter.harness.records.configuration import NO_LIMITS, MeasurementOptions

#: A function that finds one kind of meter on this node, or raises `Unavailable`.
Discovery = Callable[[DiscoverySettings], Meter]

ENERGY_METERS: dict[str, Discovery] = {
    "site": site.discover,
    "cray": cray.discover,
    "nvml": nvml.discover,
    "rapl": rapl.discover,
    "rapl-perf": rapl_perf.discover,
    "hwmon": hwmon.discover,
    "ipmi": ipmi.discover,
    "redfish": redfish.discover,
}
OTHER_METERS: dict[str, Discovery] = {"climate": hwmon.discover_climate, "load": load.discover}
_TIMEOUT_SECONDS, _POLL_SECONDS = 3.0, 0.02
#: How long a patient sampler waits for a requested meter to be found, and for any one reading.
DISCOVERY_SECONDS, READING_SECONDS = 45.0, 10.0
# The sampling interval grows with the elapsed time up to this limit, in which no counter wraps.
_MAX_GROWN_INTERVAL_SECONDS = 1.0


class Sampler:
    """A sampler that polls the node's meters in the background from construction until `stop`.

    Each line of the sample log is passed to `write`. The constructor waits for every meter's first
    reading, up to a time-out. `extra_meters` are sampled beside those that `search` selects.

    The time-out is 3 s, here and in `stop`. With `is_patient`, a slow meter gets longer, unless its
    last reading failed or this process is being terminated.
    """

    def __init__(
        self,
        search: DiscoverySettings,
        write: Callable[[str], object],
        extra_meters: dict[str, Discovery] | None = None,
        is_patient: bool = False,
    ) -> None:
        self._is_patient = is_patient
        self._write, self._lock, self._is_closed = write, Lock(), False
        self._emit(log_line("start", time.monotonic_ns(), os.cpu_count() or 1))
        meters = (_select_meters(search) | (extra_meters or {})).items()
        self._pollers = [_Poller(name, discover, search, self._emit) for name, discover in meters]
        self._wait_for_pollers(
            lambda poller: poller.has_first_sample, "its first reading was delayed"
        )

    def sample_now(self) -> None:
        """Request an extra reading of the meters, as at a phase change, and do not wait.

        A meter with a minimum interval is skipped, unless its `can_read_early` allows the reading.
        """
        for poller in self._pollers:
            if poller.can_sample_now():
                poller.wake.set()

    def look_again(self) -> None:
        """Search again, in the background, for meters that were absent or have gained sensors."""
        for poller in self._pollers:
            poller.may_grow = True
        self._pollers = [
            each.anew() if each.has_stopped.is_set() else each for each in self._pollers
        ]

    def stop(self) -> None:
        """Stop sampling, after a last reading of every meter that answers in time."""
        self._emit(log_line("stop", time.monotonic_ns()))
        for poller in self._pollers:
            poller.is_stopping = True
            poller.wake.set()
        self._wait_for_pollers(lambda poller: poller.has_stopped, "a reading hung")
        with self._lock:
            self._is_closed = True

    def _wait_for_pollers(self, event_of: Callable[["_Poller"], Event], problem: str) -> None:
        """Wait for an event of each polling thread, and log `problem` for any that times out."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        for poller in self._pollers:
            while not event_of(poller).wait(_POLL_SECONDS):
                is_patient = self._is_patient and not is_terminating()
                if time.monotonic() > max(deadline, poller.due_at if is_patient else 0):
                    self._emit(log_line("problem", poller.name, problem))
                    break

    def _emit(self, line: str) -> None:
        # An agent's pipe may close; that must not stop the job.
        with self._lock, suppress(OSError):
            if not self._is_closed:
                self._write(line)


class _Poller(Thread):
    """A thread that discovers one meter and logs its samples until it is told to stop.

    It starts when it is constructed. A meter that cannot be found is logged as absent.
    """

    def __init__(
        self, name: str, discover: Discovery, search: DiscoverySettings, emit: Callable[[str], None]
    ):
        super().__init__(name=name, daemon=True)
        self._discover, self._search, self._emit = discover, search, emit
        self.has_first_sample, self.has_stopped, self.wake = Event(), Event(), Event()
        self.is_stopping = self.may_grow = self._has_failed = False
        self.can_sample_now: Callable[[], bool] = lambda: False
        #: The monotonic time until which the discovery or reading in progress is worth waiting for.
        is_requested = name in requested_meters(search.options)
        self.due_at = time.monotonic() + DISCOVERY_SECONDS * is_requested
        self._is_answering = True
        self.start()

    def anew(self) -> "_Poller":
        """Start another thread for this meter, which begins with its discovery."""
        return _Poller(self.name, self._discover, self._search, self._emit)

    def run(self) -> None:
        try:
            while self._poll(self._discover(self._search)):
                self.may_grow = False
        except Exception as error:
            reason = str(error) if isinstance(error, Unavailable) else repr(error)
            self._emit(log_line("absent", self.name, reason))
            if isinstance(error, Unreadable):
                self._emit(log_line("left out", self.name, {"its sensors": reason}))
        self.has_first_sample.set()
        self.has_stopped.set()

    def _poll(self, meter: Meter) -> bool:
        """Sample a meter until it is stopped, or return True if it should be discovered again."""
        for line in sensor_lines(self.name, meter.sensors):
            self._emit(line)
        if meter.left_out:
            self._emit(log_line("left out", self.name, meter.left_out))
        self.can_sample_now = lambda: meter.min_interval_seconds == 0 or meter.can_read_early()
        began = time.monotonic()
        interval_seconds = max(self._search.options.sample_seconds, meter.min_interval_seconds)
        while True:
            self.wake.clear()
            is_last = self.is_stopping
            self._sample(meter)
            self.has_first_sample.set()
            if is_last or (self.may_grow and meter.has_grown()):
                return not is_last
            by_age_seconds = meter.interval_at_age(time.monotonic() - began)
            self.wake.wait(max(interval_seconds, min(by_age_seconds, _MAX_GROWN_INTERVAL_SECONDS)))

    def _sample(self, meter: Meter) -> None:
        self.due_at = time.monotonic() + READING_SECONDS * self._is_answering
        before_ns = time.monotonic_ns()
        try:
            values, self._is_answering = meter.read(), True
        except Exception as error:
            values, self._is_answering = [math.nan] * len(meter.sensors), False
            if not self._has_failed:
                self._emit(log_line("problem", self.name, f"a read failed: {error}"))
            self._has_failed = True
        self._emit(sample_line(self.name, (before_ns + time.monotonic_ns()) // 2, values))


def requested_meters(options: MeasurementOptions) -> set[str]:
    """Return the energy meters that the user has named or configured, and so expects to work."""
    is_redfish_configured = options.meters is None and os.environ.get(redfish.SETTINGS_VARIABLE)
    configured = {"site": options.meter_command, "redfish": is_redfish_configured}
    return {*(options.meters or ()), *filter(configured.get, configured)}


def _select_meters(search: DiscoverySettings) -> dict[str, Discovery]:
    """Return the discovery function of each meter that is to be sampled, by name.

    The user's options select among the energy meters, all by default. "climate" and "load" are
    always included, and the meters of power limits and job CPU time if `search` has those.
    """
    names = list(ENERGY_METERS if search.options.meters is None else search.options.meters)
    if search.options.meter_command:
        names.append("site")
    limit_meters = {} if search.limits == NO_LIMITS else {limits.NAME: limits.discover}
    job_meters = {job_cpu.NAME: lambda _: meter} if (meter := search.job_cpu) else {}
    return {name: ENERGY_METERS[name] for name in names} | OTHER_METERS | limit_meters | job_meters
