"""Weighted row sums of a distributed matrix, with which LU and IMe look for silent errors.

An elimination only combines rows. So the product of the matrix with random weights, taken once,
predicts that of every later state, and one pass over the matrix tests the prediction. Each solver
supplies its own identity, and this module has what they share.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix, subtract_product
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.elimination.equilibration import largest_entry, power_of_two_scales
from solvemeter.solvers.systems.base import probe_vectors
from solvemeter.solvers.verification.residuals import unit_roundoff

#: A block of the matrix as it is stored: its global rows, and its global columns. None is the end.
Block = tuple[tuple[int, int | None], tuple[int, int | None]]
#: Rounding explains a mismatch of this many times n·ε times the size of the terms.
_ROUNDING_FACTOR = 4
_SMALLEST_SIZE = 64


@dataclass(frozen=True)
class RowSums:
    """The weighted `sums` of a matrix's rows after `step` steps, with the `weights` of its columns.

    Every rank has all of both.
    """

    step: int
    weights: Doubles
    sums: Doubles


@dataclass(frozen=True)
class Mismatch:
    """The largest `difference` between predicted and actual row sums, and the size of its `terms`.

    `sums` has the row sums from which the next check can start.
    """

    difference: float
    terms: float
    sums: RowSums

    def exceeds_rounding(self, matrix: LocalMatrix, grid: Grid) -> bool:
        """Return whether rounding errors cannot explain the difference. Collective."""
        size, roundoff = matrix.plan.size, unit_roundoff(matrix.plan.dtype)
        allowed = _ROUNDING_FACTOR * (size + _SMALLEST_SIZE) * roundoff
        if grid.comm.bcast(self.difference <= allowed * self.terms < np.inf):
            return False
        # Large entries can cancel in the sums. Finding them takes another pass, so that comes last.
        terms = max(self.terms, largest_entry(matrix, grid))
        return not grid.comm.bcast(self.difference <= allowed * terms < np.inf)


def random_weights(count: int) -> Doubles:
    """Return weights of random sign with magnitudes from 1 to 2, exact in single precision."""
    draws = probe_vectors(count, 1)[:, 0]
    return (draws + np.sign(draws)).astype(np.float32).astype(np.float64)


def rhs_scales(matrix: LocalMatrix, grid: Grid) -> Doubles:
    """Return the powers of two that bring each carried right-hand side to about 1. Collective."""
    largest = np.zeros(matrix.plan.nrhs)
    if not grid.is_spare:
        largest[:] = abs(matrix.own_part_of_rhs()).max(axis=0)
    messages.reduce_to_all(grid.comm, largest, MPI.MAX)
    limits = np.finfo(matrix.plan.dtype)
    return np.clip(power_of_two_scales(largest), float(limits.tiny), float(limits.max) / 4)


def own_products(
    matrix: LocalMatrix, grid: Grid, blocks: Iterable[Block], weights: Doubles
) -> Doubles:
    """Return this rank's part of the sum of `block @ weights` over some blocks of the matrix.

    The parts have an entry for every row of the matrix, and add up over the ranks.
    """
    products = np.zeros(matrix.rows.length)
    if not grid.is_spare:
        negated = -weights[matrix.columns.owned(), None].astype(matrix.plan.dtype)
        own = np.zeros((matrix.rows.count, 1), matrix.plan.dtype)
        for global_rows, global_columns in blocks:
            rows, columns = matrix.rows.span(*global_rows), matrix.columns.span(*global_columns)
            subtract_product(own[rows], matrix.local[rows, columns], negated[columns])
        products[matrix.rows.owned()] = own[:, 0]
    return products


def largest(*vectors: Doubles) -> float:
    """Return the largest magnitude in some vectors, which is infinite if an entry is not finite."""
    found = np.max([abs(vector).max(initial=0) for vector in vectors])
    return float(found) if np.isfinite(found) else np.inf
