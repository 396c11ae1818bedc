"""The interface of a meter."""

import math
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

from solvemeter.errors import Unavailable
from solvemeter.harness.machine import read_text
from solvemeter.harness.storage.configuration import NO_LIMITS, MeasurementOptions, PowerLimits

UNITS = {
    "energy": "J",
    "power": "W",
    "temperature": "degC",
    "fan": "rpm",
    "utilisation": "%",
    "frequency limit": "MHz",
    "power limit": "W",
    "epoch": "1",  # While it stays the same, the meter's counters have not restarted.
}
_COMMAND_TIMEOUT_SECONDS = 10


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
    """`read` gives one value for each sensor, NaN where that failed."""

    sensors: Sequence[Sensor]
    read: Callable[[], Sequence[float]]
    least_interval_seconds: float = 0.0


@dataclass(frozen=True)
class Search:
    """`gpus` is the job's CUDA_VISIBLE_DEVICES on this node, or None for every GPU."""

    options: MeasurementOptions
    gpus: str | None = None
    limits: PowerLimits = NO_LIMITS

    @classmethod
    def of_this_process(
        cls, options: MeasurementOptions, limits: PowerLimits = NO_LIMITS
    ) -> "Search":
        return cls(options, os.environ.get("CUDA_VISIBLE_DEVICES"), limits)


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
    """What the command prints. One that hangs is ended, with its children."""
    try:
        process = Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True)
    except OSError as error:
        raise Unavailable(f"cannot run {command[0]}: {error.strerror}") from None
    with process:
        try:
            output, message = process.communicate(timeout=_COMMAND_TIMEOUT_SECONDS)
        except TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            raise Unavailable(f"{command[0]} gave no answer") from None
    if process.returncode:
        first_line = message.decode(errors="replace").strip().partition("\n")[0]
        raise Unavailable(f"{command[0]} failed: {first_line or f'exit {process.returncode}'}")
    return output.decode("utf-8-sig", "replace")
