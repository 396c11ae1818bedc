"""A node's energy by component, with nothing counted twice.

The job's phases, as intervals on its clock.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from solvemeter.harness.energy.curve import Curve, Flags, Floats, UnusableSensor, make_curve
from solvemeter.harness.meters.base import describe_left_out, measured_by
from solvemeter.harness.meters.load import CPU_SENSOR
from solvemeter.harness.meters.sample_log import NodeSamples, Series
from solvemeter.harness.records.configuration import METERS


@dataclass
class Timeline:
    """Each interval lasts until the next begins, so the intervals add up to the whole run."""

    origin_unix_seconds: float
    phases: list[str] = field(default_factory=list)
    repetitions: list[int] = field(default_factory=list)
    starts_seconds: list[float] = field(default_factory=list)
    end_seconds: float | None = None
    idle_span: tuple[float, float] | None = None

    @property
    def boundaries(self) -> Floats:
        return np.array([*self.starts_seconds, self.end_seconds or 0.0])

    @property
    def seconds(self) -> float | None:
        return float(self.boundaries[-1] - self.boundaries[0]) if self.phases else None

    def begin(self, phase: str, repetition: int, seconds: float) -> None:
        if (self.phases[-1:], self.repetitions[-1:]) != ([phase], [repetition]):
            self.phases.append(phase)
            self.repetitions.append(repetition)
            self.starts_seconds.append(max([seconds, *self.starts_seconds[-1:]]))


# A sensor is set aside if more of the run than this would have to be filled in.
MOST_FILLED_SHARE = 0.1
# An interval's ends are each uncertain by one update, so this many keep the error near 10%.
UPDATES_PER_PHASE = 10
_MOST_GRID_POINTS = 100_000
_CLOCK_ERROR_SECONDS = 0.01


@dataclass(frozen=True)
class Component:
    """One meter's view of one component. Its arrays have a value for each interval."""

    meter: str
    joules: Floats
    filled_seconds: Floats
    missing_seconds: Floats
    too_short: Flags
    update_seconds: float
    joules_on_grid: Floats
    idle_watts: float | None


@dataclass
class NodeEnergy:
    components: dict[str, Component] = field(default_factory=dict)
    lost_components: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    busy_cpu_seconds: float | None = None

    @property
    def parts_of_total(self) -> list[str]:
        """The components that add up to as much of the node as is measured."""
        for whole in ("node", "module"):
            if whole in self.components:
                return [whole]
        host = ["socket"] if "socket" in self.components else ["cpu", "memory"]
        return [name for name in self.components if name in host or name.startswith("gpu")]

    @property
    def missing_seconds(self) -> float:
        parts = (self.components[name] for name in self.parts_of_total)
        return max((float(part.missing_seconds.sum()) for part in parts), default=0)

    @property
    def is_measured(self) -> bool:
        return bool({"node", "module", "socket", "cpu"} & set(self.components))


def is_part_of_node(component: str) -> bool:
    """Whether a sum of components needs it, beside that of the CPUs."""
    return component == "memory" or component.startswith("gpu")


def power_grid(boundaries: Floats) -> Floats:
    """The times, the same on every node, at which power is compared."""
    count = np.clip((boundaries[-1] - boundaries[0]) / 0.02, 1, _MOST_GRID_POINTS)
    return np.linspace(boundaries[0], boundaries[-1], int(count) + 1)


def account_node(
    samples: NodeSamples, boundaries: Floats, idle_span: tuple[float, float] | None = None
) -> NodeEnergy:
    """Energy between successive `boundaries`, in seconds on the job's clock."""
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
            curves = [_curve(samples, series, boundaries) for series in members]
        except UnusableSensor as problem:
            node.notes.append(f"{problem}, so it gives no {name} energy")
            node.lost_components.add(name)
            continue
        update_seconds = max(series.sensor.update_seconds for series in members)
        node.components[name] = _component(meter, curves, update_seconds, boundaries, idle_span)
        node.notes += _caveats(f"{meter}'s {name} energy", curves, boundaries)
    for meter in sorted(left_out, key=METERS.index):
        node.notes += (f"{meter}: {line}" for line in describe_left_out(left_out[meter]))
    node.lost_components -= set(node.components)
    node.busy_cpu_seconds = _busy_cpu_seconds(samples, boundaries)
    return node


