"""The meter that reads back the CPU frequency limit and the power cap, from cpufreq and powercap.

The limits are set by nodes/limits.py.
"""

import math
from pathlib import Path

from solvemeter.harness.machine import read_text, sysfs
from solvemeter.harness.meters.base import DiscoverySettings, Meter, Sensor, read_number

NAME = "limits"
#: The powercap file that holds RAPL's long-term power limit.
CAP_FILE = "constraint_0_power_limit_uw"
_INTERVAL_SECONDS = 0.25
_RELATIVE_TOLERANCE = 0.01


def matches_requested_limit(read: float, asked: float) -> bool:
    """Return whether a frequency or power limit that was read back is within 1% of the request."""
    return abs(read / asked - 1) <= _RELATIVE_TOLERANCE


def frequency_policies() -> list[Path]:
    """Return the node's cpufreq policy directories, each once even if several CPUs share it."""
    root = sysfs() / "devices/system/cpu"
    folders = [*root.glob("cpufreq/policy*"), *root.glob("cpu[0-9]*/cpufreq")]
    return sorted({each.resolve() for each in folders if read_text(each / "scaling_max_freq")})


def package_zones() -> list[Path]:
    """Return the powercap directories of the CPU packages that support a power cap."""
    zones = sorted((sysfs() / "class/powercap").glob("intel-rapl:*"))
    packages = (zone for zone in zones if read_text(zone / "name").startswith("package"))
    return [zone for zone in packages if (zone / CAP_FILE).exists()]


def discover(search: DiscoverySettings) -> Meter:
    """Return a meter that reads back whichever of the frequency and the power cap was requested.

    It reports the lowest frequency limit of any CPU in MHz, and the highest cap of any package in
    watts, which is infinite if a cap is disabled. The limits are polled and not read just once,
    because Slurm sets a frequency only for the CPUs of a job step and only while that step runs.
    """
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
