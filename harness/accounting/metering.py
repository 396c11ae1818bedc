"""The recent readings of a node's meters, for a service that runs for months."""

import math
import re
import syslog
import time
from bisect import bisect
from collections import deque

from solvemeter.harness.energy.node import NodeEnergy
from solvemeter.harness.meters.base import DiscoverySettings
from solvemeter.harness.meters.sample_log import NodeSamples, Series
from solvemeter.harness.meters.sampler import Sampler, requested_meters
from solvemeter.harness.records.configuration import MeasurementOptions

# Readings are kept this long, so that counter wraps and gaps can be judged by those before them.
_HISTORY_SECONDS = 120
_SEARCH_SECONDS, _QUIET_SECONDS = 60, 3600


class Metering:
    """A sampler of the node's meters, with a moving window of its `samples`."""

    def __init__(self, options: MeasurementOptions) -> None:
        self._options, self._lines, self.samples = options, deque[str](), NodeSamples()
        self.sampler = Sampler(DiscoverySettings(options), self._lines.append)
        self._searched_at = time.monotonic()
        self._reported_at: dict[str, float] = {}

    def read_until(self, now: float, patience_seconds: float) -> float:
        """Take in the new readings, and return the time up to which every meter has been read.

        A meter that is overdue by `patience_seconds` is not waited for. Meters that were absent are
        looked for again from time to time.
        """
        while self._lines:
            self.samples.add(self._lines.popleft())
        if now > self._searched_at + _SEARCH_SECONDS:
            self._searched_at = now
            self.samples.left_out.clear()  # A meter that is still unreadable says so again.
            self.sampler.look_again()
        series = self.samples.series.values()
        last_readings = (_last_exact_reading(each) for each in series if _is_in_use(each))
        return min(now, max(min(last_readings, default=now), now - patience_seconds))

    def forget_before(self, moment: float) -> None:
        """Drop the readings that are not needed for the energy from `moment` on."""
        for series in self.samples.series.values():
            old = max(bisect(series.times_ns, (moment - _HISTORY_SECONDS) * 1e9) - 3, 0)
            del series.times_ns[:old], series.values[:old]

    def report_problems(self, node: NodeEnergy) -> None:
        """Write what is wrong with the meters to syslog, each problem at most once an hour."""
        found = {series.meter for series in self.samples.series.values()}
        problems = [
            f"the meter {meter} is not available: {reason}"
            for meter, reason in self.samples.absent.items()
            if meter in requested_meters(self._options) - found
        ]
        problems += [] if node.is_measured else ["no meter covers the CPUs, so jobs get no energy"]
        self.samples.problems.clear()
        for problem in (*problems, *node.notes):
            kind, now = re.sub(r"[\d.]+", "", problem), time.monotonic()
            if now > self._reported_at.get(kind, -math.inf) + _QUIET_SECONDS:
                self._reported_at[kind] = now
                syslog.syslog(syslog.LOG_WARNING, problem)


def _is_in_use(series: Series) -> bool:
    """Return whether a sensor measures a component's energy, and has a reading in the window."""
    is_energy = bool(series.sensor.component) and series.sensor.quantity in ("energy", "power")
    return is_energy and any(map(math.isfinite, reversed(series.values)))


def _last_exact_reading(series: Series) -> float:
    """Return the time of a sensor's last valid reading, or of a coarse counter's last step."""
    values = series.values
    last = next(i for i in reversed(range(len(values))) if math.isfinite(values[i]))
    while series.sensor.may_be_coarse and last and values[last] == values[last - 1]:
        last -= 1
    return series.times_ns[last] / 1e9
