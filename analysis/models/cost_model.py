"""The default predictor: a cost formula that extrapolates, corrected by boosted trees."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl
import xgboost
from scipy.optimize import nnls
from sklearn.model_selection import GroupKFold

from solvemeter.analysis.models.job_features import Features, configuration_numbers
from solvemeter.analysis.models.store import Fields, trees_as_fields, trees_from_fields

COVERAGE = 0.9
_TREES, _FOLDS = 200, 5
_BOOSTING = {"objective": "reg:absoluteerror", "max_depth": 6, "eta": 0.06, "min_child_weight": 3}
_ANY = "any"


@dataclass(frozen=True)
class CostModel:
    """`formulas` has coefficients by solver and precision, by solver, and for any job."""

    target: str
    features: Features
    formulas: dict[str, list[float]]
    trees: xgboost.Booster

    @classmethod
    def fit(
        cls, target: str, features: Features, jobs: pl.DataFrame, values: np.ndarray
    ) -> "CostModel":
        terms, formulas = _terms(target, features, jobs), {}
        for groups in _groupings(jobs):
            for group in np.unique(groups):
                formulas[str(group)] = _fit_formula(terms[groups == group], values[groups == group])
        residuals = np.log(values / _apply(formulas, terms, jobs))
        data = xgboost.DMatrix(features.matrix(jobs), residuals)
        return cls(target, features, formulas, xgboost.train(_BOOSTING, data, _TREES))

    def predict(self, jobs: pl.DataFrame) -> np.ndarray:
        formula = _apply(self.formulas, _terms(self.target, self.features, jobs), jobs)
        return formula * np.exp(self.trees.inplace_predict(self.features.matrix(jobs)))

    def as_fields(self) -> Fields:
        return {"formulas": self.formulas, "trees": trees_as_fields(self.trees)}

    @classmethod
    def from_fields(cls, target: str, features: Features, fields: Fields) -> "CostModel":
        return cls(target, features, dict(fields["formulas"]), trees_from_fields(fields["trees"]))


def interval_factor(
    target: str, features: Features, jobs: pl.DataFrame, values: np.ndarray
) -> float | None:
    """A prediction divided and multiplied by this should hold 90% of unseen configurations.

    It is the conformal quantile of errors under cross-validation; None with too few jobs for one.
    """
    configurations = configuration_numbers(jobs)
    folds, place = min(_FOLDS, configurations.max() + 1), math.ceil(COVERAGE * (len(jobs) + 1))
    if place > len(jobs) or folds < 2:
        return None
    errors, splitter = np.empty(len(jobs)), GroupKFold(folds, shuffle=True, random_state=0)
    for known, unseen in splitter.split(values, groups=configurations):
        model = CostModel.fit(target, features, jobs[known], values[known])
        errors[unseen] = abs(np.log(model.predict(jobs[unseen]) / values[unseen]))
    return float(np.exp(np.sort(errors)[place - 1]))


def _terms(target: str, features: Features, jobs: pl.DataFrame) -> np.ndarray:
    n, p, ranks, nodes = jobs["size", "compute_ranks", "ranks", "nodes"].to_numpy().astype(float).T
    # Power grows with the nodes or, where all jobs had the same number, with the ranks at work.
    draws = [nodes] if features.seen["nodes"][1:] else [nodes, ranks]
    times = [n**0, p, n, n**2, n**2 / p, n**2 / np.sqrt(p), n**3 / p]
    energies = [draw * time for draw in draws for time in times]
    return np.column_stack({"runtime": times, "energy": energies}.get(target, draws))


def _groupings(jobs: pl.DataFrame) -> list[np.ndarray]:
    """From the most general to the most particular."""
    particular = jobs["solver"] + " " + jobs["precision"]
    named = (names.to_numpy().astype(str) for names in (jobs["solver"], particular))
    return [np.full(len(jobs), _ANY), *named]


def _fit_formula(terms: np.ndarray, values: np.ndarray) -> list[float]:
    """Non-negative least squares on the relative error."""
    relative = terms / values[:, None]
    scales = relative.max(axis=0)
    return list(map(float, nnls(relative / scales, np.ones(len(values)), maxiter=1000)[0] / scales))


def _apply(formulas: dict[str, list[float]], terms: np.ndarray, jobs: pl.DataFrame) -> np.ndarray:
    costs = np.empty(len(jobs))
    for groups in _groupings(jobs):
        for group in set(np.unique(groups)) & set(formulas):
            costs[groups == group] = terms[groups == group] @ formulas[group]
    return costs
