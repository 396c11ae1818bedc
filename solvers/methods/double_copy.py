"""The double-precision copy of the matrix that a mixed solve keeps."""

from collections.abc import Sequence

import numpy as np

from solvemeter.kernels._dense import subtract_product
from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix
from solvemeter.solvers.resilience.erasure import Segment
from solvemeter.solvers.resilience.protection import Protection


class DoublePrecisionCopy:
    """The double-precision [A | b] that a mixed solve keeps for its residuals and its fallback.

    The copy never changes after scaling, so one exact parity protects it. That parity is on the
    spare ranks of the single-precision matrix.
    """

    def __init__(self, matrix: LocalMatrix) -> None:
        self.matrix = matrix
        rows, columns = matrix.plan.axes(0, 0)
        self._segment = Segment((rows.count, columns.count), matrix.local)

    def round_into(self, single: LocalMatrix, grid: Grid) -> None:
        """Copy A and its scaling into `single`, rounding the entries to single precision."""
        if not grid.is_spare:
            single.local[:] = self.matrix.square
        single.state = self.matrix.state.before_elimination()

    def encode(self, grid: Grid, protection: Protection) -> None:
        """Compute the double-precision matrix's parity on the spare ranks. Collective."""
        comm, _ = protection.protected_group(grid, ())
        self._segment.encode(comm, self.matrix.plan.tolerance)

    def recover(self, grid: Grid, protection: Protection, lost: Sequence[int]) -> None:
        """Restore lost ranks' parts of the double-precision matrix or its parity. Collective."""
        comm, lost_here = protection.protected_group(grid, lost)
        self._segment.restore(comm, self.matrix.plan.tolerance, lost_here)

    def wipe(self) -> None:
        self.matrix.wipe()
        self._segment.wipe()

    def rhs(self, grid: Grid) -> Doubles:
        """Return the scaled right-hand sides that were loaded with the matrix, on every rank.

        Collective.
        """
        b = np.zeros((self.matrix.plan.size, self.matrix.plan.nrhs))
        if not grid.is_spare:
            b += self.matrix.own_part_of_rhs()
        messages.reduce_to_all(grid.comm, b)
        return b

    def multiply(self, grid: Grid, x: Doubles) -> Doubles:
        """Return A·x for the scaled double-precision matrix, on every rank. Collective."""
        matrix, product = self.matrix, np.zeros(x.shape)
        if not grid.is_spare:
            own_x = x[matrix.own_unknowns()]
            negated = np.zeros((matrix.equations.count, x.shape[1]))
            subtract_product(negated, matrix.augmented[:, : len(own_x)], own_x)
            product[matrix.equations.owned()] = -negated
        messages.reduce_to_all(grid.comm, product)
        return product
