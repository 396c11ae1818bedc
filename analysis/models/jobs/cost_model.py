"""The 90% intervals of a cost model, which widen with a job's distance from the data.

The default predictor: a cost formula that extrapolates, corrected by boosted trees.

A sum of a job's costs, which holds beyond the jobs that it was fitted to.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import polars as pl
import xgboost
from scipy.optimize import least_squares
from sklearn.model_selection import GroupKFold

from solvemeter.analysis.jobs.schema import with_columns_present
from solvemeter.analysis.models.fitting import covering_quantile, fit_costs
from solvemeter.analysis.models.jobs.features import PROGRAM, Features, configuration_numbers
from solvemeter.analysis.models.store import Fields
from solvemeter.analysis.models.stored_trees import trees_as_fields, trees_from_fields
from solvemeter.analysis.models.threads import ONE_THREAD

_STEEPEST = 6.0
Logarithms = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Formula:
    """With `exponents`, each term has a second cost, which goes with a product of powers.

    So it can say that a part of the time goes with 1/frequency, or with a parameter's cube.
    """

    costs: list[float]
    exponents: dict[str, float]

    @classmethod
    def fit(cls, terms: np.ndarray, logarithms: Logarithms, values: np.ndarray) -> "Formula":
        varied = {name: column for name, column in logarithms.items() if np.ptp(column)}
        exponents = _fit_exponents(terms, varied, values) if varied else {}
        return cls(fit_costs(_with_powers(terms, varied, exponents), values).tolist(), exponents)

    def apply(self, terms: np.ndarray, logarithms: Logarithms) -> np.ndarray:
        return _with_powers(terms, logarithms, self.exponents) @ self.costs


def _with_powers(
    terms: np.ndarray, logarithms: Logarithms, exponents: Mapping[str, float]
) -> np.ndarray:
    if not exponents:
        return terms
    powers = np.exp(np.sum([power * logarithms[name] for name, power in exponents.items()], axis=0))
    return np.hstack([terms, terms * powers[:, None]])


def _fit_exponents(
    terms: np.ndarray, logarithms: Logarithms, values: np.ndarray
) -> dict[str, float]:
    def errors(exponents: Mapping[str, float]) -> np.ndarray:
        both = _with_powers(terms, logarithms, exponents)
        return np.log(values / (both @ fit_costs(both, values, rounds=1)))

    def named(exponents: np.ndarray) -> dict[str, float]:
        return dict(zip(logarithms, exponents.tolist(), strict=True))

    # The search starts from the powers that the whole of the cost would have.
    centred = np.column_stack([column - column.mean() for column in logarithms.values()])
    start = np.linalg.lstsq(centred, errors({}))[0].clip(-_STEEPEST, _STEEPEST)
    bounds = -_STEEPEST, _STEEPEST
    return named(least_squares(lambda x: errors(named(x)), start, bounds=bounds, max_nfev=20).x)


_TREES = 200
_BOOSTING = {"objective": "reg:absoluteerror", "max_depth": 6, "eta": 0.06, "min_child_weight": 3}
_ANY = "any"
_N, _P = pl.col("size").fill_null(1).cast(float), pl.col("compute_ranks").cast(float)
_TIME_TERMS = {
    **{"1": _N**0, "p": _P, "log p": (1 + _P).log(2), "n": _N, "n²": _N**2},
    **{"n²/p": _N**2 / _P, "n²/√p": _N**2 / _P.sqrt(), "n³/p": _N**3 / _P},
}
# A term in p would take the overhead of few ranks to grow far more than it does.
_FITTED_TERMS = [name for name in _TIME_TERMS if name != "p"]
#: A larger job on more nodes has values of these that the trees have seen.
_LOADS = {"ranks/nodes": pl.col("ranks") / pl.col("nodes"), "n²/nodes": _N**2 / pl.col("nodes")}


@dataclass(frozen=True)
class CostModel:
    """It has `formulas` by program and precision, by program, and for any job."""

    target: str
    features: Features
    terms: list[str]
    loads: list[str]
    formulas: dict[str, Formula]
    trees: xgboost.Booster

    @classmethod
    def fit(
        cls, target: str, features: Features, jobs: pl.DataFrame, values: np.ndarray
    ) -> "CostModel":
        groups = list(_groups(target, features, _FITTED_TERMS, jobs))
        formulas = {
            name: Formula.fit(terms, logarithms, values[is_in])
            for name, is_in, terms, logarithms in groups
        }
        remainders = np.log(values / _apply(formulas, groups))
        data = xgboost.DMatrix(_matrix(features, [*_LOADS], jobs), remainders, **ONE_THREAD)
        trees = xgboost.train(_BOOSTING | ONE_THREAD, data, _TREES)
        return cls(target, features, _FITTED_TERMS, [*_LOADS], formulas, trees)

    def predict(self, jobs: pl.DataFrame) -> np.ndarray:
        costs = _apply(self.formulas, list(_groups(self.target, self.features, self.terms, jobs)))
        return costs * np.exp(self.trees.inplace_predict(_matrix(self.features, self.loads, jobs)))

    def as_fields(self) -> Fields:
        formulas = {name: asdict(formula) for name, formula in self.formulas.items()}
        trees = trees_as_fields(self.trees)
        return {"terms": self.terms, "loads": self.loads, "formulas": formulas, "trees": trees}

    @classmethod
    def from_fields(cls, target: str, features: Features, fields: Fields) -> "CostModel":
        formulas = {name: Formula(**each) for name, each in fields["formulas"].items()}
        trees = trees_from_fields(fields["trees"])
        return cls(target, features, fields["terms"], fields["loads"], formulas, trees)


#: Its name, which jobs are in it, and their terms and logarithms.
Group = tuple[str, np.ndarray, np.ndarray, Logarithms]


def _groups(
    target: str, features: Features, names: Sequence[str], jobs: pl.DataFrame
) -> Iterator[Group]:
    """From the most general to the most particular."""
    terms, logarithms = _terms(target, features, names, jobs), features.logarithms(jobs)
    particular = pl.concat_str(PROGRAM, "precision", separator=" ", ignore_nulls=True)
    labels = with_columns_present(jobs, "command").select(PROGRAM, particular=particular)
    for column in (pl.repeat(_ANY, len(jobs), eager=True), *labels):
        for name in column.unique(maintain_order=True):
            is_in = (column == name).to_numpy()
            yield name, is_in, terms[is_in], {key: each[is_in] for key, each in logarithms.items()}


def _terms(target: str, features: Features, names: Sequence[str], jobs: pl.DataFrame) -> np.ndarray:
    # Power grows with the nodes or, where all jobs had the same number, with the ranks at work.
    draws = jobs.select("nodes", *([] if features.seen["nodes"][1:] else ["ranks"])).cast(
        pl.Float64
    )
    times = jobs.select(**{name: _TIME_TERMS[name] for name in names})
    energies = [draw * time for draw in draws for time in times]
    return np.column_stack({"runtime": [*times], "energy": energies}.get(target, [*draws]))


def _matrix(features: Features, loads: Sequence[str], jobs: pl.DataFrame) -> np.ndarray:
    return np.column_stack([features.matrix(jobs), *jobs.select(**{n: _LOADS[n] for n in loads})])


def _apply(formulas: dict[str, Formula], groups: Sequence[Group]) -> np.ndarray:
    costs = np.empty(len(groups[0][1]))
    for name, is_in, terms, logarithms in groups:
        if name in formulas:
            costs[is_in] = formulas[name].apply(terms, logarithms)
    return costs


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
