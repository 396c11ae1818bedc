"""Right-looking LU with row pivoting on [A | b], and the triangular solves with its factors.

Finished columns are never swapped. Each panel of L therefore has its rows as its own step left
them, and the solves apply the interchanges to the vector, one step at a time.

The triangular solves take O(n²), and are collective over the compute ranks. Vectors have their full
length on every rank. `b` is the same on all ranks; every other input and result is a part, and the
parts add up over the ranks.
"""

import numpy as np

from solvemeter.kernels._rows import swap_rows
from solvemeter.kernels.arrays import Indices, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import (
    LocalMatrix,
    solve_triangle,
    subtract_product,
)
from solvemeter.solvers.elimination.back_substitution import solve_u
from solvemeter.solvers.elimination.pipeline import Pipeline
from solvemeter.solvers.methods import lu_check
from solvemeter.solvers.methods.driver import PanelMethod
from solvemeter.solvers.resilience.erasure import MAX_CODED_RANKS
from solvemeter.solvers.resilience.parity import Parity


class Lu(PanelMethod):
    """LU with row pivoting, protected by in-memory checkpoints with parity on spare ranks."""

    name, title, protections = "lu", "LU", ("checkpoints",)
    protection, keeps_snapshots = Parity, True
    max_protected_ranks = MAX_CODED_RANKS
    take_row_sums = staticmethod(lu_check.take_row_sums)
    find_mismatch = staticmethod(lu_check.find_mismatch)

    def buffer_entries(self, plan: DensePlan) -> int:
        slices = plan.axes(0, 0)[1].count if plan.grid[0] > 1 else 0
        return super().buffer_entries(plan) + slices * plan.block

    def eliminate(self, matrix: LocalMatrix, pipeline: Pipeline) -> None:
        # P·[A₁₁; A₂₁] = [L₁₁; L₂₁]·U₁₁
        for panel in pipeline.panels(matrix.plan.size):
            right = matrix.columns.span(panel.stop)

            # [A₁₂; A₂₂] ← P·[A₁₂; A₂₂]
            a12 = pipeline.swap(panel, right)

            # A₁₂ ← U₁₂ = L₁₁⁻¹·A₁₂
            pipeline.solve_triangular(panel, a12)

            # A₂₂ ← A₂₂ - L₂₁·U₁₂
            pipeline.update(panel, a12, right)

            # [A₁₁; A₂₁] ← their factors
            pipeline.store(panel)

    def solve_carried(self, matrix: LocalMatrix, grid: Grid) -> Reals:
        return solve_u(matrix, grid, matrix.own_part_of_rhs())

    def solve_further(self, matrix: LocalMatrix, grid: Grid, b: Reals) -> Reals:
        if matrix.plan.is_transposed:  # P·Aᵀ = L·U
            z = _solve_u_transposed(matrix, grid, b)
            return _solve_l_transposed(matrix, grid, z)
        return solve_u(matrix, grid, _solve_l(matrix, grid, b))

    def live_blocks(self, matrix: LocalMatrix) -> list[Reals]:
        """Return views of the local blocks that the rest of the solve reads.

        That is the whole local matrix if the plan keeps L, and otherwise the finished rows of U and
        the trailing matrix.
        """
        plan, step = matrix.plan, matrix.state.step
        if plan.keeps_factors and matrix.state.has_whole_factors:
            return [matrix.local]
        finished = [plan.panel_columns(earlier) for earlier in range(step)]
        trailing = (plan.panel_columns(step)[0], plan.size)
        return [
            matrix.local[matrix.rows.span(start, stop), matrix.columns.span(start)]
            for start, stop in [*finished, trailing]
        ]

    def needed_blocks(self, matrix: LocalMatrix) -> list[Reals]:
        plan, rows, columns = matrix.plan, matrix.rows, matrix.columns
        finished = plan.panels()[: matrix.state.step]
        start, stop = plan.panel_columns(matrix.state.step)
        blocks = [matrix.local[rows.span(start), columns.span(stop)]]
        blocks += (matrix.local[rows.span(*panel), columns.span(panel[0])] for panel in finished)
        for panel in finished if plan.keeps_factors else ():
            blocks.append(matrix.local[rows.span(panel[1]), columns.span(*panel)])
        return blocks


