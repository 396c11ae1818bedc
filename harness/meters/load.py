"""The meter for the node's CPU and memory utilisation, which shows whether other work ran there."""

import math

import psutil

from solvemeter.harness.meters.base import DiscoverySettings, Meter, Sensor

CPU_SENSOR = "cpu"


def discover(search: DiscoverySettings) -> Meter:
    """Return a meter for the node's CPU and memory utilisation in per cent.

    Each CPU reading is the mean since the previous reading, so the first is NaN.
    """
    previous: tuple[float, float] | None = None

    def read() -> list[float]:
        nonlocal previous
        times = psutil.cpu_times()
        busy = times.user + times.nice + times.system
        total = busy + sum(getattr(times, name, 0) for name in ("idle", "iowait", "steal"))
        percent = math.nan
        if previous is None or total > previous[1]:
            percent = 100 * (busy - previous[0]) / (total - previous[1]) if previous else math.nan
            previous = busy, total
        return [percent, psutil.virtual_memory().percent]

    sensors = [Sensor(CPU_SENSOR, "utilisation"), Sensor("memory", "utilisation")]
    return Meter(sensors, read, min_interval_seconds=1.0)
