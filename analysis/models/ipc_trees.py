"""Boosted trees over a burst's rates: on their own, or on what a CPI stack leaves."""

from collections.abc import Sequence

import numpy as np
import polars as pl
import xgboost

from solvemeter.analysis.models.ipc_bursts import TIME, evenly_by_application, rate
from solvemeter.analysis.models.threads import ONE_THREAD

_BOOSTING = {"objective": "reg:absoluteerror", "max_depth": 6, "eta": 0.1, **ONE_THREAD}
# Each tree sees other bursts and rates, so the sum of the trees depends little on any one draw.
_SAMPLING = {"subsample": 0.25, "colsample_bynode": 0.5}
_MOST_DRAWS, _DRAWS_PER_BURST, _BLUR = 16_000, 10, 0.1
_ROUNDS = 150
# The root is a compromise: long bursts make the run time, and short ones are the many.
_WEIGHT = (TIME * pl.col("stands_for")).sqrt()


def fit_plain(bursts: pl.DataFrame, features: Sequence[str]) -> xgboost.Booster:
    """Fit trees that give the logarithm of the IPC on their own."""
    weights = bursts.select(_WEIGHT).to_series().to_numpy()
    matrix, weights = _matrix(bursts, features), weights / weights.mean()
    data = xgboost.DMatrix(matrix, bursts["ipc"].log(), weight=weights, **ONE_THREAD)
    return xgboost.train(_BOOSTING, data, _ROUNDS)


def fit_remainder(
    bursts: pl.DataFrame, features: Sequence[str], remainders: np.ndarray, seed: int
) -> xgboost.Booster:
    """A tree splits right beside a cluster of bursts, so that the least drift would cross over.

    These see bursts drawn by weight with their rates blurred, which keeps the splits clear.
    """
    weights, random = evenly_by_application(bursts, _WEIGHT), np.random.default_rng(seed)
    draws = min(_MOST_DRAWS, _DRAWS_PER_BURST * len(bursts))
    drawn = random.choice(len(bursts), draws, p=weights / weights.sum())
    matrix = _matrix(bursts, features)[drawn] * random.lognormal(0, _BLUR, (draws, len(features)))
    data = xgboost.DMatrix(matrix, remainders[drawn], **ONE_THREAD)
    return xgboost.train(_BOOSTING | _SAMPLING | {"seed": seed}, data, _ROUNDS)


def apply(trees: xgboost.Booster, bursts: pl.DataFrame, features: Sequence[str]) -> np.ndarray:
    return trees.inplace_predict(_matrix(bursts, features))


def _matrix(bursts: pl.DataFrame, features: Sequence[str]) -> np.ndarray:
    """Without features it has one constant column, since XGBoost needs some."""
    columns = map(rate, features) if features else [pl.zeros(pl.len())]
    return bursts.select(columns).to_numpy().astype(np.float32)
