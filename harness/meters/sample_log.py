"""The sample log, which holds a node's raw meter samples as lines of JSON.

The log can be appended to or sent through a pipe, and stays readable if it is cut off at any point.
"""

import json
import math
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any

from solvemeter.harness.meters.base import Sensor

_SAMPLE_START = '["sample",'


@dataclass
class Series:
    """The time series of one sensor, on its node's monotonic clock. A failed reading is NaN."""

    meter: str
    sensor: Sensor
    times_ns: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


def sensor_lines(meter: str, sensors: Sequence[Sensor]) -> Iterator[str]:
    """Return the log lines that declare a meter's sensors. They must precede its samples."""
    return (log_line("sensor", meter, i, asdict(sensor)) for i, sensor in enumerate(sensors))


def sample_line(meter: str, time_ns: int, values: Sequence[float]) -> str:
    """Encode one reading of all of a meter's sensors as a line of the sample log.

    `time_ns` is on the node's clock. A value that is not finite is written as null.
    """
    readings = [value if math.isfinite(value) else None for value in values]
    return log_line("sample", meter, time_ns, readings)


def log_line(*fields: object) -> str:
    """Encode a record of the sample log as a JSON array on one line, without a line ending.

    The first field is the record's type.
    """
    return json.dumps(fields, separators=(",", ":"))


def without_early_samples(lines: Iterable[str]) -> Iterator[str]:
    """Filter a sample log down to each meter's last three samples and all other records.

    The samples come after the other records. More than the last sample is kept because a kill may
    have truncated the last line.
    """
    latest = defaultdict[str, deque[str]](lambda: deque(maxlen=3))
    for line in lines:
        if line.startswith(_SAMPLE_START):
            latest[line.split(",", 2)[1]].append(line)
        else:
            yield line
    yield from chain.from_iterable(latest.values())


class NodeSamples:
    """The parsed sample log of one node: each sensor's time series and the meters' problems.

    If a sampler died and another took over, their samples form one series, and `starts_ns` holds
    the start time of each sampler. `stop_ns` is when the last of them was told to stop, or infinity
    if it never was. `origin_ns` is the node's clock at time zero of the job's clock. `cpus` is the
    number of the node's CPUs.
    """

    def __init__(self, lines: Iterable[str] = ()) -> None:
        self.series: dict[tuple[str, str], Series] = {}
        self.absent: dict[str, str] = {}
        self.problems: dict[str, str] = {}
        self.left_out: dict[str, dict[str, str]] = {}
        self.starts_ns: list[int] = []
        self.stop_ns = math.inf
        self.origin_ns = self.unreadable_lines = 0
        self.cpus = 1
        self._columns: dict[str, list[Series]] = {}
        for line in lines:
            self.add(line)

    @property
    def last_seconds(self) -> float:
        """The time of the node's last sample on the job's clock, or 0 if it has none."""
        return self.last_seconds_of(self.series.values()) or 0

    def last_seconds_of(self, selected: Iterable[Series]) -> float | None:
        """Return the time of the series' latest sample on the job's clock, or None if empty."""
        times_ns = [series.times_ns[-1] for series in selected if series.times_ns]
        return (max(times_ns) - self.origin_ns) / 1e9 if times_ns else None

    def add(self, line: str) -> None:
        """Parse one line of the sample log and store its record, or count it as unreadable."""
        try:
            self._add_record(json.loads(line))
        except (ValueError, LookupError, TypeError, OverflowError):
            self.unreadable_lines += bool(line.strip())

    def _add_record(self, record: Any) -> None:
        match record:
            case ["sample", meter, int(time_ns), values] if len(values) == len(
                self._series_of(meter)
            ):
                readings = [math.nan if value is None else float(value) for value in values]
                for series, value in zip(self._series_of(meter), readings, strict=True):
                    series.times_ns.append(time_ns)
                    series.values.append(value)
            case ["sample", meter, *_]:
                self.problems[meter] = "its samples were dropped, as its list of sensors was lost"
            case ["sensor", meter, index, fields]:
                new = Series(meter, Sensor(**fields))
                self._series_of(meter)[index:] = [
                    self.series.setdefault((meter, new.sensor.name), new)
                ]
            case ["start", int(time_ns), int(cpus)]:
                self.starts_ns.append(time_ns)
                self.stop_ns, self.cpus = math.inf, cpus
            case ["stop", int(time_ns)]:
                self.stop_ns = time_ns
            case ["absent", meter, reason]:
                self.absent[meter] = reason
            case ["left out", meter, reasons]:
                self.left_out[meter] = reasons
            case ["problem", meter, problem]:
                self.problems[meter] = problem
            case [str(), *_]:
                pass
            case _:
                raise ValueError

    def _series_of(self, meter: str) -> list[Series]:
        return self._columns.setdefault(meter, [])
