"""How much a job model's predictions of held-out jobs depend on each of its features."""

from collections.abc import Callable

import numpy as np
import polars as pl

from solvemeter.analysis.models.jobs.features import Features

#: The held-out jobs are repeated until each feature has been replaced at least this many times.
_MIN_DRAWS = 2000
#: The trees compute in single precision, so a smaller growth of the error means nothing.
_ROUNDING = 1e-6


def permutation_importance(
    errors_of: Callable[[pl.DataFrame], np.ndarray],
    features: Features,
    test: pl.DataFrame,
    jobs: pl.DataFrame,
    seed: int,
) -> dict[str, float]:
    """Return each feature's share of a model's accuracy on the `test` jobs, the largest first.

    The accuracy that a feature gives is how much the mean error grows when the feature is replaced
    with that of a random one of all `jobs` (Breiman, 2001). The shares add up to 1, unless no
    feature helps and all are 0. A feature with only one value is left out.
    """
    repeated = pl.concat([test] * -(-_MIN_DRAWS // len(test)))
    donors = np.random.default_rng(seed).integers(len(jobs), size=len(repeated))
    error = errors_of(repeated).mean()
    gains = {
        name: max(0.0, float(errors_of(repeated.with_columns(jobs[name][donors])).mean() - error))
        for name, values in features.seen.items()
        if values[1:]
    }
    gains = {name: gain * (gain > _ROUNDING) for name, gain in gains.items()}
    total = sum(gains.values()) or 1
    return {name: gains[name] / total for name in sorted(gains, key=lambda name: -gains[name])}
