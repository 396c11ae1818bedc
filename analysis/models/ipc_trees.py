"""Boosted trees over a burst's rates: on their own, or on what a CPI stack leaves."""

from collections.abc import Sequence

import numpy as np
import polars as pl
import xgboost

from solvemeter.analysis.models.ipc_bursts import TIME, evenly_by_application, rate

# One thread is the quickest for so few rows, and the folds of a test run side by side.
_BOOSTING = {"objective": "reg:absoluteerror", "max_depth": 6, "nthread": 1}
_DRAWS, _BLUR = 8000, 0.1
# The root is a compromise: long bursts make the run time, and short ones are the many.
_WEIGHT = (TIME * pl.col("stands_for")).sqrt()


def fit_plain(bursts: pl.DataFrame, features: Sequence[str]) -> xgboost.Booster:
    """They give the logarithm of the IPC."""
    weights = bursts.select(_WEIGHT).to_series().to_numpy()
    matrix, weights = _matrix(bursts, features), weights / weights.mean()
    data = xgboost.DMatrix(matrix, bursts["ipc"].log(), weight=weights, nthread=1)
    return xgboost.train(_BOOSTING | {"eta": 0.1}, data, 150)


def fit_remainder(
    bursts: pl.DataFrame, features: Sequence[str], remainders: np.ndarray
) -> xgboost.Booster:
    """A tree splits right beside a cluster of bursts, so that the least drift would cross over.

    These see bursts drawn by weight with their rates blurred, which keeps the splits clear.
    """
    weights, random = evenly_by_application(bursts, _WEIGHT), np.random.default_rng(0)
    drawn = random.choice(len(bursts), _DRAWS, p=weights / weights.sum())
    matrix = _matrix(bursts, features)[drawn] * random.lognormal(0, _BLUR, (_DRAWS, len(features)))
    data = xgboost.DMatrix(matrix, remainders[drawn], nthread=1)
    return xgboost.train(_BOOSTING | {"eta": 0.25}, data, 60)


def apply(trees: xgboost.Booster, bursts: pl.DataFrame, features: Sequence[str]) -> np.ndarray:
    return trees.inplace_predict(_matrix(bursts, features))


def _matrix(bursts: pl.DataFrame, features: Sequence[str]) -> np.ndarray:
    """Without features it has one constant column, since XGBoost needs some."""
    columns = map(rate, features) if features else [pl.zeros(pl.len())]
    return bursts.select(columns).to_numpy().astype(np.float32)
