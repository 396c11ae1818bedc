"""The energy of one node by component and phase, with nothing counted twice.

The phases are given by the job's `Timeline`.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from solvemeter.harness.energy.curve import (
    TOO_COARSE,
    Curve,
    Flags,
    Floats,
    UnusableSensor,
    make_curve,
)
from solvemeter.harness.meters.base import describe_left_out, measured_by
from solvemeter.harness.meters.load import CPU_SENSOR
from solvemeter.harness.meters.sample_log import NodeSamples, Series
from solvemeter.harness.records.configuration import METERS

#: A sensor is discarded if its gaps cover more than this fraction of the run.
MAX_FILLED_FRACTION = 0.1
#: The number of sensor updates that a phase needs for an error near 10%, given that each of its
#: ends is uncertain by one update. A shorter phase is flagged `too_short`.
UPDATES_PER_PHASE = 10
_MAX_GRID_POINTS = 100_000
_CLOCK_ERROR_SECONDS = 0.01


@dataclass
class Timeline:
    """The phases of a job, as consecutive intervals on the job's clock.

    Each interval lasts until the next begins, so the intervals add up to the whole run. `idle_span`
    is the start and end of the period in which idle power was measured, if there was one.
    """

    origin_unix_seconds: float
    phases: list[str] = field(default_factory=list)
    repetitions: list[int] = field(default_factory=list)
    starts_seconds: list[float] = field(default_factory=list)
    end_seconds: float | None = None
    idle_span: tuple[float, float] | None = None

    @property
    def boundaries(self) -> Floats:
        """The start time of every interval, followed by the end time of the last."""
        return np.array([*self.starts_seconds, self.end_seconds or 0.0])

    @property
    def seconds(self) -> float | None:
        """The duration of the run, or None if it has no phases."""
        return float(self.boundaries[-1] - self.boundaries[0]) if self.phases else None

    def begin(self, phase: str, repetition: int, seconds: float) -> None:
        """Start a new interval at `seconds`, unless this phase and repetition are current."""
        if (self.phases[-1:], self.repetitions[-1:]) != ([phase], [repetition]):
            self.phases.append(phase)
            self.repetitions.append(repetition)
            self.starts_seconds.append(max([seconds, *self.starts_seconds[-1:]]))


@dataclass(frozen=True)
class _Component:
    """The energy of one component of a node, such as its CPUs, according to one meter.

    The arrays have one value per interval of the timeline, except that `joules_on_grid` has one per
    interval of `power_grid`.
    """

    meter: str
    joules: Floats
    filled_seconds: Floats
    missing_seconds: Floats
    stalled_seconds: Floats
    too_short: Flags
    update_seconds: float
    joules_on_grid: Floats
    idle_watts: float | None


@dataclass
class NodeEnergy:
    """The measured energy of one node, by component.

    `lost_components` names the components that have sensors but no usable readings.
    `busy_cpu_seconds` is the CPU time of all work on the node during the run, including other jobs.
    """

    components: dict[str, _Component] = field(default_factory=dict)
    lost_components: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    busy_cpu_seconds: float | None = None

    @property
    def parts_of_total(self) -> list[str]:
        """The components that are summed for the node's total, chosen so that none overlap."""
        return parts_of_total(self.components)

    @property
    def missing_seconds(self) -> float:
        """The total unsampled time of the worst component among those in the node's total."""
        parts = (self.components[name] for name in self.parts_of_total)
        return max((float(part.missing_seconds.sum()) for part in parts), default=0)

    @property
    def is_measured(self) -> bool:
        """Whether a meter covers the node's CPUs. If not, the node's energy has to be estimated."""
        return bool({"node", "module", "socket", "cpu"} & set(self.components))


def parts_of_total(components: Collection[str]) -> list[str]:
    """Return those of a node's components that cover the most of it without overlapping."""
    for enclosing in ("node", "module"):
        if enclosing in components:
            return [enclosing]
    host = ["socket"] if "socket" in components else ["cpu", "memory"]
    return [name for name in components if name in host or name.startswith("gpu")]


def is_memory_or_gpu(component: str) -> bool:
    """Return whether a component is memory or a GPU, which count in a total with the CPUs."""
    return component == "memory" or component.startswith("gpu")


