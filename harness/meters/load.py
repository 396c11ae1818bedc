"""How busy the whole node is, which shows whether other work shared it."""

import math

import psutil

from solvemeter.harness.meters.base import Meter, Search, Sensor

CPU_SENSOR = "cpu"


def discover(search: Search) -> Meter:
    previous: tuple[float, float] | None = None

    def read() -> list[float]:
        nonlocal previous
        times = psutil.cpu_times()
        busy = times.user + times.nice + times.system
        whole = busy + sum(getattr(times, name, 0) for name in ("idle", "iowait", "steal"))
        percent = math.nan
        if previous is None or whole > previous[1]:
            percent = 100 * (busy - previous[0]) / (whole - previous[1]) if previous else math.nan
            previous = busy, whole
        return [percent, psutil.virtual_memory().percent]

    sensors = [Sensor(CPU_SENSOR, "utilisation"), Sensor("memory", "utilisation")]
    return Meter(sensors, read, least_interval_seconds=1.0)
