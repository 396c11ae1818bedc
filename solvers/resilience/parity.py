"""LU's protection: snapshots on the compute ranks, and their Reed-Solomon parity on the spares.

A checkpoint at column k, after one at column j, has two new segments on each rank:

    finished rows   [j:k, j:]   never change again, so only their parity is kept
    trailing        [k:, k:]    copied into one of two slots, while the other stays valid
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from solvemeter.errors import UnrecoverableError
from solvemeter.kernels._parity import FIELD_SIZE, STRIPE_BYTES, scale_stripes
from solvemeter.kernels.arrays import Bytes, Reals, allocate_bytes, poison
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.distribution.table import Ledger, Table
from solvemeter.solvers.resilience.protection import Protection, describe_ranks, first_survivor
from solvemeter.solvers.resilience.weights import parity_combinations

_CHUNK_BYTES = 256 * STRIPE_BYTES

Combinations = dict[int, list[int]]


@dataclass(frozen=True)
class _Checkpoint:
    ledger: Ledger
    boundaries: list[int]  # The first row of each finished segment, then of the trailing one.
    slot: int


class Parity(Protection):
    most_ranks = FIELD_SIZE

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        plan = table.plan
        spares = range(plan.compute_ranks, plan.ranks)
        self._encoding = parity_combinations(plan.compute_ranks, plan.tolerance, spares)
        self._slots = [allocate_bytes(self._segment_bytes(0, plan.size)) for _ in range(2)]
        self._chunk = allocate_bytes(_CHUNK_BYTES)
        self._finished_parity: dict[int, Bytes] = {}
        self._committed: _Checkpoint | None = None
        self._pending: _Checkpoint | None = None

    def encode(self, grid: Grid) -> None:
        self._committed = None
        self.checkpoint(grid, lambda: None)

    def checkpoint(self, grid: Grid, halfway: Callable[[], None]) -> None:
        plan, previous = self.table.plan, self._committed
        ledger = grid.comm.bcast(self.table.ledger)
        boundaries = previous.boundaries if previous else [0]
        slot = 1 - previous.slot if previous else 0
        start = plan.panel_columns(ledger.step)[0]
        if start > boundaries[-1]:
            self._code_finished(grid, boundaries[-1], start, self._slots[slot], self._encoding)
            boundaries = [*boundaries, start]

        snapshot = self._slots[slot][: self._segment_bytes(start, plan.size)]
        if not grid.is_spare:
            trailing = self._block(start, plan.size)
            _as_matrix(snapshot, trailing)[:] = trailing
            snapshot[trailing.nbytes :] = 0
        halfway()
        self._combine(grid, snapshot, self._encoding)
        self._pending = _Checkpoint(ledger, boundaries, slot)

    def commit(self) -> None:
        self._committed = self._pending

    def recover(self, grid: Grid, lost: Sequence[int]) -> None:
        plan = self.table.plan
        if len(lost) > plan.tolerance:
            raise UnrecoverableError(
                f"{describe_ranks(lost)} lost together, but the tolerance is {plan.tolerance}"
            )
        received = grid.comm.bcast(self._committed, first_survivor(grid, lost))
        self._committed = saved = received if grid.comm.rank in lost else self._committed
        assert saved
        combinations = parity_combinations(plan.compute_ranks, plan.tolerance, lost)
        for start, stop in pairwise(saved.boundaries):
            self._code_finished(grid, start, stop, self._slots[1 - saved.slot], combinations)

        start = saved.boundaries[-1]
        snapshot = self._slots[saved.slot][: self._segment_bytes(start, plan.size)]
        self._combine(grid, snapshot, combinations)
        if not grid.is_spare:
            trailing = self._block(start, plan.size)
            trailing[:] = _as_matrix(snapshot, trailing)
        self.table.ledger = copy.deepcopy(saved.ledger)

    def wipe(self) -> None:
        poison(*self._slots, self._chunk, *self._finished_parity.values())
        self._committed = self._pending = None

    def _code_finished(
        self, grid: Grid, start: int, stop: int, scratch: Bytes, combinations: Combinations
    ) -> None:
        """Compute a segment of finished rows, or its parity, on the ranks in `combinations`."""
        length, is_target = self._segment_bytes(start, stop), grid.comm.rank in combinations
        if grid.is_spare:
            if is_target:
                self._finished_parity[start] = np.empty(length, np.uint8)
            self._combine(grid, self._finished_parity[start], combinations)
            return
        block, packed = self._block(start, stop), scratch[:length]
        if not is_target:
            _as_matrix(packed, block)[:] = block
            packed[block.nbytes :] = 0
        self._combine(grid, packed, combinations)
        if is_target:
            block[:] = _as_matrix(packed, block)

    def _combine(self, grid: Grid, segment: Bytes, combinations: Combinations) -> None:
        """The segment of each rank in `combinations` ← Σ coefficients[rank]·(segment of rank)."""
        comm = grid.comm
        for start in range(0, len(segment), _CHUNK_BYTES):
            own = segment[start : start + _CHUNK_BYTES]
            term = self._chunk[: len(own)]
            for target, coefficients in combinations.items():
                if coefficients[comm.rank] == 1:
                    messages.reduce_to(comm, own, target, MPI.BXOR)
                    continue
                scale_stripes(term, own, coefficients[comm.rank])
                messages.reduce_to(comm, term, target, MPI.BXOR)
                if comm.rank == target:
                    own[:] = term

    def _block(self, start: int, stop: int) -> Reals:
        table = self.table
        return table.local[table.rows.span(start, stop), table.columns.span(start)]

    def _segment_bytes(self, start: int, stop: int) -> int:
        """The length of the longest rank's segment, in whole stripes."""
        plan = self.table.plan
        rows = (plan.axes(row, 0)[0].span(start, stop) for row in range(plan.grid[0]))
        columns = (plan.axes(0, column)[1].span(start) for column in range(plan.grid[1]))
        height, width = (max(span.stop - span.start for span in axis) for axis in (rows, columns))
        return -(-height * width * plan.dtype.itemsize // STRIPE_BYTES) * STRIPE_BYTES


def _as_matrix(packed: Bytes, like: Reals) -> Reals:
    return packed[: like.nbytes].view(like.dtype).reshape(like.shape)
