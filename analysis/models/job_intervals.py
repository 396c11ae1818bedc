"""The 90% intervals of a cost model, which widen with a job's distance from the data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from sklearn.model_selection import GroupKFold

from solvemeter.analysis.models.cost_model import CostModel
from solvemeter.analysis.models.fitting import covering_quantile
from solvemeter.analysis.models.job_features import Features, configuration_numbers
from solvemeter.analysis.models.store import Fields

_LEAST_JOBS, _FOLDS = 9, 5
# However well the last step out was predicted, the next is less sure.
_LEAST_GROWTH = 0.04
# Noise of width w in N jobs tilts a fitted power by up to this many times w / (√N log range).
_TILT = 12


@dataclass(frozen=True)
class Reach:
    """The range of one amount. Outside it, the factor grows as a power of how far a job is out.

    Those powers are None if training had only one value, and so nothing to test them on.
    """

    least: float
    most: float
    growth_below: float | None = None
    growth_above: float | None = None

    def widening(self, amounts: np.ndarray) -> np.ndarray:
        below, above = np.array([self.growth_below, self.growth_above], float)
        sides = [amounts < self.least, amounts > self.most]
        return np.select(
            sides, [(self.least / amounts) ** below, (amounts / self.most) ** above], 1
        )


@dataclass(frozen=True)
class Intervals:
    """Among the data, a prediction divided and multiplied by `factor` holds 90% of new jobs."""

    factor: float | None
    reaches: dict[str, Reach]

    @classmethod
    def fit(
        cls, target: str, features: Features, jobs: pl.DataFrame, values: np.ndarray
    ) -> "Intervals":
        def errors_of(is_test: np.ndarray) -> np.ndarray:
            model = CostModel.fit(target, features, jobs.filter(~is_test), values[~is_test])
            return abs(np.log(model.predict(jobs.filter(is_test)) / values[is_test]))

        configurations = configuration_numbers(jobs)
        if len(jobs) < _LEAST_JOBS or not configurations.any():
            return cls(None, {})
        splitter = GroupKFold(min(_FOLDS, configurations.max() + 1), shuffle=True, random_state=0)
        tests = (test for _, test in splitter.split(values, groups=configurations))
        errors = np.concatenate([errors_of(np.isin(range(len(jobs)), test)) for test in tests])
        width = covering_quantile(errors, len(errors))
        # Nodes follow the ranks, so they count on their own only where they never varied.
        names = [
            "size",
            "compute_ranks",
            *features.scales,
            *["nodes"] * (not features.seen["nodes"][1:]),
        ]
        amounts = {name: _amounts(jobs, name) for name in names if jobs[name].count()}
        reaches = {name: _reach(each, errors_of, width) for name, each in amounts.items()}
        return cls(float(np.exp(width)), reaches)

    @classmethod
    def from_fields(cls, fields: Fields) -> "Intervals":
        return cls(fields["factor"], {n: Reach(**each) for n, each in fields["reaches"].items()})

    def factors(self, jobs: pl.DataFrame) -> np.ndarray:
        """NaN where there is no interval."""
        factors = np.full(len(jobs), self.factor, float)
        for name, reach in self.reaches.items():
            factors *= reach.widening(_amounts(jobs, name))
        return factors


def _amounts(jobs: pl.DataFrame, name: str) -> np.ndarray:
    return jobs[name].cast(pl.Float64).to_numpy()


def _reach(
    amounts: np.ndarray, errors_of: Callable[[np.ndarray], np.ndarray], width: float
) -> Reach:
    """Each end of the range is held out, and predicted from the rest."""
    values = np.unique(amounts[~np.isnan(amounts)]).tolist()
    if not values[1:]:
        return Reach(values[0], values[0])
    tilt = (
        _TILT * width / float(np.sqrt(np.isfinite(amounts).sum()) * np.log(values[-1] / values[0]))
    )
    growths = []
    for end, neighbour in ((values[0], values[1]), (values[-1], values[-2])):
        errors = errors_of(amounts == end)
        excess = covering_quantile(errors, len(errors)) - width
        growths.append(max(_LEAST_GROWTH, tilt, excess / abs(float(np.log(end / neighbour)))))
    return Reach(values[0], values[-1], *growths)
