"""Triangular solves with LU's factors, in O(n²). Each is collective over the compute ranks.

Vectors have their whole length on every rank. `b` is the same on all; every other input and result
is a part, and the parts add up over the ranks. A panel of L has its rows as its own step left
them, so the interchanges are applied to the vector, a step at a time.

Right-looking LU with partial pivoting on the table [A | b].

Finished columns are never swapped, and L is stored only where the factors are kept.
"""

import numpy as np
from scipy.linalg import solve_triangular

from solvemeter.kernels._rows import copy_block, swap_rows
from solvemeter.kernels.arrays import Indices, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import Table, subtract_product
from solvemeter.solvers.elimination.panel import Panel
from solvemeter.solvers.elimination.pipeline import Pipeline
from solvemeter.solvers.elimination.swaps import net_moves
from solvemeter.solvers.methods.driver import PanelMethod
from solvemeter.solvers.resilience.parity import Parity


class Lu(PanelMethod):
    name, title = "lu", "LU"
    protection, keeps_snapshots = Parity, True

    def eliminate(self, table: Table, pipeline: Pipeline) -> None:
        # P·[A₁₁; A₂₁] = [L₁₁; L₂₁]·U₁₁
        for panel in pipeline.panels(table.plan.size):
            right = table.columns.span(panel.stop)

            # [A₁₂; A₂₂] ← P·[A₁₂; A₂₂]
            a12 = pipeline.swap(panel, right)

            # A₁₂ ← U₁₂ = L₁₁⁻¹·A₁₂
            pipeline.solve_triangular(panel, a12)

            # A₂₂ ← A₂₂ - L₂₁·U₁₂
            pipeline.update(panel, a12, right)

            # [A₁₁; A₂₁] ← their factors
            _store(table, panel)

    def solve_carried(self, table: Table, grid: Grid) -> Reals:
        return solve_u(table, grid, table.own_part_of_rhs())

    def solve_further(self, table: Table, grid: Grid, b: Reals) -> Reals:
        if table.plan.is_transposed:  # P·Aᵀ = L·U
            z = solve_u_transposed(table, grid, b)
            return solve_l_transposed(table, grid, z)
        return solve_u(table, grid, solve_l(table, grid, b))

    def live_blocks(self, table: Table) -> list[Reals]:
        """All of it where L is kept; otherwise the finished rows of U, and the trailing matrix."""
        plan, step = table.plan, table.ledger.step
        if plan.keeps_factors and table.ledger.has_whole_factors:
            return [table.local]
        finished = [plan.panel_columns(earlier) for earlier in range(step)]
        trailing = (plan.panel_columns(step)[0], plan.size)
        return [
            table.local[table.rows.span(start, stop), table.columns.span(start)]
            for start, stop in [*finished, trailing]
        ]


def _store(table: Table, panel: Panel) -> None:
    if (diagonal := table.diagonal_block(panel.start, panel.stop)) is not None:
        copy_block(diagonal, panel.lu11)
    if table.plan.keeps_factors and table.columns.owns(panel.start):
        columns = table.columns.span(panel.start, panel.stop)
        copy_block(table.local[table.rows.span(panel.stop), columns], panel.l21)


def solve_l(table: Table, grid: Grid, b: Reals) -> Reals:
    """y = L⁻¹·P·b. The next block is updated first, so that its owner can go on meanwhile."""
    rows, columns, own_rows = table.rows, table.columns, table.rows.owned()
    rest, y = b * (grid.position == (0, 0)), np.zeros_like(b)
    next_block = rest[_rising_rows(table, 0)]
    for start, stop in table.plan.panels():
        swap_rows(rest[start:], table.ledger.pivot_rows[start:stop] - start)
        rising = _rising_rows(table, stop)
        y1, next_block = next_block, rest[rising]
        if not columns.owns(start):
            messages.reduce_to(grid.along_row, next_block, columns.owner(stop))
            continue
        # y₁ = L₁₁⁻¹·b₁
        messages.reduce_to(grid.along_column, y1, rows.owner(start))
        if (l11 := table.diagonal_block(start, stop)) is not None:
            y[start:stop] = y1[:] = _solve_l11(l11, y1, "N")
        messages.broadcast(grid.along_column, y1, rows.owner(start))
        # b₂ ← b₂ - L₂₁·y₁
        l_panel, (owners, places) = table.local[:, columns.span(start, stop)], rows.locate(rising)
        is_here = owners == rows.process
        _subtract_at(next_block, np.flatnonzero(is_here), l_panel[places[is_here]], y1)
        messages.reduce_to(grid.along_row, next_block, columns.owner(stop))
        _subtract_at(rest, own_rows[rows.span(stop)], l_panel[rows.span(stop)], y1)
    return y


