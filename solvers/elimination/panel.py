"""The factorisation of a panel in its process column, and its broadcast along the process rows."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from solvemeter.kernels import arrays
from solvemeter.kernels._panel import OFFER_HEADER, Pivoting
from solvemeter.kernels._rows import copy_block
from solvemeter.kernels.arrays import CACHE_LINE_BYTES, Bytes, Indices, Reals
from solvemeter.kernels.panels import PanelFactorer
from solvemeter.kernels.products import Multiplier
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix
from solvemeter.solvers.distribution.mpi import MPI


@dataclass(frozen=True)
class Panel:
    """A factored copy of the matrix columns from `start` up to `stop`, with their pivot rows.

    `pivot_rows` has the global index of each pivot's row. It and `factors` are views of `message`,
    so that one broadcast carries both.
    """

    start: int
    stop: int
    message: Bytes
    pivot_rows: Indices
    factors: Reals

    @property
    def width(self) -> int:
        return self.stop - self.start

    @property
    def lu11(self) -> Reals:
        """The panel's diagonal block, with L₁₁ below the diagonal and U₁₁ on and above it."""
        return self.factors[: self.width]

    @property
    def l21(self) -> Reals:
        """The rows of L₂₁ that this process row holds."""
        return self.factors[self.width :]


class Panels:
    """Two panel buffers that are used in turn, for look-ahead.

    While one panel updates the matrix, the next is factored and broadcast.
    """

    def __init__(self, matrix: LocalMatrix, multiplier: Multiplier) -> None:
        self._matrix = matrix
        plan, block = matrix.plan, matrix.plan.block
        height = block + matrix.rows.count
        capacity_bytes = _pivot_bytes(block) + height * block * plan.dtype.itemsize
        self._buffers = [arrays.allocate_bytes(capacity_bytes) for _ in range(2)]
        self._requests: list[list[MPI.Request]] = [[], []]
        self._factorer = PanelFactorer(height, plan.dtype, multiplier)
        self._pivot_candidates = matrix.rows.owned()[matrix.rows.span(0, plan.size)]

    def launch(self, grid: Grid, step: int) -> None:
        """Factor a step's panel in the process column that owns it, and start its broadcast.

        Every rank calls this, and the broadcast runs along each process row. It first waits for the
        last broadcast from the same buffer, which steps two apart share.
        """
        messages.complete(self._requests[step % 2])
        panel, columns = self._panel(step), self._matrix.columns
        if columns.owns(panel.start) and not grid.is_spare:
            self._factor(grid, panel)
        self._requests[step % 2] = messages.start_broadcast(
            grid.along_row, panel.message, columns.owner(panel.start)
        )

    def receive(self, grid: Grid, step: int) -> Panel:
        """Return a step's factored panel, waiting for its broadcast if necessary.

        Raises `MPI.Exception` if a pivot index points above the panel or past the last row, as
        after the death of a process.
        """
        panel = self._panel(step)
        # The root of the broadcast may read the panel while the broadcast is in progress.
        if grid.is_spare or not self._matrix.columns.owns(panel.start):
            messages.complete(self._requests[step % 2])
        # A death can leave garbage in the message. A swap with a finished row would then damage
        # data that no checkpoint restores.
        if panel.pivot_rows.min() < panel.start or panel.pivot_rows.max() >= self._matrix.plan.size:
            raise MPI.Exception(MPI.ERR_TRUNCATE)
        return panel

    def progress(self) -> None:
        for requests in self._requests:
            messages.progress(requests)

    def drain(self) -> None:
        for requests in self._requests:
            messages.complete(requests)

    def wipe(self) -> None:
        arrays.poison(*self._buffers, self._factorer.scratch)

    def _panel(self, step: int) -> Panel:
        """Return a `Panel` whose arrays are views of the buffer that a step uses."""
        matrix, dtype = self._matrix, self._matrix.plan.dtype
        start, stop = matrix.plan.panel_columns(step)
        width = stop - start
        height = width + matrix.rows.count - matrix.rows.before(stop)
        header_bytes = _pivot_bytes(width)
        message = self._buffers[step % 2][: header_bytes + height * width * dtype.itemsize]
        factors = message[header_bytes:].view(dtype).reshape(height, width)
        return Panel(start, stop, message, message[: 8 * width].view(np.int64), factors)

    def _factor(self, grid: Grid, panel: Panel) -> None:
        rows, comm, width = self._matrix.rows, grid.along_column, panel.width
        unfactored = self._matrix.local[:, self._matrix.columns.span(panel.start, panel.stop)]
        if rows.owns(panel.start):
            panel.lu11[:] = unfactored[rows.span(panel.start, panel.stop)]
        messages.broadcast(comm, panel.lu11, rows.owner(panel.start))
        copy_block(panel.l21, unfactored[rows.span(panel.stop)])

        below = self._pivot_candidates[rows.before(panel.stop) :]
        row_numbers = np.concatenate([np.arange(panel.start, panel.stop), below])
        offers = np.zeros((comm.size, OFFER_HEADER + width))
        exchange = partial(comm.Allgather, MPI.IN_PLACE, offers) if comm.size > 1 else None
        has_top = rows.owns(panel.start)

        def pivoting_of(strip: slice) -> Pivoting:
            candidates, pivots = row_numbers[strip.start :], panel.pivot_rows[strip]
            return Pivoting(candidates, pivots, exchange, offers, comm.rank, has_top)

        self._factorer.factor(panel.factors, slice(0, width), pivoting_of)


def _pivot_bytes(width: int) -> int:
    """Return the bytes of a panel message's pivot indices, rounded up to whole cache lines."""
    return -(-8 * width // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
