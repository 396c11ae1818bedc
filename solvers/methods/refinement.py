"""Mixed-precision refinement, which gets a double-precision x from single-precision factors.

`Refinement` tries plain iterative refinement first, and then GMRES.

Every rank holds all vectors. Rank 0 takes the decisions, since different CPUs round differently.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.verification.residuals import DOUBLE_ROUNDOFF

#: Above this condition number, refinement cannot tell a matrix from a singular one.
MAX_REFINED_CONDITION = 1e12
_MIN_GAIN = 10  # Refinement has stalled if a step reduces the error by a smaller factor.
_GMRES_RESTART = 20
_GMRES_MAX_RHS = 32  # Each right-hand side takes up to 40 vectors on every rank.


@dataclass
class Refinement:
    """Iterative refinement of the scaled system's x, with GMRES if plain refinement stalls.

    `multiply` returns A·x. `solve` approximates A⁻¹·b, and its second argument says whether to
    compute in double precision. `steps` counts the calls of `solve` after the first.
    `equation_norms` are the 1-norms of the scaled equations in the original unknowns, whose scales
    are `unknown_scales`. `scaled_norms` are those in the scaled unknowns, or None if all unknowns
    have about the same scale.
    """

    multiply: Callable[[Doubles], Doubles]
    solve: Callable[[Doubles, bool], Doubles]
    unknown_scales: Doubles
    equation_norms: Doubles
    scaled_norms: Doubles | None
    comm: Comm
    roundoff: float = DOUBLE_ROUNDOFF
    max_steps: int = 60
    steps: int = 0

    def run(
        self, b: Doubles, inspect_first: Callable[[float], None] | None = None
    ) -> Doubles | None:
        """Solve for `b` to a backward error of √n·ε, or return None if refinement cannot reach it.

        LAPACK's DSGESV has the same goal, with ε the `roundoff`. Here the goal is at least 4ε, and
        an x within twice the goal is accepted. `inspect_first` is called with the backward error of
        the first x, before any refinement. Collective.
        """
        goal = max(4, len(b) ** 0.5) * self.roundoff
        x = self.solve(b, False)
        residual, error = self._residual(b, x)
        if inspect_first:
            inspect_first(error)
        uses_gmres = False
        while goal < error < np.inf and self.steps < self.max_steps:
            if uses_gmres:
                new_x = x + self._gmres(residual, goal / error / 4)
            else:
                new_x = x + self._step(residual)
            new_residual, new_error = self._residual(b, new_x)
            has_stalled = not new_error < error / _MIN_GAIN
            if new_error < error:
                x, residual, error = new_x, new_residual, new_error
            if has_stalled and (uses_gmres or error <= 2 * goal or b.shape[1] > _GMRES_MAX_RHS):
                break
            uses_gmres |= has_stalled
        # The residual's own rounding may keep the error just above the goal.
        return x if error <= 2 * goal else None

    def _step(self, residual: Doubles, in_double: bool = False) -> Doubles:
        self.steps += 1
        return self.solve(residual, in_double)

    def _residual(self, b: Doubles, x: Doubles) -> tuple[Doubles, float]:
        """Return b - A·x and the largest backward error of any equation.

        An equation's error is |residual| / (‖row of A‖₁·‖x‖∞ + |b|), and the largest is taken over
        all right-hand sides too. With `scaled_norms`, the product of norms in the scaled unknowns
        is used where it is smaller. The error is infinite instead of NaN, and bounds the
        normwise backward error that the verification reports. Collective.
        """
        residual = b - self.multiply(x)
        x_norms = abs(x * self.unknown_scales[:, None]).max(axis=0)
        sizes = np.outer(self.equation_norms, x_norms)
        if self.scaled_norms is not None:
            # Otherwise one large unknown would excuse large errors in all the small ones.
            sizes = np.minimum(sizes, np.outer(self.scaled_norms, abs(x).max(axis=0)))
        errors = np.where(residual == 0, 0, abs(residual) / (sizes + abs(b)))
        return residual, self.comm.bcast(
            float(np.nan_to_num(errors.max(), nan=np.inf, posinf=np.inf))
        )

    def _gmres(self, residual: Doubles, reduction: float) -> Doubles:
        """Return a correction to x from one cycle of right-preconditioned GMRES on all columns.

        The cycle stops early once the residual has shrunk to the fraction `reduction`. The factors
        are applied in double precision, because single-precision rounding would hide the directions
        that are left to find.
        """
        columns, scales = residual.shape[1], abs(residual).max(axis=0)
        vector, norms = _normalised(residual / np.where(scales, scales, 1))
        basis, directions = [vector], []
        hessenberg = np.zeros((columns, _GMRES_RESTART + 1, _GMRES_RESTART))
        correction = np.zeros(residual.shape)
        for j in range(min(_GMRES_RESTART, self.max_steps - self.steps)):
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
    """Return the y that minimises ‖H·y - e₁‖ for each Hessenberg matrix H, and each minimum."""
    weights = np.asarray(np.linalg.pinv(hessenbergs)[:, :, 0], np.float64)
    misses = np.einsum("cij,cj->ci", hessenbergs, weights)
    misses[:, 0] -= 1
    return weights, np.linalg.norm(misses, axis=1)
