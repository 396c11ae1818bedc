"""The IPC of a single burst, from what it does and never from how long it took."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import xgboost

from solvemeter.analysis.bursts import CYCLES, INSTRUCTIONS, RATIOS
from solvemeter.analysis.loading import load
from solvemeter.analysis.models import store
from solvemeter.analysis.scaling import program_and_problem
from solvemeter.errors import InputError
from solvemeter.harness.storage.run_file import read_run

_MIX = ("load_ratio", "store_ratio", "branch_ratio")
_CACHE = tuple(name for name in RATIOS if "misses" in name)
ALL_FEATURES = (*_MIX, *_CACHE, "node_concurrency")
FEATURE_SETS = {
    "mix": _MIX,
    "mix, cache": (*_MIX, *_CACHE),
    "mix, cache, concurrency": ALL_FEATURES,
}
_MOST_BURSTS = 300_000
_TREES = 150
_BOOSTING = {"objective": "reg:absoluteerror", "max_depth": 6, "eta": 0.1}


@dataclass(frozen=True)
class IpcModel:
    """`cycles_per_second` is the training data's, for bursts that did not count their cycles."""

    features: Sequence[str]
    trees: xgboost.Booster
    cycles_per_second: float

    @classmethod
    def fit(cls, bursts: pl.DataFrame, features: Sequence[str] = ALL_FEATURES) -> "IpcModel":
        # The root is a compromise: long bursts make the run time, and short ones are the many.
        weights = bursts["seconds"].sqrt().to_numpy()
        matrix, weights = _matrix(bursts, features), weights / weights.mean()
        data = xgboost.DMatrix(matrix, bursts["ipc"].log(), weight=weights)
        clock = bursts.select(pl.col(CYCLES).sum() / pl.col("seconds").sum()).item()
        return cls(list(features), xgboost.train(_BOOSTING, data, _TREES), clock)

    def predict(self, bursts: pl.DataFrame) -> np.ndarray:
        return np.exp(self.trees.inplace_predict(_matrix(bursts, self.features))).astype(float)

    def save(self, path: Path) -> None:
        store.save_model(path, "ipc", vars(self) | {"trees": store.trees_as_fields(self.trees)})

    @classmethod
    def load(cls, path: Path) -> "IpcModel":
        def build(fields: store.Fields) -> "IpcModel":
            trees = store.trees_from_fields(fields["trees"])
            return cls(fields["features"], trees, fields["cycles_per_second"])

        return store.load_model(path, "ipc", build)


def training_bursts(paths: Sequence[Path], notes: list[str]) -> pl.DataFrame:
    """Those with an IPC, each with its `trace` and `application`. A folder gives its runs."""
    files = [file for path in paths for file in sorted(path.rglob("run.h5")) or [path]]
    frames = []
    for file in files:
        data = load(file, ["bursts"])
        bursts = data.tables.get("bursts", pl.DataFrame())
        settings = data.attributes.get("configuration", {})
        if not {INSTRUCTIONS, CYCLES} <= set(bursts.columns):
            raise InputError(
                f"{file} has no hardware counters: the model needs {INSTRUCTIONS} and {CYCLES} "
                "for each burst; solvemeter doctor says whether a machine counts them"
            )
        seconds = pl.col("end_seconds") - pl.col("start_seconds")
        usable = bursts.filter(pl.col("ipc") > 0, seconds > 0)
        if len(usable) < len(bursts):
            notes.append(f"{file}: bursts without an IPC, left out: {len(bursts) - len(usable):,}")
        if len(usable) > _MOST_BURSTS // len(files):
            usable = usable.sample(_MOST_BURSTS // len(files), seed=0)
            notes.append(f"{file}: a random sample of {len(usable):,} bursts is used")
        if absent := [name for name in ALL_FEATURES if not usable[name].count()]:
            notes.append(f"{file}: its counters do not give {', '.join(absent)}")
        named = settings | settings.get("parameters", {})
        program = program_and_problem(read_run(file))[0] if data.kind == "traced" else file.stem
        application = str(named.get("application") or named.get("solver") or program)
        labels = {"trace": pl.lit(str(file)), "application": pl.lit(application)}
        frames.append(usable.select(*ALL_FEATURES, "ipc", CYCLES, seconds=seconds, **labels))
    if sum(map(len, frames)) < 20:
        raise InputError("the files have fewer than 20 bursts with an IPC")
    return pl.concat(frames)


def _matrix(bursts: pl.DataFrame, features: Sequence[str]) -> np.ndarray:
    return bursts.select(features).to_numpy().astype(np.float32)
