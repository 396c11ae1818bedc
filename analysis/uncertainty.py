"""Estimates with 95% confidence intervals. The `analysis` extra is not needed."""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev

from msgspec import Struct
from msgspec.structs import astuple
from scipy.special import bdtr, stdtrit

#: The probability that a confidence interval misses the true value.
MISS_CHANCE = 0.05


class Estimate(Struct, frozen=True):
    """A value with its confidence interval. `low` and `high` are None if there are too few data."""

    value: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of_logarithm(
        cls, logarithm: float, error: float, freedom: float, miss_chance: float = MISS_CHANCE
    ) -> "Estimate":
        """Build an estimate from its natural logarithm and the standard error of that logarithm.

        The interval is Student's t with `freedom` degrees of freedom, at a confidence of 1 -
        `miss_chance`. If `freedom` is not positive, there is no interval.
        """
        if not freedom > 0:
            return cls(math.exp(logarithm))
        half_width = min(error * stdtrit(freedom, 1 - miss_chance / 2), 100)
        return cls(*(math.exp(logarithm + side * half_width) for side in (0, -1, 1)))

    @property
    def verdict(self) -> str:
        """Whether a ratio's whole interval is "higher" or "lower" than 1.

        The verdict is "unresolved" if the interval contains 1, or if there is no interval.
        """
        if self.low is None or self.high is None or self.low <= 1 <= self.high:
            return "unresolved"
        return "higher" if self.low > 1 else "lower"

    def times(self, factor: float) -> "Estimate":
        """Return the estimate with its value and interval multiplied by `factor`."""
        low, high = (None if end is None else end * factor for end in (self.low, self.high))
        return Estimate(self.value * factor, low, high)

    def clipped(self, minimum: float, maximum: float) -> "Estimate":
        """Return the estimate with its interval clipped to the range of possible values.

        This does not reduce the interval's coverage. The value is not clipped, and the interval
        always contains it.
        """
        if self.low is None or self.high is None:
            return self
        low, high = max(self.low, minimum), min(self.high, maximum)
        return Estimate(self.value, min(low, self.value), max(high, self.value))

    def widened(self, down: float, up: float) -> "Estimate":
        """Widen the interval: divide `low` by exp(`down`), and multiply `high` by exp(`up`)."""
        if self.low is None or self.high is None:
            return self
        return Estimate(self.value, self.low * math.exp(-down), self.high * math.exp(up))

    def __str__(self) -> str:
        if self.low is None or not self.high:
            return digits(self.value)
        return f"{digits(self.value)} ({digits(self.low)} to {digits(self.high)})"


def as_columns(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    """Return an estimate as the fields `NAME`, `NAME_low` and `NAME_high`, for JSON and CSV."""
    parts = astuple(estimate) if estimate else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), parts, strict=True))


def digits(value: float) -> str:
    """Format a number with three significant digits, or from 1,000 up as an integer with commas."""
    return f"{value:{',.0f' if 999 < abs(value) < 1e15 else '.3g'}}"


def median_with_interval(values: Sequence[float]) -> Estimate:
    """Return the median with the sign test's 95% interval, or with none for fewer than six values.

    The sign test assumes nothing about the distribution of the noise.
    """
    if len(values := sorted(values)) < 6:
        return Estimate(median(values))
    chances = 2 * bdtr(range(len(values)), len(values), 0.5)
    outside = int((chances <= MISS_CHANCE).sum()) - 1
    return Estimate(median(values), values[outside], values[-1 - outside])


def median_of_repetitions(values: Sequence[float]) -> Estimate:
    """Return the median of repeated measurements, with a 95% interval.

    Six or more values get the sign test's interval. Two to five are assumed to be log-normal, and
    get an interval only if all are positive and finite.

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
    """Return the geometric mean of values given as logarithms, with Student's 95% interval.

    The logarithms are natural ones. A single value gets no interval.
    """
    count = len(logarithms)
    error = stdev(logarithms) / math.sqrt(count) if count > 1 else 0.0
    return Estimate.of_logarithm(fmean(logarithms), error, count - 1)


def mean_with_interval(values: Sequence[float]) -> Estimate:
    """Return the mean of non-negative values, with Student's 95% interval clipped at 0.

    A single value gets no interval.
    """
    mean, count = fmean(values), len(values)
    if count < 2:
        return Estimate(mean)
    half_width = stdtrit(count - 1, 1 - MISS_CHANCE / 2) * stdev(values) / math.sqrt(count)
    return Estimate(mean, max(0.0, mean - float(half_width)), mean + float(half_width))
