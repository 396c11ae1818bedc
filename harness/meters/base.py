"""The interface of a meter."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import TimeoutExpired

from solvemeter.errors import InputError, Unavailable
from solvemeter.harness.launch import processes
from solvemeter.harness.machine import read_text
from solvemeter.harness.records.configuration import NO_LIMITS, MeasurementOptions, PowerLimits

UNITS = {
    "energy": "J",
    "power": "W",
    "temperature": "degC",
    "fan": "rpm",
    "utilisation": "%",
    "frequency limit": "MHz",
    "power limit": "W",
    "CPU time": "s",
    "epoch": "1",  # While it stays the same, the meter's counters have not restarted.
}
_COMMAND_TIMEOUT_SECONDS = 10
_MOST_NAMED = 8


@dataclass(frozen=True)
class Sensor:
    """One stream of readings, in the unit of its quantity.

    Sensors of one meter with the same `component` add up. The components that may enter a total
    are node, module, socket, cpu, memory and gpu0, gpu1...; any other is only reported.
    """

    name: str
    quantity: str
    component: str = ""
    update_seconds: float = 0.0
    wrap_joules: float | None = None
    may_mirror: str = ""  # Sensors with the same text here may all show one counter.


@dataclass(frozen=True)
class Meter:
    """`read` gives one value for each sensor, NaN where that failed.

    `left_out` says why, for each sensor of energy or power that was found but enters no component.
    """

    sensors: Sequence[Sensor]
    read: Callable[[], Sequence[float]]
    least_interval_seconds: float = 0.0
    left_out: Mapping[str, str] = field(default_factory=dict)
    #: The interval grows with the run's age, to keep a day's samples few.
    samples_per_age: int = 2000
    #: Whether a meter with a least interval can afford an extra reading now, at a change of phase.
    can_read_early: Callable[[], bool] = lambda: False


@dataclass(frozen=True)
class Search:
    """`gpus` is the job's CUDA_VISIBLE_DEVICES on this node, or None for every GPU.

    `job_cpu` reads the CPU seconds that a measured command or a session has used on this node.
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
    ) -> "Search":
        return cls(options, os.environ.get("CUDA_VISIBLE_DEVICES"), limits, job_cpu)


class Unreadable(Unavailable):
    """The meter is there but cannot be used, which a run's notes tell."""


def measured_by(other: str) -> str:
    """Why a sensor is left out, where another meter or sensor has its component."""
    return f"{other} measures the same"


def describe_left_out(reasons: Mapping[str, str]) -> list[str]:
    """One line for each reason. Sensors that differ only in their numbers are named by their ends.

    >>> describe_left_out({f"core{n}": "nested" for n in range(9)} | {"a": "odd", "b": "odd"})
    ['left out core0 to core8 (9 sensors): nested', 'left out a, b: odd']
    """
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, reason in reasons.items():
        groups[reason][re.sub(r"\d+", "", name)].append(name)

    def listed(names: list[str]) -> str:
        if len(names) <= _MOST_NAMED:
            return ", ".join(names)
        first, *_, last = sorted(names, key=lambda name: (len(name), name))
        return f"{first} to {last} ({len(names)} sensors)"

    return [
        f"left out {', '.join(map(listed, kinds.values()))}: {reason}"
        for reason, kinds in groups.items()
    ]


def read_number(path: Path, scale: float = 1.0) -> float:
    """The number that a file begins with."""
    try:
        return float(read_text(path).split()[0]) * scale
    except (ValueError, IndexError):
        return math.nan


def file_meter(
    files: Sequence[tuple[Sensor, Path, float]], least_interval_seconds: float = 0.0
) -> Meter:
    """A meter of sysfs files, each with the factor that brings it to its sensor's unit."""
    sensors, scaled = [sensor for sensor, _, _ in files], [file[1:] for file in files]
    return Meter(sensors, lambda: [read_number(*file) for file in scaled], least_interval_seconds)


def run_command(command: Sequence[str]) -> str:
    """Return what a meter's command prints, or raise `Unavailable`."""
    try:
        done = processes.run(command, timeout_seconds=_COMMAND_TIMEOUT_SECONDS, is_tied=False)
    except InputError as error:
        raise Unavailable(str(error)) from None
    except TimeoutExpired:
        raise Unavailable(f"{command[0]} gave no answer") from None
    if done.returncode:
        first_line = done.stderr.strip().partition("\n")[0]
        raise Unavailable(f"{command[0]} failed: {first_line or f'exit {done.returncode}'}")
    return done.stdout.removeprefix("\ufeff")
