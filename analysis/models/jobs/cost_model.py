"""Predicting one cost of a job, such as its runtime or energy, with a 90% interval.

`CostModel` is a formula in the matrix size and the ranks, which extrapolates, with a correction by
boosted trees. `Intervals` gives the interval, which widens outside the range of the training jobs.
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
from solvemeter.analysis.models.jobs.targets import form_of
from solvemeter.analysis.models.store import Fields
from solvemeter.analysis.models.stored_trees import trees_as_fields, trees_from_fields
from solvemeter.analysis.models.threads import ONE_THREAD

#: The largest magnitude of a fitted exponent.
_MAX_EXPONENT = 6.0
#: The logarithm of each scaling feature, by name, with a value for each job.
_Logarithms = Mapping[str, np.ndarray]

_TREES = 200
_BOOSTING = {"objective": "reg:absoluteerror", "max_depth": 6, "eta": 0.06, "min_child_weight": 3}
#: The name of the formula that is fitted to all jobs.
_ANY = "any"
_N, _P = pl.col("size").fill_null(1).cast(float), pl.col("compute_ranks").cast(float)
#: The terms that a runtime can be a sum of, for a matrix of size n on p compute ranks.
_TIME_TERMS = {
    **{"1": _N**0, "p": _P, "log p": (1 + _P).log(2), "n": _N, "n²": _N**2},
    **{"n²/p": _N**2 / _P, "n²/√p": _N**2 / _P.sqrt(), "n³/p": _N**3 / _P},
    **{"n/p": _N / _P, "∛n": _N ** (1 / 3), "n·∛n/p": _N ** (4 / 3) / _P},
}
#: The terms of an iterative solve, whose iterations on a cube of n points grow like ∛n.
_ITERATIVE_TERMS = ("n/p", "∛n", "n·∛n/p")
#: Only models of format 1 have the term p. It would extrapolate the overhead of a few ranks to far
#: more than many ranks really have.
_FITTED_TERMS = [name for name in _TIME_TERMS if name not in ("p", *_ITERATIVE_TERMS)]
#: Further inputs of the trees. They are per node, so a larger job on more nodes has values that the
#: trees saw in training.
_LOADS = {"ranks/nodes": pl.col("ranks") / pl.col("nodes"), "n²/nodes": _N**2 / pl.col("nodes")}

#: The jobs that share a formula: its name, a mask of the jobs, and their terms and logarithms.
_Group = tuple[str, np.ndarray, np.ndarray, _Logarithms]

#: With fewer jobs, a model has no intervals.
_MIN_JOBS = 9
_FOLDS = 5
#: The smallest exponent with which an interval widens outside the training range. Even if the end
#: of the range was predicted well, a job beyond it is less certain.
_MIN_GROWTH = 0.04
#: Noise of width w in N jobs changes a fitted exponent by up to this multiple of w / (√N·log r),
#: where r is the ratio of the largest training value to the smallest.
_TILT = 12


@dataclass(frozen=True)
class _Formula:
    """A cost as a non-negative weighted sum of terms, such as n³/p.

    If there are `exponents`, each term has a second weight in `costs`, which is multiplied by the
    product of the scaling features raised to those exponents. A part of the time can thus be
    proportional to 1/frequency, or to the cube of a parameter.
    """

    costs: list[float]
    exponents: dict[str, float]

    @classmethod
    def fit(cls, terms: np.ndarray, logarithms: _Logarithms, values: np.ndarray) -> "_Formula":
        varied = {name: column for name, column in logarithms.items() if np.ptp(column)}
        exponents = _fit_exponents(terms, varied, values) if varied else {}
        return cls(fit_costs(_with_powers(terms, varied, exponents), values).tolist(), exponents)

    def apply(self, terms: np.ndarray, logarithms: _Logarithms) -> np.ndarray:
        return _with_powers(terms, logarithms, self.exponents) @ self.costs


@dataclass(frozen=True)
class CostModel:
    """A model of one target, such as runtime: a cost formula with a correction by boosted trees.

    `formulas` has one formula for each program and precision, one for each program, and one for any
    job. The most specific formula applies. The `trees` predict the logarithm of the ratio of the
    measured value to the formula's. `terms` and `loads` name entries of `_TIME_TERMS` and `_LOADS`.
    """

    target: str
    features: Features
    terms: list[str]
    loads: list[str]
    formulas: dict[str, _Formula]
    trees: xgboost.Booster

    @classmethod
    def fit(
        cls, target: str, features: Features, jobs: pl.DataFrame, values: np.ndarray
    ) -> "CostModel":
        names = [*_FITTED_TERMS, *(_ITERATIVE_TERMS if features.known("rtol") else ())]
        groups = list(_groups(target, features, names, jobs))
        formulas = {
            name: _Formula.fit(terms, logarithms, values[is_in])
            for name, is_in, terms, logarithms in groups
        }
        residuals = np.log(values / _apply_formulas(formulas, groups))
        data = xgboost.DMatrix(_tree_inputs(features, [*_LOADS], jobs), residuals, **ONE_THREAD)
        trees = xgboost.train(_BOOSTING | ONE_THREAD, data, _TREES)
        return cls(target, features, names, [*_LOADS], formulas, trees)

    def predict(self, jobs: pl.DataFrame) -> np.ndarray:
        groups = list(_groups(self.target, self.features, self.terms, jobs))
        corrections = self.trees.inplace_predict(_tree_inputs(self.features, self.loads, jobs))
        return _apply_formulas(self.formulas, groups) * np.exp(corrections)

    def as_fields(self) -> Fields:
        formulas = {name: asdict(formula) for name, formula in self.formulas.items()}
        trees = trees_as_fields(self.trees)
        return {"terms": self.terms, "loads": self.loads, "formulas": formulas, "trees": trees}

    @classmethod
    def from_fields(cls, target: str, features: Features, fields: Fields) -> "CostModel":
        formulas = {name: _Formula(**each) for name, each in fields["formulas"].items()}
        trees = trees_from_fields(fields["trees"])
        return cls(target, features, fields["terms"], fields["loads"], formulas, trees)


@dataclass(frozen=True)
class _TrainedRange:
    """The range of a numeric setting in training, and how fast intervals widen outside it.

    A job that is outside the range by a ratio r has its interval's factor multiplied by r to the
    power of `growth_below` or `growth_above`. These are None if training had only one value, and so
    nothing to estimate them from.
    """

    least: float
    most: float
    growth_below: float | None = None
    growth_above: float | None = None

    def widening(self, amounts: np.ndarray) -> np.ndarray:
        """Return how much the interval's factor is multiplied by at each value of the setting.

        The multiplier is 1 inside the range and for a missing value. Outside the range it is above
        1, or NaN if training had only one value.
        """
        below, above = np.array([self.growth_below, self.growth_above], float)
        sides = [amounts < self.least, amounts > self.most]
        return np.select(
            sides, [(self.least / amounts) ** below, (amounts / self.most) ** above], 1
        )


@dataclass(frozen=True)
class Intervals:
    """The 90% prediction intervals of one target, as a factor around the predicted value.

    Inside the training range, an interval runs from the prediction divided by `factor` to the
    prediction multiplied by it. `factor` is None if there were too few jobs, or only one
    configuration. `reaches` has the training range of each numeric setting, outside which the
    interval widens.
    """

    factor: float | None
    reaches: dict[str, _TrainedRange]

    @classmethod
    def fit(
        cls, target: str, features: Features, jobs: pl.DataFrame, values: np.ndarray
    ) -> "Intervals":
        """Estimate the intervals by cross-validation over the jobs' configurations."""

        def errors_of(is_test: np.ndarray) -> np.ndarray:
            model = CostModel.fit(target, features, jobs.filter(~is_test), values[~is_test])
            return abs(np.log(model.predict(jobs.filter(is_test)) / values[is_test]))

        configurations = configuration_numbers(jobs)
        if len(jobs) < _MIN_JOBS or not configurations.any():
            return cls(None, {})
        splitter = GroupKFold(min(_FOLDS, configurations.max() + 1), shuffle=True, random_state=0)
        tests = (test for _, test in splitter.split(values, groups=configurations))
        errors = np.concatenate([errors_of(np.isin(range(len(jobs)), test)) for test in tests])
        width = covering_quantile(errors, len(errors))
        # Nodes follow the ranks, so they get a range of their own only if they never varied.
        names = [
            "size",
            "compute_ranks",
            *features.scaling_features,
            *["nodes"] * (not features.seen["nodes"][1:]),
        ]
        amounts = {name: _amounts(jobs, name) for name in names if jobs[name].count()}
        reaches = {name: _fit_range(each, errors_of, width) for name, each in amounts.items()}
        return cls(float(np.exp(width)), reaches)

    @classmethod
    def from_fields(cls, fields: Fields) -> "Intervals":
        ranges = {name: _TrainedRange(**each) for name, each in fields["reaches"].items()}
        return cls(fields["factor"], ranges)

    def factors(self, jobs: pl.DataFrame) -> np.ndarray:
        """Return each job's factor f, whose 90% interval is prediction / f to prediction · f.

        The factor is NaN if there were too few training jobs or configurations, or if the job
        changes a setting in `reaches` that had only one value in training.
        """
        factors = np.full(len(jobs), self.factor, float)
        for name, trained_range in self.reaches.items():
            factors *= trained_range.widening(_amounts(jobs, name))
        return factors


