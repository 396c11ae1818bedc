"""The checks of the energy meters, which are sampled while the node is idle and then loaded.

`observe` takes the samples, and `judge` is a function of those alone.
"""

import copy
import math
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from solvemeter.benchmarks.doctor.checks import Check, Status
from solvemeter.harness import machine
from solvemeter.harness.energy.curve import Flags, Floats
from solvemeter.harness.energy.node import (
    MAX_FILLED_FRACTION,
    UPDATES_PER_PHASE,
    account_node,
    parts_of_total,
    seconds_of,
)
from solvemeter.harness.meters import load, nvml
from solvemeter.harness.meters.base import DiscoverySettings, describe_left_out, is_whole_watt_hours
from solvemeter.harness.meters.sample_log import NodeSamples, Series
from solvemeter.harness.meters.sampler import ENERGY_METERS, Discovery, Sampler, requested_meters
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.kernels import _synthetic

#: The name under which the GPUs' own power readings are sampled, beside their energy counters.
GPU_POWER = "nvml power"
# The first part of each period is not used, because a BMC's reading lags by seconds.
_SETTLING_FRACTION = 0.4
# The watts that one sensor can plausibly show. The limits are close enough to each other that the
# usual readings fall outside them if they are off by a factor of 1000.
_PLAUSIBLE_WATTS = {
    **{"node": (5, 20_000), "platform": (2, 20_000), "module": (10, 4000), "socket": (5, 3000)},
    **{"cpu": (1, 3000), "core": (0.2, 3000), "memory": (0.2, 1500), "gpu": (1, 2000)},
}
_OTHER_PLAUSIBLE_WATTS = 0, 1000
_DRIVEN_BY_CPUS = ("node", "platform", "module", "socket", "cpu", "core")
_MIN_RISE, _MAX_EXCESS_OF_PARTS, _AGREEMENT = 0.05, 0.05, 0.2
# A meter need not rise unless the load adds this much to the utilisation of the node's CPUs.
_MIN_ADDED_PERCENT = 25
_STREAMED_BYTES, _MAX_BYTES_PER_THREAD, _CACHED_NUMBERS = 2**29, 2**25, 512


@dataclass(frozen=True)
class Observation:
    """The samples of a node that was first idle and then loaded.

    `boundaries` has the start and the end of the idle period, and then of the loaded one, in
    seconds on the samples' clock. The percentages are the utilisation of all of the node's CPUs.
    `requested` holds the meters that the user named or configured.
    """

    samples: NodeSamples
    boundaries: Floats
    idle_percent: float
    loaded_percent: float
    requested: Collection[str] = ()


@dataclass(frozen=True)
class _Power:
    """The mean power of one component according to one meter, in each of the two periods."""

    meter: str
    component: str
    idle_watts: float
    loaded_watts: float


def observe(options: MeasurementOptions, seconds: float) -> Observation:
    """Sample the meters as a run does, for about `seconds`, or not at all if there are none."""
    samples, search = NodeSamples(), DiscoverySettings.of_this_process(options)
    has_gpus = options.meters is None or "nvml" in options.meters
    extra_meters: dict[str, Discovery] = {GPU_POWER: nvml.discover_power} if has_gpus else {}
    sampler = Sampler(search, samples.add, extra_meters, is_patient=True)
    utilisation, times, percents = load.discover(search), [], []

    def wait() -> None:
        time.sleep(seconds / 2 * _SETTLING_FRACTION)
        utilisation.read()
        times.append(time.monotonic())
        time.sleep(seconds / 2 * (1 - _SETTLING_FRACTION))
        times.append(time.monotonic())
        percents.append(utilisation.read()[0])

    try:
        if all(meter in samples.absent for meter in _meters_asked_for(options)):
            return Observation(samples, np.zeros(4), math.nan, math.nan, requested_meters(options))
        wait()
        with _loading_all_cpus():
            wait()
    finally:
        sampler.stop()
    return Observation(
        samples, np.array(times), percents[0], percents[1], requested_meters(options)
    )


def judge(seen: Observation) -> Iterator[Check]:
    """Yield the checks of each meter, and then of the meters against each other."""
    powers: list[_Power] = []
    for meter in (*ENERGY_METERS, GPU_POWER):
        by_component = defaultdict(list)
        for series in seen.samples.series.values():
            sensor = series.sensor
            if (
                series.meter == meter
                and sensor.component
                and sensor.quantity in ("energy", "power")
            ):
                by_component[sensor.component].append(series)
        if meter != GPU_POWER:
            yield from _omissions(meter, seen, bool(by_component))
        for component, members in by_component.items():
            checks = [_check_sensor(series, seen) for series in members]
            yield from checks
            if any(check.status != "passed" for check in checks):
                continue
            power = _power_of(members, seen)
            powers += [power] if power else []
            if meter != GPU_POWER:
                yield _check_rise(members, component, power, seen)
            # A sum rises even if one of its sockets' meters does not.
            if len(members) > 1 and component in _DRIVEN_BY_CPUS:
                for series in members:
                    power = _power_of([series], seen)
                    yield _check_rise([series], series.sensor.name, power, seen, len(members))
    yield from _check_agreement(powers)
    yield from _check_parts(powers)