def _solve_l(matrix: LocalMatrix, grid: Grid, b: Reals) -> Reals:
    """Return this rank's part of y = L⁻¹·P·b, by forward substitution.

    Collective. `b` is the whole right-hand side, and only the values of rank (0, 0) count. The
    parts have full length, and add up over the ranks. The next block is updated first, so that its
    owner can continue during the rest of the update.
    """
    rows, columns, own_rows = matrix.rows, matrix.columns, matrix.rows.owned()
    rest, y = b * (grid.position == (0, 0)), np.zeros_like(b)
    next_block = rest[_rising_rows(matrix, 0)]
    for start, stop in matrix.plan.panels():
        swap_rows(rest[start:], matrix.state.pivot_rows[start:stop] - start)
        rising = _rising_rows(matrix, stop)
        y1, next_block = next_block, rest[rising]
        if not columns.owns(start):
            messages.reduce_to(grid.along_row, next_block, columns.owner(stop))
            continue
        # y₁ = L₁₁⁻¹·b₁
        messages.reduce_to(grid.along_column, y1, rows.owner(start))
        if (l11 := matrix.diagonal_block(start, stop)) is not None:
            solve_triangle(l11, y1, is_lower=True, is_unit=True)
            y[start:stop] = y1
        messages.broadcast(grid.along_column, y1, rows.owner(start))
        # b₂ ← b₂ - L₂₁·y₁
        l_panel, (owners, places) = matrix.local[:, columns.span(start, stop)], rows.locate(rising)
        is_here = owners == rows.process
        _subtract_at(next_block, np.flatnonzero(is_here), l_panel[places[is_here]], y1)
        messages.reduce_to(grid.along_row, next_block, columns.owner(stop))
        _subtract_at(rest, own_rows[rows.span(stop)], l_panel[rows.span(stop)], y1)
    return y


def _solve_u_transposed(matrix: LocalMatrix, grid: Grid, b: Reals) -> Reals:
    """Return this rank's part of z = U⁻ᵀ·b, by forward substitution.

    Collective. `b` is the whole right-hand side, and only the values of process row 0 count. The
    parts have full length, and add up over the ranks.
    """
    rows, columns = matrix.rows, matrix.columns
    rest, z = b[columns.owned()] * (rows.process == 0), np.zeros_like(b)
    for start, stop in matrix.plan.panels():
        # z₁ = U₁₁⁻ᵀ·b₁
        z1 = np.zeros_like(b[start:stop])
        if columns.owns(start):
            z1[:] = rest[columns.span(start, stop)]
            messages.reduce_to(grid.along_column, z1, rows.owner(start))
        if (u11 := matrix.diagonal_block(start, stop)) is not None:
            solve_triangle(u11.T, z1, is_lower=True, is_unit=False)
            z[start:stop] = z1
        # b₂ ← b₂ - U₁₂ᵀ·z₁
        if rows.owns(start):
            messages.broadcast(grid.along_row, z1, columns.owner(start))
            u12 = matrix.local[rows.span(start, stop), columns.span(stop)]
            subtract_product(rest[columns.span(stop)], u12.T, z1)
    return z


def _solve_l_transposed(matrix: LocalMatrix, grid: Grid, z: Reals) -> Reals:
    """Return this rank's part of x = Pᵀ·L⁻ᵀ·z by back substitution, which overwrites `z`.

    Collective. `z` has full length, and each of its blocks must be zero except on the rank that has
    the matching diagonal block. Rank (0, 0) returns all of x, and the other ranks return zeros.
    """
    rows, columns, own_rows = matrix.rows, matrix.columns, matrix.rows.owned()
    x = np.zeros_like(z)
    for start, stop in reversed(matrix.plan.panels()):
        # x₁ = L₁₁⁻ᵀ·(z₁ - L₂₁ᵀ·x₂)
        x1 = z[start:stop]
        if columns.owns(start):
            l21 = matrix.local[rows.span(stop), columns.span(start, stop)]
            subtract_product(x1, l21.T, x[own_rows[rows.span(stop)]])
            messages.reduce_to(grid.along_column, x1, rows.owner(start))
            if (l11 := matrix.diagonal_block(start, stop)) is not None:
                solve_triangle(l11.T, x1, is_lower=False, is_unit=True)
            messages.broadcast(grid.along_column, x1, rows.owner(start))
        messages.broadcast(grid.along_row, x1, columns.owner(start))
        x[start:stop] = x1

        swap_rows(x[start:], matrix.state.pivot_rows[start:stop] - start, backwards=True)
    return x * (grid.position == (0, 0))


def _rising_rows(matrix: LocalMatrix, start: int) -> Indices:
    """Return the rows that the interchanges of the panel at `start` bring to its top, in order."""
    pivots = matrix.state.pivot_rows[start : start + matrix.plan.block]
    row_numbers = np.arange(start, matrix.plan.size, dtype=np.float64)[:, None]
    swap_rows(row_numbers, pivots - start)
    return row_numbers[: len(pivots), 0].astype(np.int64)


def _subtract_at(vectors: Reals, rows: Indices, factors: Reals, b: Reals) -> None:
    """Subtract `factors @ b` from `vectors[rows]` in place."""
    part = vectors[rows]
    subtract_product(part, factors, b)
    vectors[rows] = part