def seconds_of(series: Series, origin_ns: int) -> Floats:
    return (np.asarray(series.times_ns) - origin_ns) / 1e9


def _without_mirrors(members: list[Series]) -> list[Series]:
    """AMD's dies each show their socket's counter; Intel's count for themselves."""

    def is_mirror(series: Series, other: Series) -> bool:
        if not series.sensor.may_mirror or series.sensor.may_mirror != other.sensor.may_mirror:
            return False
        count = min(len(series.values), len(other.values))
        steps, other_steps = (np.diff(np.asarray(s.values)[:count]) for s in (series, other))
        moved = (steps > 0) & (other_steps > 0)
        return bool(2 * (abs(steps - other_steps)[moved] < 2e-6).sum() > moved.sum())

    return [s for i, s in enumerate(members) if not any(is_mirror(s, o) for o in members[:i])]


def covered_until(samples: NodeSamples, series: Series, run_seconds: float) -> float:
    """Return the latest end of a run of that length for which a series counts as complete."""
    # A sampler that was killed at the end of the run is short by less than one interval.
    interval = float(np.diff(series.times_ns[-3:]).max(initial=0)) / 1e9
    allowance = min(interval, run_seconds * MOST_FILLED_SHARE / 2)
    return samples.last_seconds + allowance + _CLOCK_ERROR_SECONDS


def _curve(samples: NodeSamples, series: Series, boundaries: Floats) -> Curve:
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
        share = curve.between(curve.filled_seconds, boundaries).sum() / (span[1] - span[0])
        if share > MOST_FILLED_SHARE:
            raise UnusableSensor(f"could not be read for {share:.0%} of the time")
    except UnusableSensor as problem:
        raise UnusableSensor(f"{series.meter}'s sensor {series.sensor.name} {problem}") from None
    return curve


def _component(
    meter: str,
    curves: list[Curve],
    update_seconds: float,
    boundaries: Floats,
    idle_span: tuple[float, float] | None,
) -> Component:
    def joules_between(times: Floats) -> Floats:
        return np.sum([curve.between(curve.joules, times) for curve in curves], axis=0)

    idle_watts = None
    if idle_span and idle_span[1] - idle_span[0] >= 2 * update_seconds:
        idle_watts = float(joules_between(np.array(idle_span))[0] / (idle_span[1] - idle_span[0]))
    joules = joules_between(boundaries)
    missing = np.max([curve.between(curve.missing_seconds, boundaries) for curve in curves], axis=0)
    stood_still = (joules == 0) & (missing == 0)
    return Component(
        meter,
        joules,
        np.max([curve.between(curve.filled_seconds, boundaries) for curve in curves], axis=0),
        missing,
        (np.diff(boundaries) < UPDATES_PER_PHASE * update_seconds) | stood_still,
        update_seconds,
        joules_between(power_grid(boundaries)),
        idle_watts,
    )


def roughly(seconds: float) -> str:
    """Two digits, so that nodes with the same trouble share a note.

    >>> roughly(0.0512), roughly(1234.5)
    ('0.051 s', '1200 s')
    """
    return f"{np.format_float_positional(seconds, 2, fractional=False, trim='-')} s"


def _caveats(subject: str, curves: list[Curve], boundaries: Floats) -> list[str]:
    filled = max(curve.between(curve.filled_seconds, boundaries).sum() for curve in curves)
    stalled = max(curve.between(curve.stalled_seconds, boundaries).sum() for curve in curves)
    caveats = []
    if filled > 0:
        caveats.append(
            f"{subject} is estimated over {roughly(filled)} of resets or failed readings"
        )
    if stalled > 0:
        caveats.append(f"{subject} stood still for {roughly(stalled)}, and may be too low")
    return caveats


def _busy_cpu_seconds(samples: NodeSamples, boundaries: Floats) -> float | None:
    series = samples.series.get(("load", CPU_SENSOR))
    if series is None or len(series.values) < 2:
        return None
    # Each reading is the mean since the one before.
    lengths = np.diff(np.clip(seconds_of(series, samples.origin_ns), *boundaries[[0, -1]]))
    busy_shares = np.nan_to_num(np.asarray(series.values)[1:]) / 100
    return float(busy_shares @ lengths) * samples.cpus
