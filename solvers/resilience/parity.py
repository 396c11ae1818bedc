"""LU's protection: a snapshot on each compute rank, and their Reed-Solomon parity on the spares.

A checkpoint at column k, after one at column j, has these new segments on each rank:

    rows of U      [j:k, j:]   never change again, so only their parity is kept
    columns of L   [k:, j:k]   likewise, if the factors are kept
    trailing       [k:, k:]    copied into the snapshot

The new parity is computed from the matrix itself, and the spares hold it in addition to the old.
The snapshot is overwritten only when all ranks have agreed on the new parity, so there is one valid
checkpoint at all times.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from solvemeter.kernels.arrays import Reals, allocate, poison
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import FactorisationState, LocalMatrix
from solvemeter.solvers.resilience.erasure import Segment
from solvemeter.solvers.resilience.protection import Protection, first_survivor, require_covered

_Range = tuple[int, int | None]


@dataclass(frozen=True)
class _Checkpoint:
    state: FactorisationState
    #: The first column of each range of finished columns, and then of the trailing matrix.
    boundaries: list[int]
    finished: list[Segment]
    trailing: Segment


class Parity(Protection):
    """LU's protection by in-memory checkpoints, with Reed-Solomon parity on the spare ranks."""

    def __init__(self, matrix: LocalMatrix) -> None:
        super().__init__(matrix)
        self._spares = matrix.plan.tolerance
        self._snapshot: Reals | None = None
        self._committed: _Checkpoint | None = None
        self._pending: _Checkpoint | None = None

    @property
    def has_checkpoint(self) -> bool:
        return self._committed is not None

    def allocate(self) -> None:
        if self._snapshot is None:
            self._snapshot = allocate(self.matrix.local.size, self.matrix.plan.dtype)

    def encode(self, grid: Grid) -> None:
        self._committed = None
        self.checkpoint(grid, lambda: None)

    def checkpoint(self, grid: Grid, halfway: Callable[[], None]) -> None:
        previous, self._pending = self._committed, None
        state = grid.comm.bcast(self.matrix.state)
        boundaries, finished = (previous.boundaries, previous.finished) if previous else ([0], [])
        start = self.matrix.plan.panel_columns(state.step)[0]
        if start > boundaries[-1]:
            newly_finished = self._finished(boundaries[-1], start)
            for segment in newly_finished:
                segment.encode(grid.comm, self._spares)
            boundaries, finished = [*boundaries, start], finished + newly_finished
        halfway()
        trailing = self._trailing(start)
        trailing.encode(grid.comm, self._spares)
        self._pending = _Checkpoint(state, boundaries, finished, trailing)

    def commit(self) -> None:
        self._committed, self._pending = self._pending, None
        assert self._committed
        trailing = self._committed.trailing
        live, trailing.block = trailing.block, self._snapshot_like(trailing.block)
        trailing.block[:] = live

    def recover(self, grid: Grid, lost: Sequence[int]) -> None:
        require_covered(lost, self._spares)
        saved, self._pending = self._committed, None
        outline = saved and (saved.state, saved.boundaries)
        outline = grid.comm.bcast(outline, first_survivor(grid, lost))
        if grid.comm.rank in lost:
            self._committed = saved = self._to_be_restored(*outline)
        assert saved
        for segment in (*saved.finished, saved.trailing):
            segment.restore(grid.comm, self._spares, lost)
        self._trailing(saved.boundaries[-1]).block[:] = saved.trailing.block
        self.matrix.state = state = copy.deepcopy(saved.state)
        state.has_whole_factors &= self.matrix.plan.keeps_factors or state.step == 0

    def needed_data(self) -> list[Reals]:
        segments = (*self._committed.finished, self._committed.trailing) if self._committed else ()
        return [words for segment in segments for words in segment.parity_words()]

    def wipe(self) -> None:
        if self._snapshot is not None:
            poison(self._snapshot)
        self._committed = self._pending = None

    def _to_be_restored(self, state: FactorisationState, boundaries: list[int]) -> _Checkpoint:
        """Return a checkpoint with the given layout and no valid data, for a lost rank to fill.

        `boundaries` has the first column of each finished range, and then of the trailing matrix.
        """
        finished = [each for bounds in pairwise(boundaries) for each in self._finished(*bounds)]
        trailing = self._trailing(boundaries[-1])
        trailing.block = self._snapshot_like(trailing.block)
        return _Checkpoint(state, boundaries, finished, trailing)

    def _snapshot_like(self, block: Reals) -> Reals:
        self.allocate()
        assert self._snapshot is not None
        return self._snapshot[: block.size].reshape(block.shape)

    def _finished(self, start: int, stop: int) -> list[Segment]:
        """Return the parts of the matrix that are final once columns `start:stop` are eliminated.

        The first segment is of U: the global rows `start:stop`, from column `start` on, with the
        whole diagonal block. If L is kept, a second has the columns `start:stop` below that block.
        """
        u, lower = self._segment((start, stop), (start, None)), ((stop, None), (start, stop))
        return [u, self._segment(*lower)] if self.matrix.plan.keeps_factors else [u]

    def _trailing(self, start: int) -> Segment:
        return self._segment((start, None), (start, None))

    def _segment(self, rows: _Range, columns: _Range) -> Segment:
        matrix, plan = self.matrix, self.matrix.plan
        row_spans = (plan.axes(row, 0)[0].span(*rows) for row in range(plan.grid[0]))
        column_spans = (plan.axes(0, column)[1].span(*columns) for column in range(plan.grid[1]))
        height, width = (
            max(s.stop - s.start for s in spans) for spans in (row_spans, column_spans)
        )
        block = matrix.local[matrix.rows.span(*rows), matrix.columns.span(*columns)]
        return Segment((height, width), block)