def power_grid(boundaries: Floats) -> Floats:
    """Return the evenly spaced times, common to all nodes, that are used to find peak power.

    They run from the first of `boundaries` to the last, about 20 ms apart, or further in a long
    run.
    """
    count = np.clip((boundaries[-1] - boundaries[0]) / 0.02, 1, _MAX_GRID_POINTS)
    return np.linspace(boundaries[0], boundaries[-1], int(count) + 1)


def account_node(
    samples: NodeSamples,
    boundaries: Floats,
    idle_span: tuple[float, float] | None = None,
    max_filled_fraction: float = MAX_FILLED_FRACTION,
) -> NodeEnergy:
    """Compute a node's energy per component between consecutive `boundaries` from its samples.

    Times are in seconds on the job's clock. If several meters measure one component, the first
    usable one in `METERS` is taken. The idle power is measured over `idle_span`. A component
    without a usable meter raises no error, but is noted and listed in `lost_components`. A meter
    is unusable if its gaps cover more than `max_filled_fraction` of the time.
    """
    node = NodeEnergy(notes=[f"{meter}: {text}" for meter, text in samples.problems.items()])
    groups: dict[tuple[str, str], list[Series]] = defaultdict(list)
    for series in samples.series.values():
        if series.sensor.component and series.sensor.quantity in ("energy", "power"):
            groups[series.meter, series.sensor.component].append(series)

    left_out = {meter: dict(reasons) for meter, reasons in samples.left_out.items()}
    for meter, name in sorted(groups, key=lambda key: METERS.index(key[0])):
        if name in node.components:
            names = (series.sensor.name for series in groups[meter, name])
            reason = measured_by(node.components[name].meter)
            left_out.setdefault(meter, {}).update(dict.fromkeys(names, reason))
            continue
        members = _without_mirrors(groups[meter, name])
        try:
            curves = [
                _curve(samples, series, boundaries, max_filled_fraction) for series in members
            ]
        except UnusableSensor as problem:
            node.notes.append(f"{problem}, so it gives no {name} energy")
            node.lost_components.add(name)
            continue
        update_seconds = max(series.sensor.update_seconds for series in members)
        update_seconds = max(update_seconds, *(curve.step_seconds for curve in curves))
        node.components[name] = _component(meter, curves, update_seconds, boundaries, idle_span)
        node.notes += _caveats(f"{meter}'s {name} energy", curves, boundaries)
    for meter in sorted(left_out, key=METERS.index):
        node.notes += (f"{meter}: {line}" for line in describe_left_out(left_out[meter]))
    node.lost_components -= set(node.components)
    node.busy_cpu_seconds = _busy_cpu_seconds(samples, boundaries)
    return node


def seconds_of(series: Series, origin_ns: int) -> Floats:
    """Return the times of a series' samples, in seconds since `origin_ns`."""
    return (np.asarray(series.times_ns) - origin_ns) / 1e9


def covered_until(samples: NodeSamples, series: Series, run_seconds: float) -> float:
    """Return the latest time at which a run may end for a sensor's samples to count as complete.

    That is the time of the node's last sample plus an allowance of at most one sampling interval,
    which is smaller if `run_seconds` is short.
    """
    # A sampler that was killed at the end of the run misses less than one sampling interval.
    interval = float(np.diff(series.times_ns[-3:]).max(initial=0)) / 1e9
    allowance = min(interval, run_seconds * MAX_FILLED_FRACTION / 2)
    return samples.last_seconds + allowance + _CLOCK_ERROR_SECONDS


def format_rounded_seconds(seconds: float) -> str:
    """Format a duration to two significant digits, so that similar nodes get the same note.

    >>> format_rounded_seconds(0.0512), format_rounded_seconds(1234.5)
    ('0.051 s', '1200 s')
    """
    return f"{np.format_float_positional(seconds, 2, fractional=False, trim='-')} s"


def _without_mirrors(members: list[Series]) -> list[Series]:
    """Drop the series that duplicate the energy counter of an earlier series.

    Each die of an AMD CPU reports the counter of its whole socket, whereas Intel's dies have
    separate counters. The two cases are distinguished by comparing the increments.
    """

    def is_mirror(series: Series, other: Series) -> bool:
        if not series.sensor.may_mirror or series.sensor.may_mirror != other.sensor.may_mirror:
            return False
        count = min(len(series.values), len(other.values))
        steps, other_steps = (np.diff(np.asarray(s.values)[:count]) for s in (series, other))
        moved = (steps > 0) & (other_steps > 0)
        return bool(2 * (abs(steps - other_steps)[moved] < 2e-6).sum() > moved.sum())

    return [s for i, s in enumerate(members) if not any(is_mirror(s, o) for o in members[:i])]


