"""The CPU frequency and the power cap that are in force, from cpufreq and powercap."""

import math
from pathlib import Path

from solvemeter.harness.machine import read_text, sysfs
from solvemeter.harness.meters.base import Meter, Search, Sensor, read_number

NAME = "limits"
#: The constraint of RAPL's long window.
CAP_FILE = "constraint_0_power_limit_uw"
_INTERVAL_SECONDS = 0.25
_LARGEST_SILENT_DEVIATION = 0.01


def is_as_asked(read: float, asked: float) -> bool:
    return abs(read / asked - 1) <= _LARGEST_SILENT_DEVIATION


def frequency_policies() -> list[Path]:
    """Each once, though CPUs may share one."""
    root = sysfs() / "devices/system/cpu"
    folders = [*root.glob("cpufreq/policy*"), *root.glob("cpu[0-9]*/cpufreq")]
    return sorted({each.resolve() for each in folders if read_text(each / "scaling_max_freq")})


def package_zones() -> list[Path]:
    zones = sorted((sysfs() / "class/powercap").glob("intel-rapl:*"))
    packages = (zone for zone in zones if read_text(zone / "name").startswith("package"))
    return [zone for zone in packages if (zone / CAP_FILE).exists()]


def discover(search: Search) -> Meter:
    """It is polled, since Slurm sets a frequency only for the CPUs and the time of a step."""
    asked, policies, zones = search.limits, frequency_policies(), package_zones()

    def read() -> list[float]:
        values = []
        if asked.cpu_frequency_mhz:
            values.append(min(map(_frequency_mhz, policies)))
        if asked.power_cap_watts:
            values.append(max(map(_cap_watts, zones)))
        return values

    sensors = [Sensor("cpu_frequency_mhz", "frequency limit")] * bool(asked.cpu_frequency_mhz)
    sensors += [Sensor("power_cap_watts", "power limit")] * bool(asked.power_cap_watts)
    return Meter(sensors, read, _INTERVAL_SECONDS)


def _frequency_mhz(policy: Path) -> float:
    ceiling = read_number(policy / "scaling_max_freq") / 1000
    if read_text(policy / "scaling_governor") != "userspace":
        return ceiling
    return min(ceiling, read_number(policy / "scaling_setspeed") / 1000)


def _cap_watts(zone: Path) -> float:
    return math.inf if read_text(zone / "enabled") == "0" else read_number(zone / CAP_FILE) / 1e6
