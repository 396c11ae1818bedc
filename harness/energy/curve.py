"""One sensor's readings as energy over time, with wraps undone and bad readings set aside."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.meters.base import Sensor

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

ABSURD_WATTS = 100_000.0
_STALL_SECONDS = 1.0


class UnusableSensor(Exception):
    pass


@dataclass(frozen=True)
class Curve:
    """Running totals at `seconds`: of energy, and of time that is filled in, missing or stalled.

    Where the readings say nothing, the power of their neighbours is filled in. But a node that
    nobody sampled may have been doing anything, so there the energy is missing.
    """

    seconds: Floats
    joules: Floats
    filled_seconds: Floats
    missing_seconds: Floats
    stalled_seconds: Floats

    def between(self, totals: Floats, boundaries: Floats) -> Floats:
        return np.diff(np.interp(boundaries, self.seconds, totals))


def make_curve(
    sensor: Sensor,
    seconds: Floats,
    values: Floats,
    epochs: Floats | None,
    span: tuple[float, float],
    unsampled_at: Sequence[float] = (),
) -> Curve:
    """A curve that covers `span`. `epochs` changes wherever the meter restarted.

    `unsampled_at` has the end of each stretch in which the node had no sampler.
    """
    valid = np.isfinite(values) & (values >= 0)
    if sensor.quantity == "power":
        valid &= (values > 0) & (values < ABSURD_WATTS)
    if valid.sum() < 2:
        raise UnusableSensor("gave no usable readings")
    usual_seconds = max(float(np.median(np.diff(seconds))), sensor.update_seconds)
    seconds, values = seconds[valid], values[valid]
    lengths = np.maximum(np.diff(seconds), 1e-9)

    if sensor.quantity == "power":
        joules = lengths * (values[:-1] + values[1:]) / 2
        known = lengths <= max(5 * usual_seconds, 2 * _STALL_SECONDS)
    else:
        joules, known = _counter_increments(sensor, lengths, np.diff(values), usual_seconds)
    if epochs is not None:
        known &= ~(abs(np.diff(epochs[valid])) > 0)
    if not (joules[known] > 0).any():
        raise UnusableSensor("never advanced")

    # Time before the first reading and after the last is as unknown as a gap.
    seconds = np.concatenate([[min(span[0], seconds[0])], seconds, [max(span[1], seconds[-1])]])
    joules, known, lengths = np.pad(joules, 1), np.pad(known, 1), np.diff(seconds)
    joules = np.where(known, joules, 0)
    missing = ~known & np.isin(np.arange(len(known)), np.searchsorted(seconds, unsampled_at) - 1)
    filled = ~known & ~missing
    joules += filled * lengths * _nearby_watts(seconds, joules, known, 4 * usual_seconds)
    least_stall_seconds = max(_STALL_SECONDS, 10 * sensor.update_seconds)
    stalled = _long_runs((joules == 0) & ~missing, lengths, least_stall_seconds)
    times = (_running(lengths * flags) for flags in (filled, missing, stalled))
    return Curve(seconds, _running(joules), *times)


def _counter_increments(
    sensor: Sensor, lengths: Floats, steps: Floats, usual_seconds: float
) -> tuple[Floats, Flags]:
    """A fall is a wrap if that implies a believable power, and a reset if not."""
    fell = steps < 0
    joules = np.where(fell, steps + (sensor.wrap_joules or 0), steps)
    watts = joules / np.maximum(lengths, usual_seconds)
    known = (joules >= 0) & (watts < ABSURD_WATTS)

    # One wild reading shows as a fall beside a leap, so a fall's neighbours are suspects too.
    suspect = np.convolve(fell, [1, 1, 1])[1:-1] > 0
    ordinary = watts[known & ~suspect & (joules > 0)]
    if ordinary.size:
        known &= ~suspect | (watts <= 4 * ordinary.max())
    if ordinary.size and sensor.wrap_joules:
        may_hide_a_wrap = lengths * np.percentile(ordinary, 90) >= sensor.wrap_joules
        known &= ~(may_hide_a_wrap & (lengths > 1.5 * usual_seconds))
    return joules, known


def _nearby_watts(seconds: Floats, joules: Floats, known: Flags, reach_seconds: float) -> Floats:
    """The mean power of the known intervals around each interval."""
    known_seconds, known_joules = _running(np.diff(seconds) * known), _running(joules)
    before = np.maximum(known_seconds[:-1] - reach_seconds, 0)
    after = np.minimum(known_seconds[1:] + reach_seconds, known_seconds[-1])
    early, late = (np.interp(end, known_seconds, known_joules) for end in (before, after))
    return np.asarray((late - early) / (after - before))


def _long_runs(flags: Flags, lengths: Floats, least_seconds: float) -> Flags:
    run = np.cumsum(~flags)
    return flags & (np.bincount(run, lengths * flags)[run] >= least_seconds)


def _running(increments: Floats) -> Floats:
    return np.concatenate([[0.0], np.cumsum(increments)])
