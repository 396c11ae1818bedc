"""Testing the IPC model beside a constant and a linear model, on bursts that it has not seen."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import polars as pl
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GroupKFold, KFold, train_test_split
from sklearn.pipeline import make_pipeline

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.models.ipc import ALL_FEATURES, FEATURE_SETS, IpcModel

Predictor = Callable[[pl.DataFrame, pl.DataFrame], np.ndarray]
_FOLDS = 10
_TRAINING_SHARES = (0.01, 0.1, 1.0)


def _constant(train: pl.DataFrame, test: pl.DataFrame) -> np.ndarray:
    return np.full(len(test), np.average(train["ipc"], weights=train["seconds"]))


def _linear(train: pl.DataFrame, test: pl.DataFrame) -> np.ndarray:
    model = make_pipeline(SimpleImputer(keep_empty_features=True), LinearRegression())
    known, unknown = (bursts.select(ALL_FEATURES).to_numpy() for bursts in (train, test))
    ipc = train["ipc"].to_numpy()
    model.fit(known, ipc, linearregression__sample_weight=train["seconds"].sqrt().to_numpy())
    return np.clip(model.predict(unknown), ipc.min(), ipc.max())


def _boosted(
    train: pl.DataFrame, test: pl.DataFrame, features: tuple[str, ...] = ALL_FEATURES
) -> np.ndarray:
    return IpcModel.fit(train, features).predict(test)


_MODELS: dict[str, Predictor] = {"constant": _constant, "linear": _linear, "xgboost": _boosted}


def errors_percent(bursts: pl.DataFrame, predicted: np.ndarray) -> Row:
    """Of IPC per burst, of IPC weighted by time, and of the total useful time that follows."""
    ipc, seconds = bursts["ipc"].to_numpy(), bursts["seconds"].to_numpy()
    errors = abs(predicted / ipc - 1)
    return {
        "bursts": len(bursts),
        "per_burst": float(100 * errors.mean()),
        "time_weighted": float(100 * np.average(errors, weights=seconds)),
        "total_time": float(100 * abs(np.average(ipc / predicted, weights=seconds) - 1)),
    }


def evaluate(bursts: pl.DataFrame, tests: pl.DataFrame | None, seed: int) -> Iterator[Row]:
    """A row for each `evaluation`, its `case`, and `model`."""
    folds = KFold(_FOLDS, shuffle=True, random_state=seed).split(bursts["ipc"])
    yield from _across("cross-validation", bursts, folds, np.full(len(bursts), f"{_FOLDS} folds"))
    for column in ("trace", "application"):
        if (count := bursts[column].n_unique()) > 1:
            cases = bursts[column].to_numpy()
            folds = GroupKFold(min(count, _FOLDS)).split(cases, groups=cases)
            yield from _across(f"held-out {column}", bursts, folds, cases)
    for (trace,), test in () if tests is None else tests.group_by("trace", maintain_order=True):
        for name, predict in _MODELS.items():
            yield _row("test file", trace, name, test, predict(bursts, test))

    train, test = train_test_split(bursts, test_size=0.3, random_state=seed)
    for name, features in FEATURE_SETS.items():
        yield _row("feature set", name, "xgboost", test, _boosted(train, test, features))
    for share in _TRAINING_SHARES:
        part = train.sample(max(10, int(share * len(train))), seed=seed)
        yield _row("training size", f"{len(part):,} bursts", "xgboost", test, _boosted(part, test))


def _across(
    evaluation: str, bursts: pl.DataFrame, folds: Iterable[Sequence[np.ndarray]], cases: np.ndarray
) -> Iterator[Row]:
    predictions = {name: np.empty(len(bursts)) for name in _MODELS}
    for known, unseen in folds:
        for name, predict in _MODELS.items():
            predictions[name][unseen] = predict(bursts[known], bursts[unseen])
    for case in dict.fromkeys(cases.tolist()):
        for name, predicted in predictions.items():
            is_own = cases == case
            yield _row(evaluation, case, name, bursts.filter(is_own), predicted[is_own])


def _row(
    evaluation: str, case: str, model: str, bursts: pl.DataFrame, predicted: np.ndarray
) -> Row:
    labels = {"evaluation": evaluation, "case": case, "model": model}
    return labels | errors_percent(bursts, predicted)
