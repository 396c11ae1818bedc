"""IMe's protection, in which each spare rank holds a weighted sum of its process row.

Every step is a row operation, so a spare keeps its sum valid by taking the steps like any rank.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from solvemeter.errors import UnrecoverableError
from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix, strips
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.resilience.protection import Protection, describe_ranks, first_survivor
from solvemeter.solvers.resilience.weights import checksum_combinations, checksum_weights

_RENEWAL_PARTS = 16


class Checksums(Protection):
    """IMe's protection by weighted sums of each process row's local matrices, on spare ranks."""

    needs_lockstep = True

    def __init__(self, matrix: LocalMatrix) -> None:
        super().__init__(matrix)
        self._spares, self._width = matrix.plan.tolerance, matrix.plan.grid[1]
        self._weights = checksum_weights(self._spares, self._width)
        self._full_length = matrix.plan.axes(0, 0)[1].count

    def protected_group(self, grid: Grid, ranks: Sequence[int]) -> tuple[Comm, list[int]]:
        positions = filter(None, map(self.matrix.plan.position, ranks))
        own_row = self.matrix.rows.process
        return grid.along_row, [column for row, column in positions if row == own_row]

    def encode(self, grid: Grid) -> None:
        self._encode(grid, range(self._spares), self.matrix.local, self.matrix.local)

    def recover(self, grid: Grid, lost: Sequence[int]) -> None:
        matrix = self.matrix
        positions = [position for rank in lost if (position := matrix.plan.position(rank))]
        row, losses = Counter(row for row, _ in positions).most_common(1)[0]
        if losses > self._spares:
            raise UnrecoverableError(
                f"{describe_ranks(lost)} lost, {losses} of them in process row {row}, "
                f"but the tolerance is {self._spares} in each row"
            )
        state = grid.comm.bcast(matrix.state, first_survivor(grid, lost))
        if grid.comm.rank in lost:
            matrix.state = state

        _, lost_here = self.protected_group(grid, lost)
        local = matrix.local
        for member, coefficients in checksum_combinations(self._weights, lost_here).items():
            _combine(grid.along_row, member, coefficients, local, local, self._full_length)
        self._encode(grid, [m - self._width for m in lost_here if m >= self._width], local, local)

    def renew(self, grid: Grid, lost: Sequence[int], confirm: Callable[[], None]) -> None:
        """Recompute the checksums of the process rows in which a recovery left them stale.

        Those are the rows that lost a compute rank, but fewer ranks than they have spares. Their
        surviving checksums disagree with the rebuilt ranks by an amplified rounding error, which
        the next recovery would amplify again. The checksums stay usable throughout, since each part
        of a new sum waits in a buffer until `confirm` has returned, which means that all ranks have
        finished that part. Collective.
        """
        stale_rows = self._rows_with_stale_sums(lost)
        if not stale_rows:
            return
        is_stale = self.matrix.rows.process in stale_rows
        for part in np.array_split(self.matrix.local, _RENEWAL_PARTS):
            renewed = np.empty_like(part) if is_stale and grid.is_spare else part
            if is_stale:
                self._encode(grid, range(self._spares), part, renewed)
            confirm()
            if renewed is not part:
                part[:] = renewed

    def _rows_with_stale_sums(self, lost: Sequence[int]) -> set[int]:
        """Return the process rows that lost a compute rank, but fewer ranks than their spares."""
        positions = [position for rank in lost if (position := self.matrix.plan.position(rank))]
        losses = Counter(row for row, _ in positions)
        return {
            row for row, column in positions if column < self._width and losses[row] < self._spares
        }

    def _encode(self, grid: Grid, spares: Sequence[int], rows: Reals, result: Reals) -> None:
        for spare in spares:
            coefficients = np.pad(self._weights[spare], (0, self._spares))
            target = self._width + spare
            _combine(grid.along_row, target, coefficients, rows, result, self._full_length)


def _combine(
    comm: Comm, target: int, coefficients: Doubles, rows: Reals, result: Reals, full_length: int
) -> None:
    """Reduce the sum of `coefficients[rank] * rows` over `comm` into `result` on rank `target`.

    Rows that are shorter than `full_length` count as padded with zeros.
    """
    own_length, weight = rows.shape[1], rows.dtype.type(coefficients[comm.rank])
    cuts = strips(len(rows), full_length)
    buffer = np.zeros((cuts[0].stop if cuts else 0, full_length), rows.dtype)
    for strip in cuts:
        term = buffer[: strip.stop - strip.start]
        # A lost rank holds NaN, which a weight of zero would not remove.
        if weight:
            np.multiply(rows[strip], weight, out=term[:, :own_length])
        elif comm.rank == target:
            term[:] = 0
        messages.reduce_to(comm, term, target)
        if comm.rank == target:
            result[strip] = term[:, :own_length]