def _meters_asked_for(options: MeasurementOptions) -> list[str]:
    meters = ENERGY_METERS if options.meters is None else options.meters
    return [*meters, *["site"] * bool(options.meter_command)]


@contextmanager
def _loading_all_cpus() -> Iterator[None]:
    """Keep every usable CPU busy during the block, by turns with arithmetic and with memory."""
    has_quota = machine.usable_cores() < len(machine.allowed_cores())
    count = machine.usable_cores() if has_quota else len(machine.allowed_cpus())
    numbers, has_ended = (
        min(_STREAMED_BYTES // count, _MAX_BYTES_PER_THREAD) // 24,
        threading.Event(),
    )

    def work() -> None:
        (a, b, c), (x, y, z) = np.ones((3, _CACHED_NUMBERS)), np.ones((3, numbers))
        while not has_ended.is_set():
            _synthetic.triad(a, b, c, 200_000)
            _synthetic.triad(x, y, z, 1 + 10**7 // numbers)

    threads = [threading.Thread(target=work, daemon=True) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
        yield
    finally:
        has_ended.set()
    for thread in threads:
        thread.join()


def _omissions(meter: str, seen: Observation, has_sensors: bool) -> Iterator[Check]:
    """Yield a row for a meter that is absent or hangs, and for the sensors that it leaves out."""
    samples = seen.samples
    if meter in samples.absent:
        status: Status = "failed" if meter in seen.requested else "not checked"
        yield Check(meter, "readings", status, samples.absent[meter])
    elif meter in samples.problems and not has_sensors:
        yield Check(meter, "readings", "failed", samples.problems[meter])
    else:
        if meter in seen.requested and not has_sensors:
            yield Check(meter, "readings", "failed", "it gives the energy of no component")
        for line in describe_left_out(samples.left_out.get(meter, {})):
            yield Check(meter, "other sensors", "not checked", line)


def _check_sensor(series: Series, seen: Observation) -> Check:
    """Check that a sensor can be read, that its counter keeps rising, and that it is plausible."""
    sensor = series.sensor

    def outcome(status: Status, detail: str, watts: float | None = None) -> Check:
        return Check(series.meter, f"readings of {sensor.name}", status, detail, watts, None, "W")

    seconds, values = seconds_of(series, seen.samples.origin_ns), np.asarray(series.values)
    is_valid = values > 0 if sensor.quantity == "power" else values >= 0
    # If all readings are impossible, they are kept, so that their size can point to a wrong unit.
    if sensor.quantity == "power" and (is_possible := is_valid & (values < sensor.max_watts)).any():
        is_valid = is_possible
    problem = seen.samples.problems.get(series.meter, "")
    if (~is_valid).sum() > max(1, MAX_FILLED_FRACTION * len(values)):
        failures = f"{(~is_valid).sum()} of its {len(values)} readings gave no value"
        return outcome("failed", f"{failures}; {problem}" if problem else failures)
    seconds, values = seconds[is_valid], values[is_valid]
    if problem and not (seconds >= seen.boundaries[2]).any():
        return outcome("failed", problem)
    if len(values) < 3 or seconds[-1] - seconds[0] < 2 * sensor.update_seconds:
        return outcome("not checked", "the check was too short for this sensor")

    low, high = _PLAUSIBLE_WATTS.get(sensor.component.rstrip("0123456789"), _OTHER_PLAUSIBLE_WATTS)
    if sensor.quantity == "power":
        watts = float(values.mean())
    else:
        steps = np.diff(values)
        joules = np.where(steps < 0, steps + (sensor.wrap_joules or 0), steps)
        max_joules = high * np.maximum(np.diff(seconds), sensor.update_seconds)
        if (fell := (steps < 0) & ((joules < 0) | (joules > max_joules))).any():
            return outcome(
                "failed", f"its counter fell by {-steps[fell][0]:.4g} J without wrapping"
            )
        if sensor.may_be_coarse and not joules.any() and is_whole_watt_hours(values[0]):
            return outcome("not checked", "its counter of whole Wh or kWh took no step meanwhile")
        if stall := _describe_stall(seconds, joules > 0, sensor.update_seconds):
            if sensor.component == "uncore":
                return outcome("not checked", f"{stall}, as is usual while no integrated GPU works")
            return outcome("failed", stall)
        if (joules > 0).sum() < 2:
            return outcome("not checked", "its counter advanced only once, so its steps are large")
        first, *_, last = np.flatnonzero(joules > 0)
        watts = float(joules[first + 1 : last + 1].sum() / (seconds[last + 1] - seconds[first + 1]))
    if low <= watts <= high:
        return outcome("passed", f"within the plausible {low:,} to {high:,} W", watts)
    return outcome("failed", f"outside the plausible {low:,} to {high:,} W; check its unit", watts)


def _describe_stall(seconds: Floats, has_advanced: Flags, update_seconds: float) -> str:
    """Return how a counter stood still for much longer than it usually does, or "" if it did not.

    `has_advanced` has a value for each interval between the readings at `seconds`.
    """
    if not has_advanced.any():
        return "its counter never advanced"
    # Time in which the counter was not read does not count as standing still.
    stalls = np.bincount(np.cumsum(has_advanced), np.diff(seconds) * ~has_advanced)
    usual_seconds = np.median(stalls + np.median(np.diff(seconds)))
    if stalls.max() > max(1, UPDATES_PER_PHASE * max(usual_seconds, update_seconds)):
        return f"its counter stood still for {stalls.max():.2g} s"
    return ""


def _power_of(members: list[Series], seen: Observation) -> _Power | None:
    """Compute a component's power as a run would from these sensors, or None if it gives none."""
    meter, component = members[0].meter, members[0].sensor.component
    alone = copy.copy(seen.samples)
    known_meter = "nvml" if meter == GPU_POWER else meter
    # The periods are short, so any counter may prove too coarse for them.
    sensors = (replace(s.sensor, may_be_coarse=s.sensor.quantity == "energy") for s in members)
    alone.series = {
        (known_meter, sensor.name): replace(series, meter=known_meter, sensor=sensor)
        for series, sensor in zip(members, sensors, strict=True)
    }
    part = account_node(alone, seen.boundaries).components.get(component)
    lengths = np.diff(seen.boundaries)
    if not part or part.missing_seconds.any() or lengths[::2].min() < 2 * part.update_seconds:
        return None
    return _Power(meter, component, *(part.joules / lengths)[::2].tolist())


def _check_rise(
    members: list[Series], subject: str, power: _Power | None, seen: Observation, sockets: int = 1
) -> Check:
    """Check that some sensors show more power under load, where the load must have that effect.

    If they cover only one of several `sockets`, the load must be too large to fit on the others.
    """
    meter, component = members[0].meter, members[0].sensor.component
    name = f"{subject} rises under load"
    min_added_percent = 100 - (100 - _MIN_ADDED_PERCENT) / sockets
    if not power:
        return Check(meter, name, "not checked", "it has too few readings or steps in each period")
    status: Status = "not checked"
    if component.startswith("gpu"):
        detail = "the check loads only the CPUs, and does not drive a GPU"
    elif power.loaded_watts > (1 + _MIN_RISE) * power.idle_watts:
        status, detail = "passed", f"more than {_MIN_RISE:.0%} above its idle power"
    elif component not in _DRIVEN_BY_CPUS:
        detail = "it did not rise, but the load may not drive this component"
    elif not seen.loaded_percent - seen.idle_percent >= min_added_percent:
        change = f"from {seen.idle_percent:.0f}% to {seen.loaded_percent:.0f}%"
        detail = (
            f"it did not rise, but the node's CPU use went only {change}; use a whole idle node"
        )
    else:
        status, detail = "failed", f"less than {_MIN_RISE:.0%} above its idle power"
    return Check(meter, name, status, detail, power.loaded_watts, power.idle_watts, "W")


def _check_agreement(powers: list[_Power]) -> Iterator[Check]:
    """Compare each meter with the first meter of the same component, under load."""
    firsts: dict[str, _Power] = {}
    for power in powers:
        first = firsts.setdefault(power.component, power)
        if first is not power and first.loaded_watts > 0:
            name, watts = f"{power.component} agrees", (power.loaded_watts, first.loaded_watts)
            yield Check.of_agreement(
                power.meter, name, *watts, "W", tolerance=_AGREEMENT, reference_name=first.meter
            )


def _check_parts(powers: list[_Power]) -> Iterator[Check]:
    """Check each meter of the whole node against the sum of the parts, in both periods."""
    name, nodes = "parts stay below the node", [each for each in powers if each.component == "node"]
    others = {each.component: each for each in reversed(powers) if each.component != "node"}
    parts = [others[component] for component in sorted(parts_of_total(others))]
    if not nodes or not parts:
        lacking = "its parts" if nodes else "the whole node"
        yield Check("meters", name, "not checked", f"no working meter measures {lacking}")
        return
    names = " + ".join(part.component for part in parts)
    for node in nodes:
        periods = {
            "idle": (sum(part.idle_watts for part in parts), node.idle_watts),
            "under load": (sum(part.loaded_watts for part in parts), node.loaded_watts),
        }
        for period, (watts, node_watts) in periods.items():
            is_below = watts <= (1 + _MAX_EXCESS_OF_PARTS) * node_watts
            status: Status = "passed" if is_below else "failed"
            detail = f"{names} against the node, {period}"
            yield Check(node.meter, name, status, detail, watts, node_watts, "W")
