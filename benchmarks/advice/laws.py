"""A measured cost, carried to other sizes and rank counts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.optimize import nnls

DRAWS = 200
#: What a cost is a sum of, from the size and the compute ranks. The leading term is the first.
Terms = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]


def work_terms(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
    """The updates, and the panels with their broadcasts."""
    return [size**3 / ranks, size**2 / np.sqrt(ranks)]


def share_terms(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
    """A rank's share of the table, and a latency."""
    return [size**2 / ranks, np.ones_like(size)]


def constant_terms(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
    return [np.ones_like(size)]


@dataclass(frozen=True)
class Law:
    """It passes through the mean at each measured point, and follows its `shape` away from them.

    `points` has the sizes and rank counts. `residuals`, the logarithms of cost over shape, has a
    row for the means as measured, and then `DRAWS` that their noise allows.
    """

    shape: Terms
    points: np.ndarray
    residuals: np.ndarray
    is_repeated: bool

    @classmethod
    def fit(
        cls, jobs: pl.DataFrame, cost: pl.Expr, terms: Terms, random: np.random.Generator
    ) -> "Law | None":
        """None if no job has that cost."""
        samples = jobs.select("size", "compute_ranks", cost=cost).filter(pl.col("cost") > 0)
        if samples.is_empty():
            return None
        groups = samples.group_by("size", "compute_ranks").agg(
            pl.mean("cost"), variance=pl.col("cost").log().var().fill_null(0), count=pl.len()
        )
        size, ranks, means, variances, counts = groups.sort(pl.all()).to_numpy().astype(float).T
        coefficients = _coefficients(np.column_stack(terms(size, ranks)), means)

        def shape(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
            return [coefficients @ terms(size, ranks)]

        residuals = np.log(means / shape(size, ranks)[0]) + _noise(variances, counts, random)
        return cls(shape, np.column_stack([size, ranks]), residuals, bool(counts.max() > 1))

    def at(self, size: int, ranks: int) -> np.ndarray:
        """The residuals are weighed by nearness, after Shepard. Past the edge, they stay."""
        point = np.array([size, ranks], float)
        nearest = point.clip(self.points.min(axis=0), self.points.max(axis=0))
        weights = (np.linalg.norm(np.log(self.points / nearest), axis=1) + 1e-9) ** -4
        return self.shape(*point)[0] * np.exp(self.residuals @ weights / weights.sum())


def _noise(variances: np.ndarray, counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Of the means' logarithms, by Student's t on the pooled variance."""
    noise = np.zeros((1 + DRAWS, len(counts)))
    if freedom := (counts - 1).sum():
        errors = np.sqrt(variances @ (counts - 1) / freedom / counts)
        noise[1:] = np.clip(errors * random.standard_t(freedom, noise[1:].shape), -10, 10)
    return noise


def _coefficients(design: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Those with the least relative error, none of them negative."""
    relative = design / costs[:, None]
    scales = relative.max(axis=0)
    fitted = nnls(relative / scales, np.ones(len(costs)))[0] / scales
    largest = design[:, 0].argmax()
    if len(costs) > len(fitted) and fitted[0] * relative[largest, 0] > 0.5:
        return fitted
    # The points say too little of the leading term, which decides all that is larger.
    return np.eye(len(fitted))[0] / relative[largest, 0]
