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
    """It passes through the mean at each measured point, and follows its terms away from them.

    Each array has a row for the means as measured, and then `DRAWS` that their noise allows.
    """

    terms: Terms
    points: np.ndarray
    coefficients: np.ndarray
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
        drawn = means * np.exp(_noise(variances, counts, random))
        design = np.column_stack(terms(size, ranks))
        coefficients = np.array([_coefficients(design, costs) for costs in drawn])
        residuals = np.log(drawn / (coefficients @ design.T))
        points = np.log(np.column_stack([size, ranks]))
        return cls(terms, points, coefficients, residuals, bool(counts.max() > 1))

    def at(self, size: int, ranks: int) -> np.ndarray:
        """The residuals are weighed by nearness, after Shepard."""
        distances = np.linalg.norm(self.points - np.log([size, ranks]), axis=1)
        weights = (distances + 1e-9) ** -4
        terms = np.array(self.terms(np.array(float(size)), np.array(float(ranks))))
        return self.coefficients @ terms * np.exp(self.residuals @ weights / weights.sum())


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
