"""Products of a block of factors with vectors, in the vectors' precision.

The state of an elimination on one rank.
"""

import math
from dataclasses import dataclass

import numpy as np

from solvemeter.kernels import _dense
from solvemeter.kernels.arrays import Doubles, Indices, Reals, allocate_matrix, poison
from solvemeter.solvers.distribution.plan import Plan

_STRIP_ELEMENTS = 2**18


@dataclass
class Ledger:
    """The small part of the state, the same on every rank.

    The table holds diag(`equation_scales`)·A·diag(`unknown_scales`). IMe has caught up the columns
    before `window`.
    """

    row_order: Indices
    pivot_rows: Indices
    unknown_scales: Doubles
    equation_scales: Doubles
    equation_norms: Doubles  # Of the scaled equations, in the original unknowns; NaN if not needed.
    step: int = 0
    window: int = 0
    smallest_pivot: float = math.inf
    largest_pivot: float = 0.0
    refinement_steps: int = 0  # Spent in vain, before a mixed solve fell back on this table.
    has_whole_factors: bool = True  # False after a checkpoint that left out finished factors.
    system_fingerprint: str = ""  # Known only where checkpoints go to disk.

    @classmethod
    def blank(cls, size: int, system_fingerprint: str = "") -> "Ledger":
        rows, scales = np.arange(size, dtype=np.int64), np.ones(size)
        vectors = rows, rows.copy(), scales, scales.copy(), np.full(size, np.nan)
        return cls(*vectors, system_fingerprint=system_fingerprint)

    def before_elimination(self) -> "Ledger":
        """For another table of the same scaled system."""
        ledger = Ledger.blank(len(self.row_order), self.system_fingerprint)
        ledger.unknown_scales[:] = self.unknown_scales
        ledger.equation_scales[:] = self.equation_scales
        ledger.equation_norms[:] = self.equation_norms
        return ledger

    def record_step(self, first_row: int, pivot_rows: Indices, pivots: Reals) -> None:
        self.pivot_rows[first_row : first_row + len(pivot_rows)] = pivot_rows
        order = self.row_order
        for row, pivot_row in enumerate(pivot_rows.tolist(), first_row):
            order[row], order[pivot_row] = order[pivot_row], order[row]
        self.smallest_pivot = min(self.smallest_pivot, float(abs(pivots).min()))
        self.largest_pivot = max(self.largest_pivot, float(abs(pivots).max()))
        self.step += 1

    def wipe(self) -> None:
        poison(self.row_order, self.pivot_rows)
        poison(self.unknown_scales, self.equation_scales, self.equation_norms)
        self.step = self.window = self.refinement_steps = -1
        self.smallest_pivot = self.largest_pivot = math.nan


class Table:
    """A rank's share of the block-cyclic matrix, stored by rows so that a swap is a plain copy.

    Without a `position` it is empty. It lives in `local`, if that is given.
    """

    def __init__(
        self, plan: Plan, position: tuple[int, int] | None, local: Reals | None = None
    ) -> None:
        self.plan = plan
        self.rows, self.columns = plan.axes(*position or (0, 0))
        shape = (self.rows.count, self.columns.count) if position else (0, 0)
        self.local = allocate_matrix(*shape, plan.dtype) if local is None else local
        self.ledger = Ledger.blank(plan.size)
        self.equations, self.unknowns = self.rows, self.columns
        if plan.is_transposed:
            self.equations, self.unknowns = self.columns, self.rows

    @property
    def augmented(self) -> Reals:
        """The share of [A | b], however the table is turned."""
        return self.local.T if self.plan.is_transposed else self.local

    @property
    def square(self) -> Reals:
        """`local` without the right-hand sides."""
        return self.local[self.rows.span(0, self.plan.size), self.columns.span(0, self.plan.size)]

    def own_unknowns(self) -> Indices:
        return self.unknowns.owned()[self.unknowns.span(0, self.plan.size)]

    def own_part_of_rhs(self) -> Reals:
        """What stands where b was loaded, as a whole array that is zero outside this share."""
        plan, carried = self.plan, self.unknowns.span(self.plan.size)
        part = np.zeros((plan.size, plan.nrhs), plan.dtype)
        places = np.ix_(self.equations.owned(), self.unknowns.owned()[carried] - plan.size)
        part[places] = self.augmented[:, carried]
        return part

    def diagonal_block(self, start: int, stop: int) -> Reals | None:
        """None on the ranks that do not hold it."""
        if self.rows.owns(start) and self.columns.owns(start):
            return self.local[self.rows.span(start, stop), self.columns.span(start, stop)]
        return None

    def wipe(self) -> None:
        poison(self.local)
        self.ledger.wipe()


def strips(rows: int, row_length: int) -> list[slice]:
    """Cut rows into strips of a few megabytes, to bound temporaries and stay in cache."""
    height = max(1, _STRIP_ELEMENTS // max(1, row_length))
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def subtract_product(c: Reals, factors: Reals, b: Reals) -> None:
    """c -= factors·b. Narrower factors are widened a strip at a time, as they lie in memory."""
    if factors.dtype == c.dtype:
        _dense.subtract_product(c, factors, b)
    elif factors.strides[1] == factors.itemsize:
        for rows in strips(*factors.shape):
            _dense.subtract_product(c[rows], factors[rows].astype(c.dtype), b)
    else:
        for columns in strips(*factors.T.shape):
            _dense.subtract_product(c, factors[:, columns].astype(c.dtype), b[columns])
