"""How the IPC model's intervals widen with the distance from the concurrency that training saw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from solvemeter.analysis.models.fitting import covering_quantile
from solvemeter.analysis.models.ipc_bursts import CONCURRENCY, TIME, evenly_by_application
from solvemeter.analysis.models.ipc_folds import Split

#: The lowest and the highest node concurrency of each application.
Ranges = dict[str, list[float]]

# A run on eight ranks has moments with one rank computing. They say little of a run on one rank.
_IGNORED_SHARE_OF_TIME = 0.01
# Where the memory's bandwidth is saturated, the IPC falls as the first power of the concurrency.
# Saturation can begin just above the training data, so half of that power is always allowed for.
_LEAST_GROWTH_ABOVE, _LEAST_GROWTH_BELOW, _MOST_GROWTH = 0.5, 0.1, 1.0
# Nearer to the range than this ratio, an error is noise rather than the effect of concurrency.
_LEAST_TELLING_RATIO = 1.5


@dataclass(frozen=True)
class ConcurrencyReach:
    """The concurrencies that training saw, and the powers by which intervals widen beyond them."""

    ranges: Ranges
    growth_below: float = _LEAST_GROWTH_BELOW
    growth_above: float = _LEAST_GROWTH_ABOVE

    @classmethod
    def fit(
        cls, bursts: pl.DataFrame, splits: Sequence[Split], errors: np.ndarray
    ) -> "ConcurrencyReach":
        """Find the powers that would have covered the held-out bursts of another concurrency.

        `errors` are the absolute logarithmic errors of the test bursts of all `splits`, in order.
        """
        if not splits:
            return cls(_ranges_of(bursts))
        tested = pl.concat([test for _, test in splits])
        distances = np.concatenate([_distances(_ranges_of(train), test) for train, test in splits])
        weights = evenly_by_application(tested)
        growth_below = max(_LEAST_GROWTH_BELOW, _covering_growth(errors, -distances, weights))
        growth_above = max(_LEAST_GROWTH_ABOVE, _covering_growth(errors, distances, weights))
        return cls(_ranges_of(bursts), growth_below, growth_above)

    def widening(self, bursts: pl.DataFrame) -> np.ndarray:
        """Return the factor by which each burst's interval widens, which is 1 inside the range."""
        distances = _distances(self.ranges, bursts)
        growths = np.where(distances > 0, self.growth_above, self.growth_below)
        return np.exp(growths * abs(distances))


def _ranges_of(bursts: pl.DataFrame) -> Ranges:
    shares = [_IGNORED_SHARE_OF_TIME, 1 - _IGNORED_SHARE_OF_TIME]
    known = bursts.drop_nulls(CONCURRENCY).select("application", CONCURRENCY, time=TIME)
    return {
        str(application): np.quantile(
            own[CONCURRENCY].to_numpy(),
            shares,
            weights=own["time"].to_numpy(),
            method="inverted_cdf",
        ).tolist()
        for (application,), own in known.group_by("application", maintain_order=True)
    }


def _distances(ranges: Ranges, bursts: pl.DataFrame) -> np.ndarray:
    """Return the logarithm of how far each burst is above its range. Below it, that is negative.

    An application that training did not see has the range of all applications together.
    """
    if not ranges or CONCURRENCY not in bursts.columns:
        return np.zeros(len(bursts))
    lowest = {application: ends[0] for application, ends in ranges.items()}
    highest = {application: ends[1] for application, ends in ranges.items()}
    application, concurrency = pl.col("application"), pl.col(CONCURRENCY).cast(pl.Float64).clip(1)
    nearest = concurrency.clip(
        application.replace_strict(lowest, default=min(lowest.values()), return_dtype=pl.Float64),
        application.replace_strict(highest, default=max(highest.values()), return_dtype=pl.Float64),
    )
    return bursts.select((concurrency / nearest.clip(1)).log().fill_null(0)).to_series().to_numpy()


def _covering_growth(errors: np.ndarray, distances: np.ndarray, weights: np.ndarray) -> float:
    is_far = distances >= np.log(_LEAST_TELLING_RATIO)
    if weights[is_far].sum() <= 2 * _IGNORED_SHARE_OF_TIME * weights.sum():
        return 0.0  # These are only the stray moments that the ranges leave out.
    growths = errors[is_far] / distances[is_far]
    return min(_MOST_GROWTH, covering_quantile(growths, len(growths), weights[is_far]))
