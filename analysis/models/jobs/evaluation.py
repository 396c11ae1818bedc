"""Evaluating the default job model and the C6EnPLS study's models on held-out jobs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.tree import DecisionTreeRegressor

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.jobs.selection import TARGETS
from solvemeter.analysis.models.jobs.cost_model import CostModel, Intervals
from solvemeter.analysis.models.jobs.features import Features
from solvemeter.analysis.models.jobs.training import with_target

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
    tree `depth` for one of the study's models.
    """

    actual: np.ndarray
    predicted: np.ndarray
    details: dict[str, float | None]

    @property
    def errors_percent(self) -> np.ndarray:
        return 100 * (self.predicted / self.actual - 1)

    def scores(self) -> dict[str, float | None]:
        """Return the RMSE, MAE and MAPE (in per cent), the number of test jobs, and `details`."""
        errors = self.predicted - self.actual
        return {
            "rmse": float(np.sqrt(np.mean(errors**2))),
            "mae": float(abs(errors).mean()),
            "mape": float(abs(self.errors_percent).mean()),
            "test_jobs": len(errors),
        } | self.details


def scores_of(evaluation: Evaluation | None, target: str, energy_is_estimate: bool) -> Row:
    """Return an evaluation's error metrics as a row of output, with the unit of its target.

    The metrics are None if there is no evaluation. `of_estimates` is true for an energy that was
    estimated rather than measured.
    """
    metrics = evaluation.scores() if evaluation else dict.fromkeys(("rmse", "mae", "mape"))
    of_estimates = target == "energy" and energy_is_estimate
    return metrics | {"unit": TARGETS[target].unit, "of_estimates": of_estimates}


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
    features = Features.of(train)
    if model in STUDY_MODELS:
        kind, depths = STUDY_MODELS[model]
        folds = KFold(min(5, len(train)), shuffle=True, random_state=seed)
        tree, grid = kind(random_state=seed), {"max_depth": depths}
        search: Any = GridSearchCV(tree, grid, scoring="neg_mean_absolute_error", cv=folds)
        # The study predicts power per node, as the range of its values shows.
        divisors = [j["nodes"].to_numpy() if "power" in target else 1 for j in (train, test)]
        search.fit(features.matrix(train), values / divisors[0])
        predicted = search.predict(features.matrix(test)) * divisors[1]
        return Evaluation(actual, predicted, {"depth": search.best_params_["max_depth"]})

    predicted = CostModel.fit(target, features, train, values).predict(test)
    factors = Intervals.fit(target, features, train, values).factors(test)
    is_inside = abs(np.log(predicted / actual)) <= np.log(factors)
    coverage = None if np.isnan(factors).any() else float(100 * is_inside.mean())
    return Evaluation(actual, predicted, {"coverage": coverage})
