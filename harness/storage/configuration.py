"""What to measure."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from solvemeter.harness.errors import HarnessError

DEFAULT_EVENTS = (
    "PAPI_TOT_INS",
    "PAPI_TOT_CYC",
    "PAPI_LD_INS",
    "PAPI_SR_INS",
    "PAPI_L1_DCM",
    "PAPI_L3_TCM",
    "PAPI_BR_INS",
)
COUNTER_SOURCES = ("auto", "papi", "perf", "clocks")
# Where two meters see the same component, the earlier one is believed.
METERS = ("site", "cray", "nvml", "rapl", "rapl-perf", "hwmon", "ipmi")
MOST_EVENTS = 64


@dataclass(frozen=True)
class MeasurementOptions:
    """`meters` of None means every meter found; an empty tuple means none."""

    events: tuple[str, ...] = DEFAULT_EVENTS
    counter_source: str = "auto"
    meters: tuple[str, ...] | None = None
    meter_command: str | None = None
    sample_seconds: float = 0.05
    idle_seconds: float = 0.0
    watts_per_core: float = 10.0

    def __post_init__(self) -> None:
        if len(self.events) > MOST_EVENTS:
            raise HarnessError(f"at most {MOST_EVENTS} events can be counted")
        if self.counter_source not in COUNTER_SOURCES:
            raise HarnessError(f"the counter source must be one of {', '.join(COUNTER_SOURCES)}")
        for meter in self.meters or ():
            if meter not in METERS:
                raise HarnessError(f"there is no meter {meter!r}; choose from {', '.join(METERS)}")
        if "site" in (self.meters or ()) and not self.meter_command:
            raise HarnessError("the site meter needs a meter command")
        if not 0.001 <= self.sample_seconds <= 60:
            raise HarnessError("the sample interval must be from 0.001 to 60 seconds")
        if not 0 <= self.idle_seconds <= 3600:
            raise HarnessError("the idle baseline must be from 0 to 3600 seconds")
        if not 0 < self.watts_per_core < math.inf:
            raise HarnessError("the watts per core must be a positive number")
        try:
            shlex.split(self.meter_command or "")
        except ValueError as error:
            raise HarnessError(f"cannot read the meter command: {error}") from None

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "MeasurementOptions":
        """From JSON or TOML, where tuples are lists."""
        plain: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()
        }
        return cls(**plain)
