"""The data that one rank holds during an elimination: its local matrix, pivots and scaling.

The module also has the helpers that apply the factors to vectors, and that cut a matrix in strips.
"""

import math
from dataclasses import dataclass

import numpy as np

from solvemeter.kernels import _dense
from solvemeter.kernels.arrays import Doubles, Indices, Reals, allocate_matrix, poison
from solvemeter.solvers.distribution.dense_plan import DensePlan

_STRIP_ELEMENTS = 2**18


@dataclass
class FactorisationState:
    """The pivots, scaling and progress of a factorisation, which are the same on every rank.

    The matrix that is factored is diag(`equation_scales`)·A·diag(`unknown_scales`).
    """

    #: The original index of each row, after the interchanges so far.
    row_order: Indices
    #: The row with which each finished row was swapped, like LAPACK's IPIV but counted from 0.
    pivot_rows: Indices
    unknown_scales: Doubles
    equation_scales: Doubles
    #: The 1-norm of each scaled equation, in the original unknowns. It is NaN unless it is needed.
    equation_norms: Doubles
    #: The number of steps that are complete.
    step: int = 0
    #: IMe has caught up the columns before this one.
    window: int = 0
    smallest_pivot: float = math.inf
    largest_pivot: float = 0.0
    #: The refinement steps that a mixed solve spent before it fell back on this factorisation.
    refinement_steps: int = 0
    #: False if the solve returned to a checkpoint that lacks some of the finished factors.
    has_whole_factors: bool = True
    #: The text that identifies the system. It is empty unless checkpoints go to disk.
    system_fingerprint: str = ""

    @classmethod
    def initial(cls, size: int, system_fingerprint: str = "") -> "FactorisationState":
        """Return the state before the first step, with no row interchanges and no scaling."""
        rows, scales = np.arange(size, dtype=np.int64), np.ones(size)
        vectors = rows, rows.copy(), scales, scales.copy(), np.full(size, np.nan)
        return cls(*vectors, system_fingerprint=system_fingerprint)

    def before_elimination(self) -> "FactorisationState":
        """Return a new state with the same scaling and no steps, for factoring the system again."""
        state = FactorisationState.initial(len(self.row_order), self.system_fingerprint)
        state.unknown_scales[:] = self.unknown_scales
        state.equation_scales[:] = self.equation_scales
        state.equation_norms[:] = self.equation_norms
        return state

    def wipe(self) -> None:
        """Overwrite the state with invalid values, to simulate the loss of this rank."""
        poison(self.row_order, self.pivot_rows)
        poison(self.unknown_scales, self.equation_scales, self.equation_norms)
        self.step = self.window = self.refinement_steps = -1
        self.smallest_pivot = self.largest_pivot = math.nan


class LocalMatrix:
    """A rank's part of the block-cyclic matrix [A | b], or of its transpose.

    The entries are in `local`, stored by rows so that a row swap is a plain copy. That array is
    allocated unless the caller passes one, and is empty on a rank without a grid `position`.

    `rows` and `columns` are the axes of the matrix as it is stored. `equations` and `unknowns` are
    the same two axes, named for the rows and columns of [A | b].
    """

    def __init__(
        self, plan: DensePlan, position: tuple[int, int] | None, local: Reals | None = None
    ) -> None:
        self.plan = plan
        self.rows, self.columns = plan.axes(*position or (0, 0))
        shape = (self.rows.count, self.columns.count) if position else (0, 0)
        self.local = allocate_matrix(*shape, plan.dtype) if local is None else local
        self.state = FactorisationState.initial(plan.size)
        self.equations, self.unknowns = self.rows, self.columns
        if plan.is_transposed:
            self.equations, self.unknowns = self.columns, self.rows

    @property
    def augmented(self) -> Reals:
        """A view of this rank's part of [A | b], even if the matrix is stored transposed."""
        return self.local.T if self.plan.is_transposed else self.local

    @property
    def square(self) -> Reals:
        """A view of the local entries as they are stored, without the right-hand sides."""
        return self.local[self.rows.span(0, self.plan.size), self.columns.span(0, self.plan.size)]

    def own_unknowns(self) -> Indices:
        """Return the global indices of the columns of A that this rank holds."""
        return self.unknowns.owned()[self.unknowns.span(0, self.plan.size)]

    def own_part_of_rhs(self) -> Reals:
        """Return this rank's current right-hand side entries, in a full-size array of zeros.

        The arrays of all compute ranks add up to b, or to what the elimination has made of b.
        """
        plan, carried = self.plan, self.unknowns.span(self.plan.size)
        part = np.zeros((plan.size, plan.nrhs), plan.dtype)
        places = np.ix_(self.equations.owned(), self.unknowns.owned()[carried] - plan.size)
        part[places] = self.augmented[:, carried]
        return part

    def diagonal_block(self, start: int, stop: int) -> Reals | None:
        """Return a view of the diagonal block from `start` to `stop`, or None if it is remote."""
        if self.rows.owns(start) and self.columns.owns(start):
            return self.local[self.rows.span(start, stop), self.columns.span(start, stop)]
        return None

    def wipe(self) -> None:
        """Overwrite the entries and the state with invalid values, to simulate a lost rank."""
        poison(self.local)
        self.state.wipe()


def strips(rows: int, row_length: int) -> list[slice]:
    """Split a matrix's rows into slices of a few megabytes, to keep temporary arrays in cache.

    The slices also bound the memory that such arrays take.
    """
    height = max(1, _STRIP_ELEMENTS // max(1, row_length))
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def subtract_product(c: Reals, factors: Reals, b: Reals) -> None:
    """Subtract `factors @ b` from `c` in place, computing in the precision of `c`.

    Factors of a lower precision are converted one strip at a time, in their storage order.
    """
    if factors.dtype == c.dtype:
        _dense.subtract_product(c, factors, b)
    elif factors.strides[1] == factors.itemsize:
        for rows in strips(*factors.shape):
            _dense.subtract_product(c[rows], factors[rows].astype(c.dtype), b)
    else:
        for columns in strips(*factors.T.shape):
            _dense.subtract_product(c, factors[:, columns].astype(c.dtype), b[columns])


def solve_triangle(factors: Reals, b: Reals, is_lower: bool, is_unit: bool) -> None:
    """Overwrite `b` with T⁻¹·b for a triangle T of `factors`, computing in the precision of `b`.

    A recovery can round a tiny pivot to zero. The result is then not finite, which every rank comes
    to see, whereas an exception would reach this rank alone.
    """
    _dense.solve_triangle(factors.astype(b.dtype, copy=False), b, is_lower, is_unit)
