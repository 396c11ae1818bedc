"""Summarising a run's temperatures, fan speeds and utilisation over its time and its nodes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

import numpy as np

from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.node import seconds_of
from solvemeter.harness.meters.load import CPU_SENSOR
from solvemeter.harness.meters.sample_log import NodeSamples, Series

#: For each result field, the quantity and the patterns of the names of its sensors. The first
#: pattern that matches any sensor of a node is used, so that a package comes before its cores.
_SENSORS = {
    "mean_cpu_celsius": (
        "temperature",
        (r"package|tdie", r"tctl|(?<![a-z])cpu", r"coretemp|k10temp|zenpower"),
    ),
    "mean_gpu_celsius": ("temperature", (r"amdgpu.*edge|^gpu|^accel", r"gpu")),
    "mean_inlet_celsius": ("temperature", (r"inlet|ambient|intake",)),
    "mean_exhaust_celsius": ("temperature", (r"exhaust|outlet",)),
    "mean_fan_rpm": ("fan", (r"",)),
    "mean_gpu_percent": ("utilisation", (r"^gpu",)),
    "mean_memory_percent": ("utilisation", (r"^memory$",)),
}
_PEAKS = {"mean_cpu_celsius": "peak_cpu_celsius", "mean_gpu_celsius": "peak_gpu_celsius"}
#: A sensor that is not connected reads outside its range, such as -128 °C or 65,535 rpm.
_RANGES = {"temperature": (-50, 125), "fan": (0, 50_000), "utilisation": (0, 100)}
#: A sensor's readings may start or end this long, plus two of its intervals, inside the run.
_MAX_GAP_SECONDS = 5


class Climate:
    """An accumulator of the result's fields for temperatures, fan speeds and utilisation.

    A mean is taken over the run from `start` to `end`, then over a node's sensors, and then over
    the nodes. A field is None unless every node has readings for all of the run. GPUs are exempt,
    because not every node needs to have them.
    """

    def __init__(self, start: float, end: float) -> None:
        self._start, self._end, self._nodes = start, end, 0
        self._values: dict[str, list[float]] = defaultdict(list)

    def add_node(self, samples: NodeSamples | None) -> None:
        """Add a node's readings, or None for a node that has none."""
        self._nodes += 1
        if samples is None or self._end <= self._start:
            return
        for name, (quantity, patterns) in _SENSORS.items():
            curves = list(self._curves(_matching(samples, quantity, patterns), samples.origin_ns))
            # A sensor that always reads 0 is an empty connector, unless all the fans stand still.
            if quantity != "utilisation":
                curves = [c for c in curves if c[1].any()] or (curves if quantity == "fan" else [])
            if curves:
                self._values[name].append(fmean(np.trapezoid(v, t) / np.ptp(t) for t, v in curves))
            if curves and name in _PEAKS:
                self._values[_PEAKS[name]].append(max(values.max() for _, values in curves))
        if load := samples.series.get(("load", CPU_SENSOR)):
            self._add_cpu_utilisation(seconds_of(load, samples.origin_ns), np.asarray(load.values))

    def fields(self) -> dict[str, float]:
        """Return the result fields that are known."""
        return {
            name: float(max(values) if name.startswith("peak") else fmean(values))
            for name, values in self._values.items()
            if (len(values) == self._nodes or "gpu" in name) and not np.isnan(values).any()
        }

    def _curves(self, sensors: list[Series], origin_ns: int) -> Iterator[tuple[Floats, Floats]]:
        """Yield each working sensor's times and values, from exactly the run's start to its end.

        The values are NaN if the readings do not cover the run.
        """
        for series in sensors:
            times, values = seconds_of(series, origin_ns), np.asarray(series.values)
            low, high = _RANGES[series.sensor.quantity]
            is_valid = (low <= values) & (values <= high)
            if not is_valid.any():
                continue
            interval, times = np.diff(times).max(initial=0), times[is_valid]
            inside = times[(self._start < times) & (times < self._end)]
            grid = np.concatenate([[self._start], inside, [self._end]])
            known = values[is_valid] * (1 if self._is_covered(times, interval) else np.nan)
            yield grid, np.interp(grid, times, known)

    def _add_cpu_utilisation(self, times: Floats, percents: Floats) -> None:
        """Add a node's CPU utilisation, from readings that are each a mean since the one before."""
        weights = np.diff(times.clip(self._start, self._end)) * np.isfinite(percents[1:])
        if weights.any() and self._is_covered(times, np.diff(times).max()):
            mean = np.average(np.nan_to_num(percents[1:]), weights=weights)
            self._values["mean_cpu_percent"].append(min(100.0, float(mean)))

    def _is_covered(self, times: Floats, interval: float) -> bool:
        gap = max(times[0] - self._start, self._end - times[-1])
        return bool(gap <= _MAX_GAP_SECONDS + 2 * interval)


def _matching(samples: NodeSamples, quantity: str, patterns: tuple[str, ...]) -> list[Series]:
    """Return a node's sensors of a quantity that match the first pattern which matches any."""
    own = [each for each in samples.series.values() if each.sensor.quantity == quantity]
    matches = ([each for each in own if re.search(p, each.sensor.name, re.I)] for p in patterns)
    return next(filter(None, matches), [])
