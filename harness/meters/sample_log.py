"""A node's raw samples as lines of JSON, which can be appended, piped, or cut off at any point."""

import json
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from solvemeter.harness.meters.base import Sensor


@dataclass
class Series:
    """One sensor's readings, on its node's monotonic clock. A failed reading is NaN."""

    meter: str
    sensor: Sensor
    times_ns: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


def sensor_lines(meter: str, sensors: Sequence[Sensor]) -> Iterator[str]:
    return (log_line("sensor", meter, i, asdict(sensor)) for i, sensor in enumerate(sensors))


def sample_line(meter: str, time_ns: int, values: Sequence[float]) -> str:
    readings = [value if math.isfinite(value) else None for value in values]
    return log_line("sample", meter, time_ns, readings)


def log_line(*fields: object) -> str:
    return json.dumps(fields, separators=(",", ":")) + "\n"


class NodeSamples:
    """What a log says. A sampler that took over from a dead one continues the same series.

    `starts_ns` has when each began. `origin_ns` is the node's clock at the zero of the job's.
    """

    def __init__(self, lines: Iterable[str] = ()) -> None:
        self.series: dict[tuple[str, str], Series] = {}
        self.absent: dict[str, str] = {}
        self.problems: dict[str, str] = {}
        self.left_out: dict[str, dict[str, str]] = {}
        self.starts_ns: list[int] = []
        self.origin_ns = 0
        self._columns: dict[str, list[Series]] = {}
        for line in lines:
            self.add(line)

    @property
    def last_ns(self) -> int | None:
        return max((s.times_ns[-1] for s in self.series.values() if s.times_ns), default=None)

    def add(self, line: str) -> int | None:
        """Take in one line, unless it is torn. Returns the time of a sample."""
        try:
            record = json.loads(line)
        except ValueError:
            return None
        return self.add_record(record)

    def add_record(self, record: Any) -> int | None:
        match record:
            case ["sample", meter, time_ns, values] if len(values) == len(self._of(meter)):
                for series, value in zip(self._of(meter), values, strict=True):
                    series.times_ns.append(time_ns)
                    series.values.append(math.nan if value is None else value)
                return int(time_ns)
            case ["sample", meter, *_]:
                self.problems[meter] = "its samples were dropped, as its list of sensors was lost"
            case ["sensor", meter, index, fields]:
                new = Series(meter, Sensor(**fields))
                self._of(meter)[index:] = [self.series.setdefault((meter, new.sensor.name), new)]
            case ["start", time_ns]:
                self.starts_ns.append(time_ns)
            case ["origin", origin_ns, *_]:
                self.origin_ns = origin_ns
            case ["absent", meter, reason]:
                self.absent[meter] = reason
            case ["left out", meter, reasons]:
                self.left_out[meter] = reasons
            case ["problem", meter, problem]:
                self.problems[meter] = problem
        return None

    def _of(self, meter: str) -> list[Series]:
        return self._columns.setdefault(meter, [])
