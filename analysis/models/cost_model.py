"""The default predictor: a cost formula that extrapolates, corrected by boosted trees."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import polars as pl
import xgboost

from solvemeter.analysis.jobs.schema import with_columns_present
from solvemeter.analysis.models.cost_formula import Formula, Logarithms
from solvemeter.analysis.models.job_features import PROGRAM, Features
from solvemeter.analysis.models.store import Fields
from solvemeter.analysis.models.stored_trees import trees_as_fields, trees_from_fields
from solvemeter.analysis.models.threads import ONE_THREAD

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
