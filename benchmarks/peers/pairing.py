"""Ratios that are taken round by round, so that the machine's drift cancels."""

import math
from collections.abc import Sequence
from statistics import median

from msgspec import Struct

_MISS_CHANCE = 0.05


class Ratio(Struct, frozen=True):
    """The median, with an interval of at least 95%. Fewer than six rounds give no interval."""

    median: float
    low: float | None
    high: float | None

    def resolves(self, share: float) -> bool:
        """Whether the interval reaches no further than that from the median."""
        if self.low is None or self.high is None:
            return False
        return max(self.high - self.median, self.median - self.low) <= share * self.median

    def __str__(self) -> str:
        interval = "" if self.low is None else f" ({self.low:.3g} to {self.high:.3g})"
        return f"{self.median:.3g}{interval}"


def paired_ratio(values: Sequence[float], baselines: Sequence[float]) -> Ratio:
    """
    >>> str(paired_ratio([2, 4, 6, 8, 10, 12, 14, 16, 18], [2] * 9))
    '5 (2 to 8)'
    """
    return median_with_interval([v / base for v, base in zip(values, baselines, strict=True)])


def median_with_interval(ratios: Sequence[float]) -> Ratio:
    """The interval is the sign test's, which assumes nothing about the shape of the noise."""
    ratios = sorted(ratios)
    count, outside, chance = len(ratios), -1, 0.0
    while (chance := chance + 2 * math.comb(count, outside + 1) / 2**count) <= _MISS_CHANCE:
        outside += 1
    if outside < 0:
        return Ratio(median(ratios), None, None)
    return Ratio(median(ratios), ratios[outside], ratios[-1 - outside])
