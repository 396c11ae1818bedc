"""Scaling laws, which extrapolate a measured cost to other matrix sizes and rank counts.

Uncertainty is propagated by Monte Carlo. An uncertain value is an array whose first element is the
best estimate, followed by `DRAWS` random draws.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.optimize import nnls
from scipy.special import ndtri, stdtrit

DRAWS = 200
#: The standard deviation of a cost's logarithm that is assumed where no job was repeated.
ASSUMED_NOISE = 0.15
#: The smallest standard deviations that are assumed for a scaling law's exponents of the size and
#: of the ranks. Measurements that deviate from the law raise them.
MIN_EXPONENT_ERRORS = np.array([0.15, 0.25])
#: Below this logarithmic distance, the extrapolation error grows like a random walk. Above it, the
#: error grows linearly.
_ROUGH_DISTANCE = 0.7

#: Returns the terms that a cost is a sum of, from the matrix size and the compute ranks. The
#: leading term comes first.
Terms = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]


class Growth(NamedTuple):
    """The terms of the costs of one family of solvers, for n equations on p ranks."""

    work: Terms
    #: The terms of a cost that grows with a rank's data, and of its latency.
    local_part: Terms
    #: The terms of a checkpoint on disk, whose file system all ranks share.
    disk: Terms
    #: The terms of a recovery that repeats no step.
    rebuilding: Terms


#: A dense solve has n³/p for its updates, and n²/√p for its panels and broadcasts.
DIRECT = Growth(
    work=lambda n, p: [n**3 / p, n**2 / np.sqrt(p)],
    local_part=lambda n, p: [n**2 / p, np.ones_like(n)],
    disk=lambda n, p: [n**2, np.ones_like(n)],
    rebuilding=lambda n, p: [n**2 / p, np.ones_like(n)],
)
#: On a cube of n points, CG needs iterations in proportion to ∛n. Each takes n/p, and a latency. A
#: reconstruction is such a solve on one rank's points.
ITERATIVE = Growth(
    work=lambda n, p: [n ** (4 / 3) / p, n ** (1 / 3)],
    local_part=lambda n, p: [n / p, np.ones_like(n)],
    disk=lambda n, p: [n, np.ones_like(n)],
    rebuilding=lambda n, p: [(n / p) ** (4 / 3), n / p],
)


def constant_terms(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
    return [np.ones_like(size)]


@cache
def _quantile_levels(name: str) -> np.ndarray:
    """Return 0.5, followed by `DRAWS` evenly spaced probabilities shuffled with `name` as seed.

    The errors of values that are drawn under one name are fully correlated, and those under
    different names are independent.
    """
    order = np.random.default_rng(zlib.crc32(name.encode())).permutation(DRAWS)
    return np.concatenate([[0.5], (order + 0.5) / DRAWS])


def uncertain_factor(name: str, deviation: float) -> np.ndarray:
    """Return 1, followed by draws of a log-normal factor whose logarithm has that `deviation`.

    `name` seeds the draws, so values with the same name are correlated.
    """
    return np.exp(deviation * ndtri(_quantile_levels(name)))


def log_uniform(name: str, low: float, high: float) -> np.ndarray:
    """Return the geometric mean of two bounds, followed by log-uniform draws between them.

    `name` seeds the draws, so values with the same name are correlated.
    """
    return low * (high / low) ** _quantile_levels(name)


@dataclass(frozen=True)
class ScalingLaw:
    """A cost as a function of matrix size and rank count, fitted to measurements.

    The law passes through the mean at each measured point, and follows the fitted `shape`
    elsewhere. `points` has the measured sizes and rank counts. `residuals` has the logarithm of the
    mean over the shape at each point, and `errors` has the standard errors of those. The
    extrapolation errors of laws in one `error_group` are correlated.
    """

    name: str
    error_group: str
    shape: Terms
    points: np.ndarray
    residuals: np.ndarray
    errors: np.ndarray
    degrees_of_freedom: int
    exponent_errors: np.ndarray
    #: Whether the sizes are those of Poisson problems, which a user gives by their sides.
    is_of_cubes: bool = False

    @classmethod
    def fit(
        cls,
        name: str,
        jobs: pl.DataFrame,
        cost: pl.Expr,
        terms: Terms,
        error_group: str | None = None,
        tick: float = 0,
    ) -> "ScalingLaw | None":
        """Fit a scaling law with these terms to the jobs' `cost`, or return None if no job has it.

        Only positive costs count. `name` seeds the law's random draws, and laws in the same
        `error_group` (by default the name) share their extrapolation error. `tick` is the
        resolution of the clock that measured the cost.
        """
        samples = jobs.select("size", "compute_ranks", cost=cost).filter(pl.col("cost") > 0)
        if samples.is_empty():
            return None
        groups = samples.group_by("size", "compute_ranks").agg(
            pl.mean("cost"), variance=pl.col("cost").log().var().fill_null(0), count=pl.len()
        )
        size, ranks, means, variances, counts = groups.sort(pl.all()).to_numpy().astype(float).T
        coefficients = _fit_coefficients(np.column_stack(terms(size, ranks)), means)

        def shape(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
            return [coefficients @ terms(size, ranks)]

        points, residuals = np.column_stack([size, ranks]), np.log(means / shape(size, ranks)[0])
        degrees_of_freedom = int((counts - 1).sum())
        variance = (
            variances @ (counts - 1) / degrees_of_freedom
            if degrees_of_freedom
            else ASSUMED_NOISE**2
        )
        # A time is the difference of two readings, each of which is rounded.
        errors = np.sqrt(variance / counts + (tick / means) ** 2 / 6)
        exponent_errors = np.hypot(MIN_EXPONENT_ERRORS, _residual_slopes(points, residuals))
        return cls(
            name,
            error_group or name,
            shape,
            points,
            residuals,
            errors,
            degrees_of_freedom,
            exponent_errors,
            "poisson" in jobs and not jobs["poisson"].has_nulls(),
        )

    def at(self, size: int, ranks: int) -> np.ndarray:
        """Return the cost at this size and rank count: the best estimate, followed by its draws.

        `ranks` counts only compute ranks. The draws spread further with the distance from the
        measured points.
        """
        point = np.array([size, ranks], float)
        # The residuals are interpolated by inverse distance (Shepard's method). Outside the
        # measured range, they keep their value at its edge.
        inside = point.clip(self.points.min(axis=0), self.points.max(axis=0))
        weights = (np.linalg.norm(np.log(self.points / inside), axis=1) + 1e-9) ** -4
        weights /= weights.sum()
        best = self.shape(*point)[0] * np.exp(self.residuals @ weights)

        levels = _quantile_levels(f"noise of {self.name}")
        standard = (
            stdtrit(self.degrees_of_freedom, levels) if self.degrees_of_freedom else ndtri(levels)
        )
        noise = np.exp(np.clip(self.errors @ weights * standard, -10, 10))
        return (
            best
            * noise
            * uncertain_factor(
                f"shape of {self.error_group}", self.extrapolation_error(size, ranks)
            )
        )

    def extrapolation_error(self, size: int, ranks: int) -> float:
        """Return the standard deviation that extrapolating to this point adds to the log cost."""
        distances = abs(np.log(self.points / [size, ranks]))
        variances = (distances * (distances + _ROUGH_DISTANCE)) @ self.exponent_errors**2
        return float(np.sqrt(variances.min()))


def _residual_slopes(points: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return the typical magnitude of the residuals' slope against log size and log rank count.

    Each of the two is a root mean square over neighbouring `points` that differ only on that axis,
    and is 0 if there are none.
    """
    slopes = np.zeros(2)
    for axis, other in ((0, 1), (1, 0)):
        order = np.lexsort((points[:, axis], points[:, other]))
        are_neighbours = np.diff(points[order, other]) == 0
        if are_neighbours.any():
            distances = np.diff(np.log(points[order, axis]))[are_neighbours]
            changes = np.diff(residuals[order])[are_neighbours]
            slopes[axis] = np.sqrt(changes @ changes / (distances @ (distances + _ROUGH_DISTANCE)))
    return slopes


def _fit_coefficients(design: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Fit non-negative coefficients of the `design` columns to the costs, by relative error.

    The first column is the leading term. It alone is fitted, exactly through the row where it is
    largest, if it would explain no more than half of that row's cost, or if there are no more rows
    than columns. The other coefficients are then 0.
    """
    relative = design / costs[:, None]
    scales = relative.max(axis=0)
    fitted = nnls(relative / scales, np.ones(len(costs)))[0] / scales
    largest = design[:, 0].argmax()
    if len(costs) > len(fitted) and fitted[0] * relative[largest, 0] > 0.5:
        return fitted
    # The points do not determine the leading term, which dominates every larger solve. So that term
    # alone is fitted through the largest point.
    return np.eye(len(fitted))[0] / relative[largest, 0]
