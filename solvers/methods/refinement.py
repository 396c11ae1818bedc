"""The double-precision table that a mixed solve keeps for its residuals.

A double-precision x from single-precision factors: plain refinement first, and then GMRES.

Every rank holds all vectors. Rank 0 takes the decisions, since unlike CPUs round differently.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from solvemeter.kernels._dense import subtract_product
from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import Ledger, Table
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.resilience.erasure import Segment
from solvemeter.solvers.resilience.protection import Protection
from solvemeter.solvers.verification.residuals import DOUBLE_ROUNDOFF

#: A refined x cannot tell a larger condition number than this from a singular matrix.
MOST_REFINED_CONDITION = 1e12
_LEAST_GAIN = 10  # A correction that does not cut the error so many times has stalled.
_MOST_STEPS = 60
_GMRES_RESTART = 20
_GMRES_MOST_RHS = 32  # Each takes up to 40 vectors on every rank.


@dataclass
class Refinement:
    """For the scaled system of `ledger`: `multiply` is A·x, and `solve` is nearly A⁻¹·b.

    `solve` takes whether to compute in double precision. `steps` counts the calls of `solve`
    after the first. `scaled_norms` are the equations' norms in the scaled unknowns; they are None
    where all unknowns have about the same scale.
    """

    multiply: Callable[[Doubles], Doubles]
    solve: Callable[[Doubles, bool], Doubles]
    ledger: Ledger
    scaled_norms: Doubles | None
    comm: Comm
    steps: int = 0

    def run(self, b: Doubles) -> Doubles | None:
        """x with a backward error of √n·ε, as in LAPACK's DSGESV; None if that is out of reach."""
        goal = max(4, len(b) ** 0.5) * DOUBLE_ROUNDOFF
        x = self.solve(b, False)
        residual, error = self._residual(b, x)
        uses_gmres = False
        while goal < error < np.inf and self.steps < _MOST_STEPS:
            if uses_gmres:
                new_x = x + self._gmres(residual, goal / error / 4)
            else:
                new_x = x + self._step(residual)
            new_residual, new_error = self._residual(b, new_x)
            has_stalled = not new_error < error / _LEAST_GAIN
            if new_error < error:
                x, residual, error = new_x, new_residual, new_error
            if has_stalled and (uses_gmres or error <= 2 * goal or b.shape[1] > _GMRES_MOST_RHS):
                break
            uses_gmres |= has_stalled
        # The residual's own rounding may keep it just above the goal.
        return x if error <= 2 * goal else None

    def _step(self, residual: Doubles, in_double: bool = False) -> Doubles:
        self.steps += 1
        return self.solve(residual, in_double)

    def _residual(self, b: Doubles, x: Doubles) -> tuple[Doubles, float]:
        """b - A·x, and the worst backward error of an equation, which bounds the verdict's."""
        residual = b - self.multiply(x)
        x_norms = abs(x * self.ledger.unknown_scales[:, None]).max(axis=0)
        sizes = np.outer(self.ledger.equation_norms, x_norms)
        if self.scaled_norms is not None:
            # Otherwise one large unknown would excuse large errors in all the small ones.
            sizes = np.minimum(sizes, np.outer(self.scaled_norms, abs(x).max(axis=0)))
        errors = np.where(residual == 0, 0, abs(residual) / (sizes + abs(b)))
        return residual, self.comm.bcast(
            float(np.nan_to_num(errors.max(), nan=np.inf, posinf=np.inf))
        )

    def _gmres(self, residual: Doubles, reduction: float) -> Doubles:
        """One cycle, for all columns at once, preconditioned from the right.

        The factors are applied in double precision: their own rounding would drown the directions
        that are left to find.
        """
        columns, scales = residual.shape[1], abs(residual).max(axis=0)
        vector, norms = _normalised(residual / np.where(scales, scales, 1))
        basis, directions = [vector], []
        hessenberg = np.zeros((columns, _GMRES_RESTART + 1, _GMRES_RESTART))
        correction = np.zeros(residual.shape)
        for j in range(min(_GMRES_RESTART, _MOST_STEPS - self.steps)):
            directions.append(self._step(basis[j], in_double=True))
            vector = self.multiply(directions[j])
            for i, earlier in enumerate(basis):
                hessenberg[:, i, j] = (earlier * vector).sum(axis=0)
                vector -= earlier * hessenberg[:, i, j]
            vector, hessenberg[:, j + 1, j] = _normalised(vector)
            basis.append(vector)
            if not self.comm.bcast(np.isfinite(hessenberg).all()):
                break
            weights, left = _least_squares(hessenberg[:, : j + 2, : j + 1])
            correction = np.einsum("jnc,cj->nc", directions, weights) * norms * scales
            if self.comm.bcast((left[norms > 0] <= reduction).all()):
                break
        correction = np.ascontiguousarray(correction)
        messages.broadcast(self.comm, correction, 0)
        return correction


def _normalised(vectors: Doubles) -> tuple[Doubles, Doubles]:
    norms = np.linalg.norm(vectors, axis=0)
    return vectors / np.where(norms, norms, 1), norms


def _least_squares(hessenbergs: Doubles) -> tuple[Doubles, Doubles]:
    """For each H, the y that minimises ‖H·y - e₁‖, and that minimum."""
    weights = np.asarray(np.linalg.pinv(hessenbergs)[:, :, 0], np.float64)
    misses = np.einsum("cij,cj->ci", hessenbergs, weights)
    misses[:, 0] -= 1
    return weights, np.linalg.norm(misses, axis=1)


class Original:
    """It never changes, so one exact parity protects it, on the spares of the other table."""

    def __init__(self, table: Table) -> None:
        self.table = table
        rows, columns = table.plan.axes(0, 0)
        self._segment = Segment((rows.count, columns.count), table.local)

    def round_into(self, single: Table, grid: Grid) -> None:
        if not grid.is_spare:
            single.local[:] = self.table.square
        single.ledger = self.table.ledger.before_elimination()

    def encode(self, grid: Grid, protection: Protection) -> None:
        comm, _ = protection.group(grid, ())
        self._segment.encode(comm, self.table.plan.tolerance)

    def recover(self, grid: Grid, protection: Protection, lost: Sequence[int]) -> None:
        comm, lost_here = protection.group(grid, lost)
        self._segment.restore(comm, self.table.plan.tolerance, lost_here)

    def wipe(self) -> None:
        self.table.wipe()
        self._segment.wipe()

    def rhs(self, grid: Grid) -> Doubles:
        """The b that was loaded with it, on every rank."""
        b = np.zeros((self.table.plan.size, self.table.plan.nrhs))
        if not grid.is_spare:
            b += self.table.own_part_of_rhs()
        messages.reduce_to_all(grid.comm, b)
        return b

    def multiply(self, grid: Grid, x: Doubles) -> Doubles:
        """A·x, on every rank."""
        table, product = self.table, np.zeros(x.shape)
        if not grid.is_spare:
            own_x = x[table.own_unknowns()]
            negated = np.zeros((table.equations.count, x.shape[1]))
            subtract_product(negated, table.augmented[:, : len(own_x)], own_x)
            product[table.equations.owned()] = -negated
        messages.reduce_to_all(grid.comm, product)
        return product
