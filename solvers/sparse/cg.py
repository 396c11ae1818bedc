"""Conjugate gradients with a Jacobi preconditioner, as Hestenes and Stiefel gave the method.

With D the diagonal of A, the preconditioned residual is z = D⁻¹·r. It is never stored.
"""

from dataclasses import dataclass

import numpy as np

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.sparse.halo import Halo
from solvemeter.solvers.sparse.matrix import LINE, allocate_lines


@dataclass
class Scalars:
    """The numbers that an iteration carries to the next, which are the same on every rank."""

    step: int = 0
    rz: float = 0.0
    rr: float = 0.0


class Vectors:
    """A rank's parts of x, r and p, which are views of `storage`, and of the product q = A·p."""

    def __init__(self, rows: int) -> None:
        self.storage = allocate_lines(self.lines_for(rows))
        self.x, self.r, self.p = self.storage.reshape(3, self.storage.size // 3)[:, :rows]
        self.q = allocate_lines(self.lines_for(rows) // 3).reshape(-1)[:rows]

    @staticmethod
    def lines_for(rows: int) -> int:
        return 3 * -(-rows // LINE)


class Companion:
    """The code that runs beside the iteration, such as a protection. By default there is none."""

    def __init__(self, halo: Halo) -> None:
        self.halo = halo

    def multiply(self, p: Doubles, q: Doubles, step: int) -> float:
        """Set q = A·p, and return this rank's part of p·q."""
        return self.halo.multiply(p, q)

    def before_residual(self, alpha: float, step: int) -> None:
        """Handle the point at which an iteration has changed nothing but q."""

    def before_direction(self, alpha: float, beta: float, step: int) -> None:
        """Handle the point at which an iteration has changed r, but neither x nor p."""


def iterate(vectors: Vectors, scalars: Scalars, companion: Companion) -> bool:
    """Take one iteration, or return False if p·A·p is not positive and finite. Collective."""
    x, r, p, q = vectors.x, vectors.r, vectors.p, vectors.q
    add_up, kernels, step = companion.halo.add_up, companion.halo.matrix.kernels, scalars.step

    # q ← A·p, α = r·z / p·q
    (pq,) = add_up(companion.multiply(p, q, step))
    if not 0 < pq < np.inf:
        return False
    alpha = scalars.rz / pq
    companion.before_residual(alpha, step)

    # r ← r - α·q, β = r·z / the previous r·z
    rz, rr = add_up(*kernels.update_residual(alpha, q, r))
    beta = rz / scalars.rz
    companion.before_direction(alpha, beta, step)

    # x ← x + α·p, p ← z + β·p
    kernels.update_direction(alpha, beta, r, x, p)
    scalars.step, scalars.rz, scalars.rr = step + 1, rz, rr
    return True


def start_from_residual(vectors: Vectors, scalars: Scalars, halo: Halo) -> None:
    """Begin a new sequence of search directions with p = z, for the current r. Collective."""
    np.multiply(vectors.r, halo.matrix.inverse_diagonal, out=vectors.p)
    scalars.rz, scalars.rr = halo.add_up(vectors.r @ vectors.p, vectors.r @ vectors.r)


def solve_to(goal: float, limit: int, vectors: Vectors, companion: Companion) -> bool:
    """Iterate from the current x and r until ‖r‖₂ ≤ `goal`, for at most `limit` iterations.

    Returns whether the goal was reached. Collective.
    """
    scalars = Scalars()
    start_from_residual(vectors, scalars, companion.halo)
    while scalars.rr > goal**2 and scalars.step < limit and iterate(vectors, scalars, companion):
        pass
    return bool(scalars.rr <= goal**2)
