"""Ratios that are taken round by round, so that the machine's drift cancels."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import astuple

from solvemeter.analysis.uncertainty import Estimate, median_with_interval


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
        return str(Estimate(*astuple(self)))


def paired_ratio(values: Sequence[float], baselines: Sequence[float]) -> Ratio:
    """
    >>> str(paired_ratio([2, 4, 6, 8, 10, 12, 14, 16, 18], [2] * 9))
    '5 (2 to 8)'
    """
    ratios = [value / base for value, base in zip(values, baselines, strict=True)]
    return Ratio(*astuple(median_with_interval(ratios)))