def solve_u(table: Table, grid: Grid, y: Reals) -> Reals:
    """x = U⁻¹·y, where each row of y lies in the process row that has that row of U."""
    rows, columns, size = table.rows, table.columns, table.plan.size
    x, x_by_column = np.zeros_like(y), np.zeros((columns.before(size), y.shape[1]), y.dtype)
    for start, stop in reversed(table.plan.panels()):
        # x₁ = U₁₁⁻¹·(y₁ - U₁₂·x₂)
        x1, right = y[start:stop], columns.span(stop, size)
        if rows.owns(start):
            subtract_product(x1, table.local[rows.span(start, stop), right], x_by_column[right])
            messages.reduce_to(grid.along_row, x1, columns.owner(start))
        if (u11 := table.diagonal_block(start, stop)) is not None:
            x[start:stop] = x1[:] = solve_triangular(u11, x1, check_finite=False)
        if columns.owns(start):
            messages.broadcast(grid.along_column, x1, rows.owner(start))
            x_by_column[columns.span(start, stop)] = x1
    return x


def solve_u_transposed(table: Table, grid: Grid, b: Reals) -> Reals:
    """z = U⁻ᵀ·b"""
    rows, columns = table.rows, table.columns
    rest, z = b[columns.owned()] * (rows.process == 0), np.zeros_like(b)
    for start, stop in table.plan.panels():
        # z₁ = U₁₁⁻ᵀ·b₁
        z1 = np.zeros_like(b[start:stop])
        if columns.owns(start):
            z1[:] = rest[columns.span(start, stop)]
            messages.reduce_to(grid.along_column, z1, rows.owner(start))
        if (u11 := table.diagonal_block(start, stop)) is not None:
            z[start:stop] = z1[:] = solve_triangular(u11, z1, trans="T", check_finite=False)
        # b₂ ← b₂ - U₁₂ᵀ·z₁
        if rows.owns(start):
            messages.broadcast(grid.along_row, z1, columns.owner(start))
            u12 = table.local[rows.span(start, stop), columns.span(stop)]
            subtract_product(rest[columns.span(stop)], u12.T, z1)
    return z


def solve_l_transposed(table: Table, grid: Grid, z: Reals) -> Reals:
    """x = Pᵀ·L⁻ᵀ·z, where each block of z lies with its diagonal block."""
    rows, columns, own_rows = table.rows, table.columns, table.rows.owned()
    x = np.zeros_like(z)
    for start, stop in reversed(table.plan.panels()):
        # x₁ = L₁₁⁻ᵀ·(z₁ - L₂₁ᵀ·x₂)
        x1 = z[start:stop]
        if columns.owns(start):
            l21 = table.local[rows.span(stop), columns.span(start, stop)]
            subtract_product(x1, l21.T, x[own_rows[rows.span(stop)]])
            messages.reduce_to(grid.along_column, x1, rows.owner(start))
            if (l11 := table.diagonal_block(start, stop)) is not None:
                x1[:] = _solve_l11(l11, x1, "T")
            messages.broadcast(grid.along_column, x1, rows.owner(start))
        messages.broadcast(grid.along_row, x1, columns.owner(start))
        x[start:stop] = x1

        rising, sinking, vacated = net_moves(start, table.ledger.pivot_rows[start:stop])
        x[np.r_[rising, sinking]] = x[np.r_[start:stop, vacated]]
    return x * (grid.position == (0, 0))


def _rising_rows(table: Table, start: int) -> Indices:
    """Those that the interchanges of the panel at `start` bring to its top, in order."""
    pivots = table.ledger.pivot_rows[start : start + table.plan.block]
    row_numbers = np.arange(start, table.plan.size, dtype=np.float64)[:, None]
    swap_rows(row_numbers, pivots - start)
    return row_numbers[: len(pivots), 0].astype(np.int64)


def _subtract_at(vectors: Reals, rows: Indices, factors: Reals, b: Reals) -> None:
    """vectors[rows] -= factors·b"""
    part = vectors[rows]
    subtract_product(part, factors, b)
    vectors[rows] = part


def _solve_l11(l11: Reals, b: Reals, trans: str) -> Reals:
    return solve_triangular(l11, b, trans, lower=True, unit_diagonal=True, check_finite=False)
