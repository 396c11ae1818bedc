"""IMe's protection: each spare rank holds a weighted sum of its process row.

Every step is a row operation, so a spare keeps its sum true by taking the steps like any rank.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from solvemeter.errors import UnrecoverableError
from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.table import Table, strips
from solvemeter.solvers.resilience.protection import Protection, describe_ranks, first_survivor
from solvemeter.solvers.resilience.weights import checksum_combinations, checksum_weights


class Checksums(Protection):
    needs_lockstep = True

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._spares, self._width = table.plan.tolerance, table.plan.grid[1]
        self._weights = checksum_weights(self._spares, self._width)

    def encode(self, grid: Grid) -> None:
        self._encode(grid, range(self._spares))

    def recover(self, grid: Grid, lost: Sequence[int]) -> None:
        table = self.table
        positions = [position for rank in lost if (position := table.plan.position(rank))]
        row, losses = Counter(row for row, _ in positions).most_common(1)[0]
        if losses > self._spares:
            raise UnrecoverableError(
                f"{describe_ranks(lost)} lost, {losses} of them in process row {row}, "
                f"but the tolerance is {self._spares} in each row"
            )
        table.ledger = grid.comm.bcast(table.ledger, first_survivor(grid, lost))

        lost_here = [column for row, column in positions if row == table.rows.process]
        combinations = checksum_combinations(self._weights, lost_here)
        for member, coefficients in combinations.items():
            self._combine(grid, member, coefficients)
        if combinations and len(lost_here) < self._spares:
            # Left alone, the sums would disagree with the rebuilt ranks by an amplified rounding
            # error, which the next recovery would amplify again.
            self._encode(grid, range(self._spares))
        else:
            self._encode(grid, [m - self._width for m in lost_here if m >= self._width])

    def _encode(self, grid: Grid, spares: Sequence[int]) -> None:
        for spare in spares:
            coefficients = np.pad(self._weights[spare], (0, self._spares))
            self._combine(grid, self._width + spare, coefficients)

    def _combine(self, grid: Grid, target: int, coefficients: Doubles) -> None:
        """The live rows of member `target` ← Σ coefficients[member]·(live rows of member)."""
        plan, comm = self.table.plan, grid.along_row
        live = self.table.unpivoted_rows()
        own_length, full_length = live.shape[1], plan.axes(0, 0)[1].count
        weight = plan.dtype.type(coefficients[comm.rank])
        cuts = strips(len(live), full_length)
        buffer = np.zeros((cuts[0].stop if cuts else 0, full_length), plan.dtype)
        for strip in cuts:
            term = buffer[: strip.stop - strip.start]
            # A lost rank holds NaN, which a weight of zero would not remove.
            if weight:
                np.multiply(live[strip], weight, out=term[:, :own_length])
            elif comm.rank == target:
                term[:] = 0
            messages.reduce_to(comm, term, target)
            if comm.rank == target:
                live[strip] = term[:, :own_length]
