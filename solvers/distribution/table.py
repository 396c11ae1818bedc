"""The state of an elimination on one rank."""

import math
from dataclasses import dataclass

import numpy as np

from solvemeter.kernels.arrays import Doubles, Indices, Reals, allocate_matrix, poison
from solvemeter.solvers.distribution.plan import Plan

_STRIP_ELEMENTS = 2**18


@dataclass
class Ledger:
    """The small part of the state, the same on every rank."""

    row_order: Indices
    unknown_scales: Doubles
    step: int = 0
    smallest_pivot: float = math.inf
    largest_pivot: float = 0.0
    system_fingerprint: str = ""  # Known only where checkpoints go to disk.

    @classmethod
    def blank(cls, size: int) -> "Ledger":
        return cls(np.arange(size, dtype=np.int64), np.ones(size))

    def record_step(self, first_row: int, pivot_rows: Indices, pivots: Reals) -> None:
        order = self.row_order
        for row, pivot_row in enumerate(pivot_rows.tolist(), first_row):
            order[row], order[pivot_row] = order[pivot_row], order[row]
        self.smallest_pivot = min(self.smallest_pivot, float(abs(pivots).min()))
        self.largest_pivot = max(self.largest_pivot, float(abs(pivots).max()))
        self.step += 1

    def wipe(self) -> None:
        poison(self.row_order, self.unknown_scales)
        self.step, self.smallest_pivot, self.largest_pivot = -1, math.nan, math.nan


class Table:
    """A rank's share of the block-cyclic matrix, stored by rows so that a swap is a plain copy."""

    def __init__(self, plan: Plan, position: tuple[int, int] | None) -> None:
        self.plan = plan
        self.rows, self.columns = plan.axes(*position or (0, 0))
        shape = (self.rows.count, self.columns.count) if position else (0, 0)
        self.local = allocate_matrix(*shape, plan.dtype)
        self.ledger = Ledger.blank(plan.size)

    def unpivoted_rows(self) -> Reals:
        return self.local[self.rows.span(self.plan.panel_columns(self.ledger.step)[0])]

    def wipe(self) -> None:
        poison(self.local)
        self.ledger.wipe()


def strips(rows: int, row_length: int) -> list[slice]:
    """Cut rows into strips of a few megabytes, to bound temporaries and stay in cache."""
    height = max(1, _STRIP_ELEMENTS // max(1, row_length))
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]
