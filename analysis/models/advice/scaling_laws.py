"""A measured cost, carried to other sizes and rank counts with its uncertainty.

An uncertain figure is an array: first its best estimate, and then `DRAWS` values that it may have.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl
from scipy.optimize import nnls
from scipy.special import ndtri, stdtrit

DRAWS = 200
#: The standard deviation of a cost's logarithm that is assumed where no job was repeated.
ASSUMED_NOISE = 0.15
#: The least standard deviation that is assumed for the error in a law's exponent of the size, and
#: of the ranks. Measurements that stray from their law raise it.
LEAST_EXPONENT_ERRORS = np.array([0.15, 0.25])
#: Over a shorter distance in the logarithm, the error grows like a random walk, not like a slope.
_ROUGH_DISTANCE = 0.7

#: The terms that a cost is a sum of, from the size and the compute ranks. The first one leads.
Terms = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]


def work_terms(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
    """Return the terms of the updates, and of the panels with their broadcasts."""
    return [size**3 / ranks, size**2 / np.sqrt(ranks)]


def share_terms(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
    """Return the terms of a rank's share of the matrix, and of a latency."""
    return [size**2 / ranks, np.ones_like(size)]


def disk_terms(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
    """Return the terms of the whole matrix, as all ranks share a file system, and of a latency."""
    return [size**2, np.ones_like(size)]


def constant_terms(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
    return [np.ones_like(size)]


@cache
def chances(name: str) -> np.ndarray:
    """Return 1/2, and then `DRAWS` evenly spaced chances in an order that the name decides.

    Figures that draw under one name err together, and those under different names independently.
    """
    order = np.random.default_rng(zlib.crc32(name.encode())).permutation(DRAWS)
    return np.concatenate([[0.5], (order + 0.5) / DRAWS])


def uncertain_factor(name: str, deviation: float) -> np.ndarray:
    """Return a factor around 1, whose logarithm is normal with that standard deviation."""
    return np.exp(deviation * ndtri(chances(name)))


def between(name: str, least: float, most: float) -> np.ndarray:
    """Return a figure of which only the bounds are known. Its logarithm is uniform."""
    return least * (most / least) ** chances(name)


@dataclass(frozen=True)
class Law:
    """A cost that passes through the mean at each measured point, and follows `shape` elsewhere.

    `points` has the sizes and rank counts, and `residuals` the logarithms of mean over shape there.
    `errors` are the standard errors of those, with `freedom` degrees of freedom. Laws of one
    `family` err together when they are carried away from their points.
    """

    name: str
    family: str
    shape: Terms
    points: np.ndarray
    residuals: np.ndarray
    errors: np.ndarray
    freedom: int
    exponent_errors: np.ndarray

    @classmethod
    def fit(
        cls,
        name: str,
        jobs: pl.DataFrame,
        cost: pl.Expr,
        terms: Terms,
        family: str | None = None,
        tick: float = 0,
    ) -> "Law | None":
        """Fit the terms to a cost that was measured to the nearest `tick`, if any job has it."""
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

        points, residuals = np.column_stack([size, ranks]), np.log(means / shape(size, ranks)[0])
        freedom = int((counts - 1).sum())
        variance = variances @ (counts - 1) / freedom if freedom else ASSUMED_NOISE**2
        # A time is the difference of two readings, each of which is rounded.
        errors = np.sqrt(variance / counts + (tick / means) ** 2 / 6)
        exponent_errors = np.hypot(LEAST_EXPONENT_ERRORS, _stray_slopes(points, residuals))
        return cls(name, family or name, shape, points, residuals, errors, freedom, exponent_errors)

    def at(self, size: int, ranks: int) -> np.ndarray:
        """Return the uncertain cost. The further from a measured point, the wider its draws."""
        point = np.array([size, ranks], float)
        # The residuals are weighted by nearness, after Shepard. Past the edge, they stay.
        inside = point.clip(self.points.min(axis=0), self.points.max(axis=0))
        weights = (np.linalg.norm(np.log(self.points / inside), axis=1) + 1e-9) ** -4
        weights /= weights.sum()
        best = self.shape(*point)[0] * np.exp(self.residuals @ weights)

        drawn = chances(f"noise of {self.name}")
        standard = stdtrit(self.freedom, drawn) if self.freedom else ndtri(drawn)
        noise = np.exp(np.clip(self.errors @ weights * standard, -10, 10))
        return best * noise * uncertain_factor(f"shape of {self.family}", self.drift(size, ranks))

    def drift(self, size: int, ranks: int) -> float:
        """Return the standard deviation that carrying the cost there adds to its logarithm."""
        distances = abs(np.log(self.points / [size, ranks]))
        variances = (distances * (distances + _ROUGH_DISTANCE)) @ self.exponent_errors**2
        return float(np.sqrt(variances.min()))


def _stray_slopes(points: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return how steeply the residuals change between neighbours in size, and in ranks."""
    slopes = np.zeros(2)
    for axis, other in ((0, 1), (1, 0)):
        order = np.lexsort((points[:, axis], points[:, other]))
        are_neighbours = np.diff(points[order, other]) == 0
        if are_neighbours.any():
            distances = np.diff(np.log(points[order, axis]))[are_neighbours]
            changes = np.diff(residuals[order])[are_neighbours]
            slopes[axis] = np.sqrt(changes @ changes / (distances @ (distances + _ROUGH_DISTANCE)))
    return slopes


def _coefficients(design: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return the coefficients with the least relative error, none of them negative."""
    relative = design / costs[:, None]
    scales = relative.max(axis=0)
    fitted = nnls(relative / scales, np.ones(len(costs)))[0] / scales
    largest = design[:, 0].argmax()
    if len(costs) > len(fitted) and fitted[0] * relative[largest, 0] > 0.5:
        return fitted
    # The points say too little of the leading term, which decides all that is larger.
    return np.eye(len(fitted))[0] / relative[largest, 0]
