"""The interface that every meter implements, and helpers that read sysfs files and commands."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Self

from solvemeter.errors import InputError, Unavailable
from solvemeter.harness.launch import processes
from solvemeter.harness.machine import read_text
from solvemeter.harness.records.configuration import NO_LIMITS, MeasurementOptions, PowerLimits

#: The unit of each quantity that a sensor can measure.
UNITS = {
    "energy": "J",
    "power": "W",
    "temperature": "degC",
    "fan": "rpm",
    "utilisation": "%",
    "frequency limit": "MHz",
    "power limit": "W",
    "CPU time": "s",
    "epoch": "1",  # A value that changes whenever the meter's counters restart.
}
_COMMAND_TIMEOUT_SECONDS = 10
_MAX_NAMED = 8
# No component draws this much. The limits leave room for a site's reading of all of a node's CPUs
# or GPUs, and lie below 32,767 and 65,535 W, which a BMC reports when it has no value.
_MAX_WATTS, _MAX_OTHER_WATTS = {"node": 30_000.0, "platform": 30_000.0, "gpu": 20_000.0}, 10_000.0
_JOULES_PER_WH = 3600


@dataclass(frozen=True)
class Sensor:
    """The description of one quantity that a meter reads, such as the energy of one CPU package.

    Readings are in the unit that `UNITS` gives for `quantity`. Sensors of one meter with the same
    `component` are summed. Only the components node, module, socket, cpu, memory and gpu0, gpu1...
    can be part of an energy total; any other component is only reported.
    """

    name: str
    quantity: str
    component: str = ""
    #: How often the hardware refreshes the value.
    update_seconds: float = 0.0
    #: The value at which an energy counter wraps around to 0.
    wrap_joules: float | None = None
    #: Sensors that have the same non-empty key here may be duplicates of one hardware counter.
    may_mirror: str = ""
    #: An energy counter may advance in steps so large that most readings repeat the one before.
    may_be_coarse: bool = False

    @property
    def max_watts(self) -> float:
        """The power from which a reading is impossible for the component, and counts as failed."""
        return _MAX_WATTS.get(self.component.rstrip("0123456789"), _MAX_OTHER_WATTS)


@dataclass(frozen=True)
class Meter:
    """A source of readings, such as RAPL or NVML: its sensors and a function that reads them all.

    `read` returns one value per sensor, with NaN for a failed reading. `left_out` maps each energy
    or power sensor that was found but belongs to no component to the reason.
    """

    sensors: Sequence[Sensor]
    read: Callable[[], Sequence[float]]
    min_interval_seconds: float = 0.0
    left_out: Mapping[str, str] = field(default_factory=dict)
    #: Returns the sampling interval after some seconds. It grows, so that a long run does not
    #: produce too many samples.
    interval_at_age: Callable[[float], float] = lambda seconds: seconds / 2000
    #: Returns whether a phase change may trigger a reading despite the minimum interval.
    can_read_early: Callable[[], bool] = lambda: False
    #: Returns whether the last reading had further sensors, which a new discovery would add.
    has_grown: Callable[[], bool] = lambda: False


@dataclass(frozen=True)
class DiscoverySettings:
    """The settings that a meter's `discover` function needs to find its sensors on this node.

    `gpus` is the job's CUDA_VISIBLE_DEVICES on this node, or None for all GPUs. `limits` holds the
    requested frequency and power cap, which are read back. `job_cpu` is a meter of the CPU time
    that a measured command or a session has used on this node.
    """

    options: MeasurementOptions
    gpus: str | None = None
    limits: PowerLimits = NO_LIMITS
    job_cpu: Meter | None = None

    @classmethod
    def of_this_process(
        cls,
        options: MeasurementOptions,
        limits: PowerLimits = NO_LIMITS,
        job_cpu: Meter | None = None,
    ) -> Self:
        """Create the settings for finding meters, with this process's CUDA_VISIBLE_DEVICES."""
        return cls(options, os.environ.get("CUDA_VISIBLE_DEVICES"), limits, job_cpu)


class Unreadable(Unavailable):
    """The error for a meter that exists but cannot be read. The run's notes report such a meter."""


def is_whole_watt_hours(joules: float) -> bool:
    """Return whether an energy is a whole number of Wh, as that of a coarse counter usually is.

    >>> is_whole_watt_hours(1234.567 * 3.6e6), is_whole_watt_hours(88_310)
    (True, False)
    """
    return abs(math.remainder(joules, _JOULES_PER_WH)) < 1e-3


def measured_by(other: str) -> str:
    """Return the reason to report for ignoring a sensor that duplicates meter or sensor `other`."""
    return f"{other} measures the same"


def describe_left_out(reasons: Mapping[str, str]) -> list[str]:
    """Format a mapping from ignored sensors to reasons as one line of text per reason.

    A long list of sensors that differ only in their numbers is shortened to its first and last
    name.

    >>> describe_left_out({f"core{n}": "nested" for n in range(9)} | {"a": "odd", "b": "odd"})
    ['left out core0 to core8 (9 sensors): nested', 'left out a, b: odd']
    """
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, reason in reasons.items():
        groups[reason][re.sub(r"\d+", "", name)].append(name)

    def list_names(names: list[str]) -> str:
        if len(names) <= _MAX_NAMED:
            return ", ".join(names)
        first, *_, last = sorted(names, key=lambda name: (len(name), name))
        return f"{first} to {last} ({len(names)} sensors)"

    return [
        f"left out {', '.join(map(list_names, kinds.values()))}: {reason}"
        for reason, kinds in groups.items()
    ]


def read_number(path: Path, scale: float = 1.0) -> float:
    """Return the number at the start of a file times `scale`, or NaN if there is none."""
    try:
        return float(read_text(path).split()[0]) * scale
    except (ValueError, IndexError):
        return math.nan


def file_meter(
    files: Sequence[tuple[Sensor, Path, float]], min_interval_seconds: float = 0.0
) -> Meter:
    """Create a meter that reads each sensor from a sysfs file.

    Each entry of `files` holds a sensor, its file, and the factor that converts to the sensor's
    unit.
    """
    sensors, scaled = [sensor for sensor, _, _ in files], [file[1:] for file in files]
    return Meter(sensors, lambda: [read_number(*file) for file in scaled], min_interval_seconds)


def run_command(command: Sequence[str]) -> str:
    """Run a meter's command and return its standard output. Raise `Unavailable` if it fails.

    A non-zero exit code counts as a failure, and so does running for more than 10 s.
    """
    try:
        done = processes.run(
            command, timeout_seconds=_COMMAND_TIMEOUT_SECONDS, dies_with_parent=False
        )
    except InputError as error:
        raise Unavailable(str(error)) from None
    except TimeoutExpired:
        raise Unavailable(f"{command[0]} gave no answer in {_COMMAND_TIMEOUT_SECONDS} s") from None
    if done.returncode:
        first_line = done.stderr.strip().partition("\n")[0]
        raise Unavailable(f"{command[0]} failed: {first_line or f'exit {done.returncode}'}")
    return done.stdout.removeprefix("\ufeff")
