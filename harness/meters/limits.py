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
# Under these cpufreq drivers, scaling_max_freq also bounds a boosted clock. Under others, such as
# acpi-cpufreq, the hardware boosts by itself from the highest frequency that Linux can ask for.
_DRIVERS_THAT_BOUND_BOOST = ("intel_", "amd-pstate", "cppc_cpufreq", "powernv-cpufreq")
# Intel's drivers have no table of frequencies, and round a request down to a multiple of this.
_INTEL_STEP_KILOHERTZ = 100_000


def matches_requested_limit(read: float, asked: float) -> bool:
    """Return whether a frequency or power limit that was read back is within 1% of the request."""
    return abs(read / asked - 1) <= _RELATIVE_TOLERANCE


def frequency_policies() -> list[Path]:
    """Return the node's cpufreq policy directories, each once even if several CPUs share it."""
    root = sysfs() / "devices/system/cpu"
    folders = [*root.glob("cpufreq/policy*"), *root.glob("cpu[0-9]*/cpufreq")]
    return sorted({each.resolve() for each in folders if read_text(each / "scaling_max_freq")})


def base_kilohertz(policy: Path) -> float:
    """Return the highest frequency that a policy's CPUs sustain, above which they only boost.

    If neither the driver nor the firmware says what that is, return the CPUs' highest frequency.
    """
    cpu = read_text(policy / "affected_cpus").partition(" ")[0]
    nominal_mhz = sysfs() / f"devices/system/cpu/cpu{cpu}/acpi_cppc/nominal_freq"
    bases = (
        _numbers_in(policy / "scaling_available_frequencies")
        or _numbers_in(policy / "base_frequency")
        or [1000 * each for each in _numbers_in(nominal_mhz)]
    )
    return min(max(bases, default=math.inf), read_number(policy / "cpuinfo_max_freq"))


def steps_kilohertz(policy: Path) -> list[int]:
    """Return the frequencies that a policy's CPUs can be held at, or [] if they have no steps."""
    lowest = read_number(policy / "cpuinfo_min_freq")
    is_intel = read_text(policy / "scaling_driver").startswith("intel_")
    if is_intel and lowest % _INTEL_STEP_KILOHERTZ == 0:
        return list(range(int(lowest), int(base_kilohertz(policy)) + 1, _INTEL_STEP_KILOHERTZ))
    return sorted(_numbers_in(policy / "scaling_available_frequencies"))


def boost_switch() -> Path:
    """Return the file that holds 1 while the node's CPUs may boost, and 0 otherwise."""
    return sysfs() / "devices/system/cpu/cpufreq/boost"


def is_boost_on() -> bool:
    return read_text(boost_switch()) == "1"


def boosting_kilohertz(policy: Path) -> float:
    """Return the setting at which a policy's CPUs escape their limit while boost is on.

    The result is infinite if the driver holds them to every limit.
    """
    is_bound = read_text(policy / "scaling_driver").startswith(_DRIVERS_THAT_BOUND_BOOST)
    return math.inf if is_bound else base_kilohertz(policy)


def package_zones() -> list[Path]:
    """Return the powercap directories of the CPU packages that support a power cap."""
    zones = sorted((sysfs() / "class/powercap").glob("intel-rapl:*"))
    packages = (zone for zone in zones if read_text(zone / "name").startswith("package"))
    return [zone for zone in packages if (zone / CAP_FILE).exists()]


def discover(search: DiscoverySettings) -> Meter:
    """Return a meter that reads back whichever of the frequency and the power cap was requested.

    It reports the lowest frequency limit of any CPU in MHz, and the highest cap of any package in
    watts. A cap that is disabled is infinite, and so is a frequency that boost exceeds. The limits
    are polled and not read just once, because Slurm sets a frequency only for the CPUs of a job
    step and only while that step runs.
    """
    asked, zones = search.limits, package_zones()
    boosting = {policy: boosting_kilohertz(policy) for policy in frequency_policies()}

    def frequency_mhz(policy: Path) -> float:
        kilohertz = _limit_kilohertz(policy)
        return math.inf if kilohertz >= boosting[policy] and is_boost_on() else kilohertz / 1000

    def read() -> list[float]:
        values = []
        if asked.cpu_frequency_mhz:
            values.append(min(map(frequency_mhz, boosting)))
        if asked.power_cap_watts:
            values.append(max(map(_cap_watts, zones)))
        return values

    sensors = [Sensor("cpu_frequency_mhz", "frequency limit")] * bool(asked.cpu_frequency_mhz)
    sensors += [Sensor("power_cap_watts", "power limit")] * bool(asked.power_cap_watts)
    return Meter(sensors, read, _INTERVAL_SECONDS)


def _limit_kilohertz(policy: Path) -> float:
    ceiling = read_number(policy / "scaling_max_freq")
    if read_text(policy / "scaling_governor") != "userspace":
        return ceiling
    return min(ceiling, read_number(policy / "scaling_setspeed"))


def _cap_watts(zone: Path) -> float:
    return math.inf if read_text(zone / "enabled") == "0" else read_number(zone / CAP_FILE) / 1e6


def _numbers_in(path: Path) -> list[int]:
    """Return the positive integers in a sysfs file, or [] if the file is missing."""
    return [int(word) for word in read_text(path).split() if word.isdecimal() and int(word)]
