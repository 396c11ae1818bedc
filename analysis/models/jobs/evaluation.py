"""Evaluating the default job model and the C6EnPLS study's models on held-out jobs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.tree import DecisionTreeRegressor

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.models.jobs.cost_model import CostModel, Intervals
from solvemeter.analysis.models.jobs.features import Features
from solvemeter.analysis.models.jobs.importance import permutation_importance
from solvemeter.analysis.models.jobs.targets import (
    form_of,
    is_estimate,
    offset_for,
    target_named,
    with_target,
)

#: The C6EnPLS study's models, each with the tree depths that the grid search tries. These include
#: the depths that the study used.
STUDY_MODELS = {
    "tree": (DecisionTreeRegressor, (4, 6, 8, 9, 10, 12, 14, 16, 19, 20)),
    "forest": (RandomForestRegressor, (6, 10, 11, 12, 13, 14, 20)),
    "boosting": (GradientBoostingRegressor, (3, 5, 6, 7, 9)),
}


@dataclass(frozen=True)
class Evaluation:
    """The measured and the predicted values of one target for the held-out jobs.

    `details` holds the `coverage` of the intervals in per cent for the default model, or the chosen
    tree `depth` for one of the study's models. `importance` has each feature's share of the
    model's accuracy.
    """

    actual: np.ndarray
    predicted: np.ndarray
    details: dict[str, float | None]
    importance: dict[str, float]

    @property
    def errors_percent(self) -> np.ndarray:
        """The relative errors of the jobs whose measured value is not zero."""
        has_value = self.actual != 0
        return 100 * (self.predicted[has_value] / self.actual[has_value] - 1)

    def scores(self) -> Row:
        """Return the RMSE, MAE and MAPE (in per cent) of the test jobs, and the other fields."""
        errors, percents = self.predicted - self.actual, self.errors_percent
        return {
            "rmse": float(np.sqrt(np.mean(errors**2))),
            "mae": float(abs(errors).mean()),
            "mape": float(abs(percents).mean()) if len(percents) else None,
            "test_jobs": len(errors),
            **self.details,
            "importance": self.importance,
        }


def scores_of(evaluation: Evaluation | None, target: str, energy_is_estimate: bool) -> Row:
    """Return an evaluation's error metrics as a row of output, with the unit of its target.

    The metrics are None if there is no evaluation. `of_estimates` is true for an energy that was
    estimated rather than measured.
    """
    absent = dict.fromkeys(("rmse", "mae", "mape", "importance"))
    of_estimates = is_estimate(target, energy_is_estimate)
    metrics = evaluation.scores() if evaluation else absent
    return metrics | {"unit": target_named(target).unit, "of_estimates": of_estimates}


def evaluate(
    model: str, target: str, jobs: pl.DataFrame, is_test: np.ndarray, seed: int
) -> Evaluation | None:
    """Train a model on the jobs outside `is_test`, and evaluate its predictions of the rest.

    `model` is "default" or a key of `STUDY_MODELS`. Return None if too few jobs have a value for
    the target.
    """
    train, values = with_target(jobs.filter(~is_test), target)
    test, actual = with_target(jobs.filter(is_test), target)
    if len(train) < 2 or test.is_empty():
        return None
    features, offset = Features.of(train), offset_for(values)
    details: dict[str, float | None]
    if model in STUDY_MODELS:
        predict, depth = _fit_study_model(model, target, features, train, values + offset, seed)
        details = {"depth": depth}
    else:
        predict = CostModel.fit(target, features, train, values + offset).predict
        factors = Intervals.fit(target, features, train, values + offset).factors(test)
        ratios = (actual + offset) / predict(test)
        is_inside = (ratios <= factors) & (ratios * factors >= 1)
        details = {"coverage": None if np.isnan(factors).any() else float(100 * is_inside.mean())}

    def errors_of(held_out: pl.DataFrame) -> np.ndarray:
        """Return errors that are relative to the larger of the two values, and so bounded."""
        measured, predicted = with_target(held_out, target)[1] + offset, predict(held_out)
        return abs(predicted - measured) / np.maximum(abs(predicted), abs(measured))

    importance = permutation_importance(errors_of, features, test, pl.concat([train, test]), seed)
    return Evaluation(actual, predict(test) - offset, details, importance)


def _fit_study_model(
    model: str, target: str, features: Features, jobs: pl.DataFrame, values: np.ndarray, seed: int
) -> tuple[Callable[[pl.DataFrame], np.ndarray], int]:
    """Fit one of the study's models, and return its prediction function and its tree depth."""

    def divisors(some: pl.DataFrame) -> Any:
        # The study predicts power per node, as the range of its values shows.
        return some["nodes"].to_numpy() if form_of(target) == "power" else 1

    kind, depths = STUDY_MODELS[model]
    folds = KFold(min(5, len(jobs)), shuffle=True, random_state=seed)
    tree, grid = kind(random_state=seed), {"max_depth": depths}
    search: Any = GridSearchCV(tree, grid, scoring="neg_mean_absolute_error", cv=folds)
    search.fit(features.matrix(jobs), values / divisors(jobs))
    depth = search.best_params_["max_depth"]
    return lambda some: search.predict(features.matrix(some)) * divisors(some), depth
