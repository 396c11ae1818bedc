"""A sensor's cumulative energy over time, corrected for counter wraps and bad readings."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.meters.base import Sensor, is_whole_watt_hours

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_MAX_PLAUSIBLE_WATTS = 100_000.0
_STALL_SECONDS = 1.0
# A counter that is refreshed once a second repeats its readings without being coarse.
_MIN_COARSE_STEP_SECONDS = 1.5
#: The reason for discarding a counter whose steps are too large for the length of a run.
TOO_COARSE = "advanced too rarely to measure this run"


class UnusableSensor(Exception):
    """The error for a sensor whose readings are too few or too poor to give an energy."""


@dataclass(frozen=True)
class Curve:
    """A sensor's cumulative energy over time, with running totals of its unreliable time.

    `filled_seconds` counts the gaps in the readings that are filled with the power around them.
    `missing_seconds` counts the time in which the node had no sampler. It may have been doing
    anything then, so no energy is filled in. `stalled_seconds` counts the long periods in which the
    energy did not increase. `step_seconds` is the usual time between the steps of a coarse counter,
    and 0 for any other sensor.
    """

    seconds: Floats
    joules: Floats
    filled_seconds: Floats
    missing_seconds: Floats
    stalled_seconds: Floats
    step_seconds: float = 0.0

    def between(self, totals: Floats, boundaries: Floats) -> Floats:
        """Return how much `totals` grows between each two consecutive times in `boundaries`.

        `totals` is one of this curve's cumulative arrays, such as `joules`.
        """
        return np.diff(np.interp(boundaries, self.seconds, totals))


def make_curve(
    sensor: Sensor,
    seconds: Floats,
    values: Floats,
    epochs: Floats | None,
    span: tuple[float, float],
    unsampled_at: Sequence[float] = (),
) -> Curve:
    """Convert a sensor's energy or power readings into cumulative energy over the time `span`.

    `epochs` has a value per reading that changes wherever the meter restarted. `unsampled_at` holds
    the end time of each period in which the node had no sampler. Such a period gets no energy
    unless the readings around it are reliable, and other gaps are filled at the nearby power. The
    curve also covers any readings outside `span`. Raise `UnusableSensor` if there are fewer than
    two valid readings or the energy never increases.

    A reading that is impossible for the sensor's component counts as failed. A coarse counter is
    exact only when it steps, so its other readings are not used.
    """
    valid = np.isfinite(values) & (values >= 0)
    if sensor.quantity == "power":
        valid &= (values > 0) & (values < sensor.max_watts)
        if valid.sum() < 2 and (impossible := values[values >= sensor.max_watts]).size:
            raise UnusableSensor(f"gave impossible readings, such as {impossible[0]:,.0f} W")
    if valid.sum() < 2:
        raise UnusableSensor("gave no usable readings")
    step_seconds = 0.0
    if sensor.may_be_coarse:
        steps = np.flatnonzero(valid)[1:][np.diff(values[valid]) > 0]
        if _is_coarse(seconds[steps], values[valid]):
            if len(steps) < 2:
                raise UnusableSensor(TOO_COARSE)
            valid = np.isin(np.arange(len(values)), steps)
            step_seconds = float(np.median(np.diff(seconds[steps])))
    typical_seconds = max(float(np.median(np.diff(seconds))), sensor.update_seconds)
    seconds, values = seconds[valid], values[valid]
    lengths = np.maximum(np.diff(seconds), 1e-9)

    if sensor.quantity == "power":
        joules = lengths * (values[:-1] + values[1:]) / 2
        known = lengths <= max(5 * typical_seconds, 2 * _STALL_SECONDS)
    else:
        joules, known = _counter_increments(sensor, lengths, np.diff(values), typical_seconds)
    if epochs is not None:
        known &= ~(abs(np.diff(epochs[valid])) > 0)
    if not (joules[known] > 0).any():
        raise UnusableSensor("never advanced")

    # The time before the first reading and after the last is treated like a gap.
    seconds = np.concatenate([[min(span[0], seconds[0])], seconds, [max(span[1], seconds[-1])]])
    joules, known, lengths = np.pad(joules, 1), np.pad(known, 1), np.diff(seconds)
    joules = np.where(known, joules, 0)
    missing = ~known & np.isin(np.arange(len(known)), np.searchsorted(seconds, unsampled_at) - 1)
    filled = ~known & ~missing
    joules += filled * lengths * _nearby_watts(seconds, joules, known, 4 * typical_seconds)
    min_stall_seconds = max(_STALL_SECONDS, 10 * sensor.update_seconds)
    stalled = _long_runs((joules == 0) & ~missing, lengths, min_stall_seconds)
    filled_seconds, missing_seconds, stalled_seconds = (
        _cumulative(lengths * flags) for flags in (filled, missing, stalled)
    )
    return Curve(
        seconds, _cumulative(joules), filled_seconds, missing_seconds, stalled_seconds, step_seconds
    )


def _is_coarse(step_seconds: Floats, values: Floats) -> bool:
    """Return whether a counter's steps are so large that its readings between them mislead.

    `values` holds the valid readings, and `step_seconds` the times of those at which it advanced.
    """
    mostly_repeats = 2 * len(step_seconds) <= len(values) - 1
    has_few_steps = len(step_seconds) < 2
    if all(map(is_whole_watt_hours, values)):
        return mostly_repeats or has_few_steps
    return mostly_repeats and (
        has_few_steps or bool(np.median(np.diff(step_seconds)) >= _MIN_COARSE_STEP_SECONDS)
    )


def _counter_increments(
    sensor: Sensor, lengths: Floats, steps: Floats, typical_seconds: float
) -> tuple[Floats, Flags]:
    """Return the joules of each interval of an energy counter, and which intervals are reliable.

    `lengths` holds the seconds between consecutive readings, and `steps` the counter's changes. A
    decrease is treated as a wrap if that implies a plausible power, and otherwise as a reset, which
    makes the interval unreliable.
    """
    fell = steps < 0
    joules = np.where(fell, steps + (sensor.wrap_joules or 0), steps)
    watts = joules / np.maximum(lengths, typical_seconds)
    # A step holds the energy of all the time since the last change, which may precede the readings.
    changes, standing_seconds = np.flatnonzero(steps), lengths.copy()
    standing_seconds[changes] = np.diff(np.cumsum(lengths)[changes], prepend=-_STALL_SECONDS)
    known = (joules >= 0) & (watts < _MAX_PLAUSIBLE_WATTS)
    known &= joules < sensor.max_watts * np.maximum(standing_seconds, typical_seconds)

    # One bad reading appears as a drop next to a jump, so a drop's neighbours are suspect too.
    suspect = np.convolve(fell, [1, 1, 1])[1:-1] > 0
    is_ordinary = known & ~suspect & (joules > 0)
    ordinary = watts[is_ordinary]
    if ordinary.size:
        # `watts` understates a short interval's power, and all ordinary intervals may be short.
        longest_seconds = lengths + sensor.update_seconds
        mean_watts = joules[is_ordinary].sum() / longest_seconds[is_ordinary].sum()
        known &= ~suspect | (watts <= 4 * max(ordinary.max(), mean_watts))
    if ordinary.size and sensor.wrap_joules:
        may_hide_a_wrap = lengths * np.percentile(ordinary, 90) >= sensor.wrap_joules
        known &= ~(may_hide_a_wrap & (lengths > 1.5 * typical_seconds))
    return joules, known


def _nearby_watts(seconds: Floats, joules: Floats, known: Flags, window_seconds: float) -> Floats:
    """Return, for each interval, the mean power of the reliable intervals around it.

    `known` marks the reliable intervals. Up to `window_seconds` of them are used on each side.
    """
    known_seconds, known_joules = _cumulative(np.diff(seconds) * known), _cumulative(joules)
    before = np.maximum(known_seconds[:-1] - window_seconds, 0)
    after = np.minimum(known_seconds[1:] + window_seconds, known_seconds[-1])
    early, late = (np.interp(end, known_seconds, known_joules) for end in (before, after))
    return np.asarray((late - early) / (after - before))


def _long_runs(flags: Flags, lengths: Floats, min_seconds: float) -> Flags:
    """Keep only the runs of consecutive true `flags` that last at least `min_seconds`."""
    run = np.cumsum(~flags)
    return flags & (np.bincount(run, lengths * flags)[run] >= min_seconds)


def _cumulative(increments: Floats) -> Floats:
    return np.concatenate([[0.0], np.cumsum(increments)])
