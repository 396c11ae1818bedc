"""Evaluating the IPC model against simpler models, on held-out traces and applications."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import polars as pl
from sklearn.linear_model import LinearRegression

from solvemeter.analysis.jobs.schema import Row, with_columns_present
from solvemeter.analysis.models.ipc import calibration
from solvemeter.analysis.models.ipc.bursts import CONCURRENCY, TIME, has_all, rate
from solvemeter.analysis.models.ipc.calibration import Split
from solvemeter.analysis.models.ipc.fit import Fit, recipes_for
from solvemeter.analysis.models.ipc.model import IpcModel
from solvemeter.analysis.traces.events import is_cache_miss
from solvemeter.harness.machine import usable_cores

#: Values of the `evaluation` column.
_CROSS_VALIDATION, _BY_APPLICATION, _TEST_FILE = (
    "cross-validation",
    "held-out application",
    "test file",
)
_MEDIAN = "median over applications"
_METRICS = ("per_burst", "time_weighted", "total_time", "coverage")
_MAX_FOLDS = {"trace": 10, "application": 40}
_MAX_THREADS = 8
#: The fractions of the training bursts with which the effect of less data is tested.
_TRAINING_FRACTIONS = (0.01, 0.1)


def _constant(train: pl.DataFrame, test: pl.DataFrame, features: Sequence[str]) -> np.ndarray:
    return np.full(len(test), train.select((pl.col("ipc") * TIME).sum() / TIME.sum()).item())


def _linear(train: pl.DataFrame, test: pl.DataFrame, features: Sequence[str]) -> np.ndarray:
    if not features:
        return _constant(train, test, features)
    known, unknown = (bursts.select(map(rate, features)).to_numpy() for bursts in (train, test))
    ipc, weights = train.select("ipc", weight=TIME.sqrt()).to_numpy().T
    return LinearRegression().fit(known, ipc, weights).predict(unknown).clip(ipc.min(), ipc.max())


def _fitted(
    train: pl.DataFrame, test: pl.DataFrame, features: Sequence[str], kind: str
) -> np.ndarray:
    return Fit.of(train, recipes_for(kind, features)[-1]).ipc(test)


#: The simpler models. Each predicts the IPC of test bursts from training bursts and features.
_BASELINES: dict[str, Callable[[pl.DataFrame, pl.DataFrame, Sequence[str]], np.ndarray]] = {
    "constant": _constant,
    "linear": _linear,
    "xgboost": partial(_fitted, kind="xgboost"),
    "stack": partial(_fitted, kind="stack"),
}


def errors_percent(bursts: pl.DataFrame, column: str = "predicted_ipc") -> Row:
    """Return the errors of the predicted IPC in `column` against the measured IPC, in per cent.

    `per_burst` is the mean absolute relative error, and `time_weighted` is that mean weighted by
    time. `total_time` is the absolute relative error of the total useful time that the predictions
    imply. `coverage` is the part of the time whose measured IPC is inside its interval, and is None
    for any other column than `predicted_ipc`. `bursts` is the number of bursts that have a measured
    IPC.
    """

    def mean(value: pl.Expr, weight: pl.Expr = TIME) -> pl.Expr:
        return pl.when(value.count() > 0).then((value * weight).sum() / weight.sum())

    ratio, bursts = pl.col(column) / pl.col("ipc"), bursts.filter(pl.col("ipc") > 0, TIME > 0)
    is_inside = (
        pl.col("ipc").is_between("low_ipc", "high_ipc")
        if column == "predicted_ipc"
        else pl.lit(None, pl.Boolean)
    )
    fractions = bursts.select(
        per_burst=mean(abs(ratio - 1), pl.col("stands_for")),
        time_weighted=mean(abs(ratio - 1)),
        total_time=abs(mean(1 / ratio) - 1),
        coverage=mean(is_inside),
    )
    return {"bursts": len(bursts)} | (100 * fractions).row(0, named=True)


@dataclass(frozen=True)
class Trial:
    """The training and evaluation of one kind of IPC model on a set of bursts and features."""

    bursts: pl.DataFrame
    features: Sequence[str]
    kind: str = "default"
    seed: int = 0

    @cached_property
    def complete(self) -> pl.DataFrame:
        """The bursts that have all of the features."""
        return self.bursts.filter(has_all(self.features))

    def train(self) -> IpcModel:
        return IpcModel.train(self.complete, self.features, self.kind, self.seed)

    def held_out(self, column: str | None) -> pl.DataFrame:
        """Predict each burst that has the features, with a model that was trained without it.

        `column` is "trace" or "application", to hold out whole traces or applications. With None,
        each application is divided among the folds, by trace or by contiguous parts of its only
        trace. The baseline models' predictions are added too.
        """
        bursts = self.complete
        folds = (
            calibration.folds_by_column(bursts, column, _MAX_FOLDS[column])
            if column
            else calibration.folds_within_applications(bursts)
        )
        return self._predict(calibration.split_by_fold(bursts, folds), self.features)

    def evaluate(
        self, model: IpcModel, tests: pl.DataFrame | None
    ) -> tuple[list[Row], str, pl.DataFrame]:
        """Evaluate the model and the baselines on held-out bursts, and on any `tests` bursts.

        Return the rows of errors, labelled by `evaluation`, `case` and `model`; the name of the
        hardest evaluation; and the predicted bursts of that evaluation. The hardest is `tests` if
        any could be predicted, else held-out applications if there are several, else
        cross-validation. `model` predicts only `tests`. The other rows come from models that are
        trained here, some with fewer features or bursts.
        """
        hardest, predicted = _CROSS_VALIDATION, self.held_out(None)
        rows = _rows(_CROSS_VALIDATION, "traces or stretches", predicted)
        if self.complete["trace"].n_unique() > 1:
            rows += _rows_by("held-out trace", "trace", self.bursts, self.held_out("trace"))
        if self.complete["application"].n_unique() > 1:
            hardest, predicted = _BY_APPLICATION, self.held_out("application")
            left_out = _rows_by(_BY_APPLICATION, "application", self.bursts, predicted)
            rows += [*left_out, *_medians(left_out)]
        if tests is not None:
            tested = _with_baselines(self.complete, model.predict(tests), self.features)
            rows += _rows_by(_TEST_FILE, "trace", tests, tested)
            if len(tested):
                hardest, predicted = _TEST_FILE, tested
        return [*rows, *self._ablations()], hardest, predicted

    def _ablations(self) -> Iterator[Row]:
        """Yield the errors of models with fewer features or fewer training bursts, on one fold."""
        folds = calibration.folds_within_applications(self.complete)
        train, test = next(calibration.split_by_fold(self.complete, folds))

        @cache  # The sets coincide where the data has no concurrency or no cache events.
        def predicted_from(*features: str) -> pl.DataFrame:
            return self._predict([(train, test)], list(features))

        events = [name for name in self.features if name != CONCURRENCY]
        mix = [name for name in events if not (is_cache_miss(name) or "TLB" in name)]
        sets = {"mix": mix, "mix, cache": events, "mix, cache, concurrency": self.features}
        for name, features in sets.items():
            yield from _rows("feature set", name, predicted_from(*features))
        order = np.random.default_rng(self.seed).permutation(len(train))
        sizes = {max(10, math.ceil(fraction * len(train))) for fraction in _TRAINING_FRACTIONS}
        for size in sorted(size for size in sizes if size < len(train)):
            predicted = self._predict([(train.filter(order < size), test)], self.features)
            yield from _rows("training size", f"{size:,} bursts", predicted)
        yield from _rows("training size", f"{len(train):,} bursts", predicted_from(*self.features))

    def _predict(self, splits: Iterable[Split], features: Sequence[str]) -> pl.DataFrame:
        """Train a model on each split, and return all test bursts with their predictions."""

        def predict(split: Split) -> pl.DataFrame:
            train, test = split
            predicted = IpcModel.train(train, features, self.kind, self.seed).predict(test)
            return _with_baselines(train, predicted, features)

        with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
            return pl.concat(pool.map(predict, splits), how="diagonal")


def _with_baselines(
    train: pl.DataFrame, test: pl.DataFrame, features: Sequence[str]
) -> pl.DataFrame:
    """Train each baseline model on `train`, and add its predicted IPC to `test` as a column."""
    if test.is_empty():
        return with_columns_present(test, *_BASELINES)
    return test.with_columns(
        **{name: baseline(train, test, features) for name, baseline in _BASELINES.items()}
    )


def _rows(evaluation: str, case: str, predicted: pl.DataFrame) -> list[Row]:
    """Return a row of errors for each baseline, and one named "default" for `predicted_ipc`."""
    columns = {name: name for name in _BASELINES} | {"default": "predicted_ipc"}
    return [
        {"evaluation": evaluation, "case": case, "model": model} | errors_percent(predicted, column)
        for model, column in columns.items()
    ]


def _rows_by(
    evaluation: str, column: str, bursts: pl.DataFrame, predicted: pl.DataFrame
) -> list[Row]:
    """Return the rows of errors for each trace or application, as `column` selects.

    A trace or application whose bursts lack the counters gets rows with null errors.
    """
    parts = predicted.partition_by(column, as_dict=True)
    cases = bursts[column].unique(maintain_order=True)
    return [row for c in cases for row in _rows(evaluation, c, parts.get((c,), predicted.clear()))]


def _medians(rows: list[Row]) -> list[Row]:
    """Return a row for each model with its median errors over the held-out applications."""
    by_model = (
        pl.DataFrame(rows, infer_schema_length=None)
        .filter(pl.col("bursts") > 0)
        .group_by("model", maintain_order=True)
    )
    medians = by_model.agg(
        pl.sum("bursts"), pl.median(*_METRICS), case=pl.format("{} left out in turn", pl.len())
    )
    return medians.select(
        pl.lit(_MEDIAN).alias("evaluation"), "case", pl.exclude("case")
    ).to_dicts()
