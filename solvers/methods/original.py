"""The double-precision table that a mixed solve keeps for its residuals."""

from collections.abc import Sequence

import numpy as np

from solvemeter.kernels._dense import subtract_product
from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.table import Table
from solvemeter.solvers.resilience.erasure import Segment
from solvemeter.solvers.resilience.protection import Protection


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