def _curve(
    samples: NodeSamples, series: Series, boundaries: Floats, max_filled_fraction: float
) -> Curve:
    """Build a sensor's energy curve, or raise `UnusableSensor` if its readings are too poor.

    That includes gaps that cover more than `max_filled_fraction` of the run.
    """
    epochs = None
    for other in samples.series.values():
        if other.meter == series.meter and other.sensor.quantity == "epoch":
            epochs = np.interp(series.times_ns, other.times_ns, other.values)
    span = float(boundaries[0]), float(boundaries[-1])
    unsampled_at = [(start_ns - samples.origin_ns) / 1e9 for start_ns in samples.starts_ns]
    seconds, values = seconds_of(series, samples.origin_ns), np.asarray(series.values)
    if span[1] > covered_until(samples, series, span[1] - span[0]):
        unsampled_at.append(span[1])
    try:
        curve = make_curve(series.sensor, seconds, values, epochs, span, unsampled_at)
        fraction = curve.between(curve.filled_seconds, boundaries).sum() / (span[1] - span[0])
        if fraction > max_filled_fraction:
            gaps = f"could not be read for {fraction:.0%} of the time"
            raise UnusableSensor(TOO_COARSE if curve.step_seconds else gaps)
    except UnusableSensor as problem:
        raise UnusableSensor(f"{series.meter}'s sensor {series.sensor.name} {problem}") from None
    return curve


def _component(
    meter: str,
    curves: list[Curve],
    update_seconds: float,
    boundaries: Floats,
    idle_span: tuple[float, float] | None,
) -> _Component:
    def joules_between(times: Floats) -> Floats:
        return np.sum([curve.between(curve.joules, times) for curve in curves], axis=0)

    idle_watts = None
    if idle_span and idle_span[1] - idle_span[0] >= 2 * update_seconds:
        idle_watts = float(joules_between(np.array(idle_span))[0] / (idle_span[1] - idle_span[0]))
    joules = joules_between(boundaries)
    missing = np.max([curve.between(curve.missing_seconds, boundaries) for curve in curves], axis=0)
    is_stalled = (joules == 0) & (missing == 0)
    return _Component(
        meter,
        joules,
        np.max([curve.between(curve.filled_seconds, boundaries) for curve in curves], axis=0),
        missing,
        np.max([curve.between(curve.stalled_seconds, boundaries) for curve in curves], axis=0),
        (np.diff(boundaries) < UPDATES_PER_PHASE * update_seconds) | is_stalled,
        update_seconds,
        joules_between(power_grid(boundaries)),
        idle_watts,
    )


def _caveats(subject: str, curves: list[Curve], boundaries: Floats) -> list[str]:
    """Return notes on the time for which the energy curves were filled in or stalled."""
    filled = max(curve.between(curve.filled_seconds, boundaries).sum() for curve in curves)
    stalled = max(curve.between(curve.stalled_seconds, boundaries).sum() for curve in curves)
    caveats = []
    if filled > 0:
        duration = format_rounded_seconds(filled)
        is_coarse = any(curve.step_seconds for curve in curves)
        gaps = "between the steps of its counter" if is_coarse else "of resets or failed readings"
        caveats.append(f"{subject} is estimated over {duration} {gaps}")
    if stalled > 0:
        duration = format_rounded_seconds(stalled)
        caveats.append(f"{subject} did not increase for {duration}, and may be too low")
    return caveats


def _busy_cpu_seconds(samples: NodeSamples, boundaries: Floats) -> float | None:
    """Return the CPU time of all work on the node during the run, or None if it was not sampled."""
    series = samples.series.get(("load", CPU_SENSOR))
    if series is None or len(series.values) < 2:
        return None
    # Each reading is the mean since the one before.
    lengths = np.diff(np.clip(seconds_of(series, samples.origin_ns), *boundaries[[0, -1]]))
    busy_fractions = np.nan_to_num(np.asarray(series.values)[1:]) / 100
    return float(busy_fractions @ lengths) * samples.cpus