def _groups(
    target: str, features: Features, names: Sequence[str], jobs: pl.DataFrame
) -> Iterator[_Group]:
    """Yield the groups of jobs that share a formula, from the most general to the most specific.

    The groups are all jobs, each program's jobs, and those of each program and precision. Each
    comes as its name, a mask of its jobs, their formula terms (from the time terms in `names`), and
    the logarithms of their scaling features.
    """
    terms, logarithms = _terms(target, features, names, jobs), features.logarithms(jobs)
    specific = pl.concat_str(PROGRAM, "precision", separator=" ", ignore_nulls=True)
    labels = with_columns_present(jobs, "command").select(PROGRAM, specific=specific)
    for column in (pl.repeat(_ANY, len(jobs), eager=True), *labels):
        for name in column.unique(maintain_order=True):
            is_in = (column == name).to_numpy()
            yield name, is_in, terms[is_in], {key: each[is_in] for key, each in logarithms.items()}


def _terms(target: str, features: Features, names: Sequence[str], jobs: pl.DataFrame) -> np.ndarray:
    """Return the terms of a target's formula, with a row for each job.

    Runtime has the named time terms, power has the node count (and the rank count, if training had
    only one node count), and energy has the products of the two. A level, such as a temperature,
    has only a constant.
    """
    # Power grows with the nodes or, where all jobs had the same number, also with the ranks.
    counts = jobs.select("nodes", *([] if features.seen["nodes"][1:] else ["ranks"])).cast(
        pl.Float64
    )
    times = jobs.select(**{name: _TIME_TERMS[name] for name in names})
    energies = [count * time for count in counts for time in times]
    forms = {"time": [*times], "energy": energies, "power": [*counts], "level": [times["1"]]}
    return np.column_stack(forms[form_of(target)])


