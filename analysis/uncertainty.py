"""Figures with their 95% intervals. It needs none of the analysis libraries."""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev

from msgspec import Struct
from msgspec.structs import astuple
from scipy.special import bdtr, stdtrit

MISS_CHANCE = 0.05


class Estimate(Struct, frozen=True):
    """Too few values give no interval."""

    value: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of_logarithm(
        cls, logarithm: float, error: float, freedom: float, miss_chance: float = MISS_CHANCE
    ) -> "Estimate":
        """From its standard error, by Student's t with those degrees of freedom."""
        if not freedom > 0:
            return cls(math.exp(logarithm))
        reach = min(error * stdtrit(freedom, 1 - miss_chance / 2), 100)
        return cls(*(math.exp(logarithm + side * reach) for side in (0, -1, 1)))

    @property
    def verdict(self) -> str:
        """Of a ratio: on which side of 1 its whole interval lies."""
        if self.low is None or self.high is None or self.low <= 1 <= self.high:
            return "unresolved"
        return "higher" if self.low > 1 else "lower"

    def times(self, factor: float) -> "Estimate":
        low, high = (None if end is None else end * factor for end in (self.low, self.high))
        return Estimate(self.value * factor, low, high)

    def within(self, least: float, most: float) -> "Estimate":
        """Cut the interval to the values that the figure can have. It loses no coverage by that."""
        if self.low is None or self.high is None:
            return self
        low, high = max(self.low, least), min(self.high, most)
        return Estimate(self.value, min(low, self.value), max(high, self.value))

    def widened(self, down: float, up: float) -> "Estimate":
        """Move the ends of the interval outwards by these differences of logarithms."""
        if self.low is None or self.high is None:
            return self
        return Estimate(self.value, self.low * math.exp(-down), self.high * math.exp(up))

    def __str__(self) -> str:
        if self.low is None or not self.high:
            return digits(self.value)
        return f"{digits(self.value)} ({digits(self.low)} to {digits(self.high)})"


def as_columns(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    """For JSON and CSV."""
    parts = astuple(estimate) if estimate else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), parts, strict=True))


def digits(value: float) -> str:
    """Three significant digits, or all of those before the point."""
    return f"{value:{',.0f' if 999 < abs(value) < 1e15 else '.3g'}}"


def median_with_interval(values: Sequence[float]) -> Estimate:
    """The sign test's, which assumes nothing about the shape of the noise, and needs six values."""
    if len(values := sorted(values)) < 6:
        return Estimate(median(values))
    chances = 2 * bdtr(range(len(values)), len(values), 0.5)
    outside = int((chances <= MISS_CHANCE).sum()) - 1
    return Estimate(median(values), values[outside], values[-1 - outside])


def median_of_repetitions(values: Sequence[float]) -> Estimate:
    """Where they are too few for the sign test, they are taken to be log-normal.

    >>> str(median_of_repetitions([9, 10, 11]))
    '10 (7.77 to 12.8)'
    """
    middle = median_with_interval(values)
    has_logarithms = min(values) > 0 and max(values) < math.inf
    if middle.low is not None or len(values) < 2 or not has_logarithms:
        return middle
    around = geometric_mean([math.log(value) for value in values])
    ends = around.low or middle.value, middle.value, around.high or middle.value
    return Estimate(middle.value, min(ends), max(ends))


def geometric_mean(logarithms: Sequence[float]) -> Estimate:
    count = len(logarithms)
    error = stdev(logarithms) / math.sqrt(count) if count > 1 else 0.0
    return Estimate.of_logarithm(fmean(logarithms), error, count - 1)


def mean_with_interval(values: Sequence[float]) -> Estimate:
    """Of amounts, which cannot be negative."""
    mean, count = fmean(values), len(values)
    if count < 2:
        return Estimate(mean)
    reach = stdtrit(count - 1, 1 - MISS_CHANCE / 2) * stdev(values) / math.sqrt(count)
    return Estimate(mean, max(0.0, mean - float(reach)), mean + float(reach))
