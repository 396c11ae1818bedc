"""Testing predictors on jobs that they have not seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.tree import DecisionTreeRegressor

from solvemeter.analysis.jobs.columns import matching
from solvemeter.analysis.jobs.dataset import read_jobs
from solvemeter.analysis.jobs.schema import Row, with_columns_present
from solvemeter.analysis.jobs.selection import TARGETS, Selection, select_jobs
from solvemeter.analysis.models.cost_model import CostModel, interval_factor
from solvemeter.analysis.models.job_features import NOT_FEATURES, OPTIONAL, REQUIRED, Features
from solvemeter.errors import InputError

#: The study's models, each with the depths that its grid search tries.
STUDY_MODELS = {
    "tree": (DecisionTreeRegressor, (4, 6, 8, 10, 12, 14, 16, 20)),
    "forest": (RandomForestRegressor, (6, 10, 14, 20)),
    "boosting": (GradientBoostingRegressor, (3, 5, 7, 9)),
}
LEAST_JOBS = 6


@dataclass(frozen=True)
class Evaluation:
    """`details` is the coverage of the default model's intervals, or another's depth."""

    actual: np.ndarray
    predicted: np.ndarray
    details: dict[str, float | None]

    @property
    def errors_percent(self) -> np.ndarray:
        return 100 * (self.predicted / self.actual - 1)

    def scores(self) -> dict[str, float | None]:
        errors = self.predicted - self.actual
        return {
            "rmse": float(np.sqrt(np.mean(errors**2))),
            "mae": float(abs(errors).mean()),
            "mape": float(abs(self.errors_percent).mean()),
            "test_jobs": len(errors),
        } | self.details


def training_jobs(
    paths: Sequence[Path], statuses: Sequence[str], conditions: Sequence[tuple[str, str]]
) -> Selection:
    jobs = matching(with_columns_present(read_jobs(paths), *REQUIRED, *OPTIONAL), conditions)
    selection, *others = select_jobs(jobs.drop_nulls(REQUIRED), statuses, NOT_FEATURES)
    wanted = jobs.filter(pl.col("status").is_in(statuses))
    if lacking := len(wanted) - len(wanted.drop_nulls(REQUIRED)):
        selection.notes.append(f"jobs without a solver's settings, left out: {lacking:,}")
    if others:
        rest = ", or ".join(f"the {len(other.jobs):,} with {other.label}" for other in others)
        selection.notes.append(f"only jobs with {selection.label} are used; --where picks {rest}")
    if len(selection.jobs) < LEAST_JOBS:
        raise InputError(
            f"training needs {LEAST_JOBS} solver jobs with their settings, and there are "
            f"{len(selection.jobs)} ({'; '.join(selection.notes)})"
        )
    return selection


def with_target(jobs: pl.DataFrame, target: str) -> tuple[pl.DataFrame, np.ndarray]:
    known = jobs.filter(pl.col(TARGETS[target].column) > 0)
    return known, known[TARGETS[target].column].to_numpy()


def scores_of(evaluation: Evaluation | None, target: str, selection: Selection) -> Row:
    figures = evaluation.scores() if evaluation else dict.fromkeys(("rmse", "mae", "mape"))
    of_estimates = target == "energy" and selection.energy_is_estimate
    return figures | {"unit": TARGETS[target].unit, "of_estimates": of_estimates}


def evaluate(
    model: str, target: str, jobs: pl.DataFrame, is_test: np.ndarray, seed: int
) -> Evaluation | None:
    """None where too few jobs have the target."""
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
        search.fit(features.matrix(train), values)
        depth = search.best_params_["max_depth"]
        return Evaluation(actual, search.predict(features.matrix(test)), {"depth": depth})

    predicted = CostModel.fit(target, features, train, values).predict(test)
    factor = interval_factor(target, features, train, values)
    coverage = factor and float(100 * np.mean(abs(np.log(predicted / actual)) <= np.log(factor)))
    return Evaluation(actual, predicted, {"coverage": coverage})
