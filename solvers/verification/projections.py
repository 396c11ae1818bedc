"""The verification of x without the matrix, from a few kept products of A with random vectors.

For a random w, wᵀ·(b - A·x) is about as large as the residual's 2-norm, and needs only wᵀ·A. For a
random v, A·v is a right-hand side whose solution is known, so solving for it shows the error that
the factors make. All quantities are those of the scaled system.
"""

import math
from dataclasses import dataclass

import numpy as np

from solvemeter.kernels.arrays import Doubles, Indices, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.solution import Verification
from solvemeter.solvers.systems.base import System, probe_vectors, visit_blocks
from solvemeter.solvers.verification.checking import Inverse
from solvemeter.solvers.verification.residuals import (
    DOUBLE_ROUNDOFF,
    Scales,
    norms,
    ratios,
    unit_roundoff,
)

_VECTORS = 4


@dataclass(frozen=True)
class Projections:
    """The products A·V and Aᵀ·V with seeded random `vectors` V, which verify x without A.

    Every rank holds them, together with the 1-norms of A's rows.
    """

    scales: Scales
    products: Doubles
    transposed_products: Doubles
    row_norms: Doubles
    is_benchmark: bool

    @classmethod
    def of(cls, system: System, scales: Scales, comm: Comm) -> "Projections":
        """Compute the products with the random vectors in one pass over the matrix. Collective."""
        vectors = probe_vectors(system.size, _VECTORS)
        products, transposed = np.zeros((2, *vectors.shape))
        row_norms = np.zeros(system.size)

        def add_block(rows: Indices, columns: Indices, entries: Doubles) -> None:
            a = scales.scale_block(rows, columns, entries)
            products[rows] += a @ vectors[columns]
            transposed[columns] += a.T @ vectors[rows]
            row_norms[rows] += np.abs(a, out=None if a is entries else a).sum(axis=1)

        visit_blocks(system, comm, add_block)
        for total in (products, transposed, row_norms):
            messages.reduce_to_all(comm, total)
        return cls(scales, products, transposed, row_norms, system.is_benchmark)

    @property
    def vectors(self) -> Doubles:
        return probe_vectors(len(self.row_norms), _VECTORS)

    def matches(self, system: System, comm: Comm) -> bool:
        """Return whether the system's matrix is still the one that was projected. Collective."""
        differences = abs(Projections.of(system, self.scales, comm).products - self.products)
        return comm.bcast(bool((differences <= 1e-14 * self.row_norms[:, None]).all()))

    def unknown_errors(self, inverse: Inverse) -> Doubles:
        """Solve A·X = A·V with the factors, and return the largest |X - V| in each of the n rows.

        The errors are those of the scaled unknowns. The entries of the random vectors V are at most
        1 in magnitude. Collective.
        """
        vectors = self.vectors
        # The right-hand sides are perturbed in their last bit, as rounding perturbs a user's.
        roundings = DOUBLE_ROUNDOFF * self.row_norms[:, None] * np.roll(vectors, 1, axis=1)
        to_equations = inverse.scales.equations / self.scales.equations
        to_unknowns = inverse.scales.unknowns / self.scales.unknowns
        solutions = inverse.solve((self.products + roundings) * to_equations[:, None])
        return norms((solutions * to_unknowns[:, None] - vectors).T)

    def verify(self, b: Doubles, x: Reals, unknown_errors: Doubles | None) -> Verification:
        """Estimate the backward error of x from the projections, and return a `Verification`.

        It includes an estimate of x's own error only if `unknown_errors` is given.
        """
        scales, size, roundoff = self.scales, len(b), unit_roundoff(x.dtype)
        scaled_x = x / scales.unknowns[:, None]
        x_norms = norms(scaled_x)
        # Each column is divided by its size, so that no square overflows.
        scaled_b = b * scales.equations[:, None]
        divisors = np.maximum(np.maximum(x_norms, norms(scaled_b)), math.ulp(0))
        unit_x, unit_b = scaled_x / divisors, scaled_b / divisors
        vectors = self.vectors
        projected = vectors.T @ unit_b - self.transposed_products.T @ unit_x
        residual_norms = np.sqrt(np.mean(projected**2, axis=0) / np.mean(vectors**2))
        terms = np.outer(self.row_norms, x_norms / divisors) + abs(unit_b)
        backward_error = float(ratios(residual_norms, np.linalg.norm(terms, axis=0)).max())

        estimate = None
        if unknown_errors is not None:
            largest_error = (unknown_errors * scales.unknowns).max()
            errors = ratios(
                np.where(x_norms > 0, largest_error * x_norms, 0), norms(x.astype(float))
            )
            estimate = max(float(errors.max()), backward_error, roundoff)
        return Verification(
            residual=backward_error / roundoff / size,
            relative_error=None,
            backward_error=backward_error,
            backward_error_limit=roundoff**0.5,
            error_estimate=estimate,
            is_benchmark=self.is_benchmark,
            is_projected=True,
        )