def _tree_inputs(features: Features, loads: Sequence[str], jobs: pl.DataFrame) -> np.ndarray:
    return np.column_stack([features.matrix(jobs), *jobs.select(**{n: _LOADS[n] for n in loads})])


def _apply_formulas(formulas: dict[str, _Formula], groups: Sequence[_Group]) -> np.ndarray:
    """Return each job's cost from the most specific of its groups that has a formula."""
    costs = np.empty(len(groups[0][1]))
    for name, is_in, terms, logarithms in groups:
        if name in formulas:
            costs[is_in] = formulas[name].apply(terms, logarithms)
    return costs


def _with_powers(
    terms: np.ndarray, logarithms: _Logarithms, exponents: Mapping[str, float]
) -> np.ndarray:
    """Append a scaled copy of the terms as further columns, unless `exponents` is empty.

    Each job's row is multiplied by the product of its features raised to their `exponents`.
    """
    if not exponents:
        return terms
    powers = np.exp(np.sum([power * logarithms[name] for name, power in exponents.items()], axis=0))
    return np.hstack([terms, terms * powers[:, None]])


def _fit_exponents(
    terms: np.ndarray, logarithms: _Logarithms, values: np.ndarray
) -> dict[str, float]:
    """Return the exponent of each scaling feature with which the formula fits the values best."""

    def errors(exponents: Mapping[str, float]) -> np.ndarray:
        both = _with_powers(terms, logarithms, exponents)
        return np.log(values / (both @ fit_costs(both, values, rounds=1)))

    def named(exponents: np.ndarray) -> dict[str, float]:
        return dict(zip(logarithms, exponents.tolist(), strict=True))

    # The search starts from the exponents that fit best if they scale the entire cost.
    centred = np.column_stack([column - column.mean() for column in logarithms.values()])
    start = np.linalg.lstsq(centred, errors({}))[0].clip(-_MAX_EXPONENT, _MAX_EXPONENT)
    bounds = -_MAX_EXPONENT, _MAX_EXPONENT
    return named(least_squares(lambda x: errors(named(x)), start, bounds=bounds, max_nfev=20).x)


def _amounts(jobs: pl.DataFrame, name: str) -> np.ndarray:
    return jobs[name].cast(pl.Float64).to_numpy()


def _fit_range(
    amounts: np.ndarray, errors_of: Callable[[np.ndarray], np.ndarray], width: float
) -> _TrainedRange:
    """Return the training range of a numeric setting, with the growth of the error beyond it.

    The growth is estimated by holding out each end of the range and predicting it from the rest.
    `errors_of` returns the logarithmic errors for a mask of held-out jobs, and `width` is the
    logarithm of the interval's factor inside the range.
    """
    values = np.unique(amounts[~np.isnan(amounts)]).tolist()
    if not values[1:]:
        return _TrainedRange(values[0], values[0])
    tilt = (
        _TILT * width / float(np.sqrt(np.isfinite(amounts).sum()) * np.log(values[-1] / values[0]))
    )
    growths = []
    for end, neighbour in ((values[0], values[1]), (values[-1], values[-2])):
        errors = errors_of(amounts == end)
        excess = covering_quantile(errors, len(errors)) - width
        growths.append(max(_MIN_GROWTH, tilt, excess / abs(float(np.log(end / neighbour)))))
    return _TrainedRange(values[0], values[-1], *growths)
