"""IMe's steps and catch-ups again, on new right-hand sides alone: O(n²), from the retired rows."""

import numpy as np
from scipy.linalg import get_blas_funcs

from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.table import Table
from solvemeter.solvers.methods.vector_products import subtract_product


def replay(table: Table, grid: Grid, b: Reals) -> Reals:
    """What the elimination would have made of `b`, as parts that add up over the ranks.

    Meanwhile a rank holds a part of the entries that lie below its own columns.
    """
    plan, own_columns = table.plan, table.columns.owned()
    row = b[own_columns] * (table.rows.process == 0)
    for start, stop in plan.panels():
        if start % plan.group_width == 0:
            window = min(plan.size, start + plan.group_width)
            _catch_up(table, grid, row, start, window)
        _step(table, grid, row, start, stop, window)
    result = np.zeros_like(b)
    if not grid.is_spare:
        result[own_columns] = row
    return result


def _catch_up(table: Table, grid: Grid, row: Reals, retired: int, window: int) -> None:
    """row[G] += row[retired]·T[retired, G]"""
    e, group = table.columns.span(0, retired), table.columns.span(retired, window)
    negated = np.zeros((retired, row.shape[1]), row.dtype)
    if not grid.is_spare:
        negated[table.columns.owned()[e]] = -row[e]
    messages.reduce_to_all(grid.comm, negated)
    if not grid.is_spare:
        rows = table.rows.span(0, retired)
        subtract_product(row[group], table.local[rows, group].T, negated[table.rows.owned()[rows]])


def _step(table: Table, grid: Grid, row: Reals, start: int, stop: int, window: int) -> None:
    """l = row[J]·U₁₁⁻¹; row[J] ← 0; row[window] -= l·T[J, window]"""
    rows, columns, panel = table.rows, table.columns, table.columns.span(start, stop)
    multipliers = np.zeros((stop - start, row.shape[1]), row.dtype)
    diagonal = None if grid.is_spare else table.diagonal_block(start, stop)
    if columns.owns(start) and not grid.is_spare:
        multipliers[:], row[panel] = row[panel], 0
        messages.reduce_to(grid.along_column, multipliers, rows.owner(start))
    if not rows.owns(start):
        return
    if diagonal is not None:
        multipliers[:] = _divide_by_u11(multipliers, diagonal)
    messages.broadcast(grid.along_row, multipliers, columns.owner(start))
    if grid.is_spare:
        return
    in_window = columns.span(0, window)
    subtract_product(row[in_window], table.local[rows.span(start, stop), in_window].T, multipliers)
    if diagonal is not None:  # There the factor is L₁₁⁻¹ alone, without the U₁₁ above it.
        row[panel] = -multipliers
        subtract_product(row[panel], np.tril(diagonal, -1).T, multipliers)


def _divide_by_u11(row: Reals, diagonal: Reals) -> Reals:
    """A recovery can round a tiny pivot to zero. Then x is not finite, which every rank sees.

    So this is BLAS's solve: LAPACK's would raise on this rank alone.
    """
    quotient: Reals = get_blas_funcs("trsm", (diagonal, row))(1, diagonal, row, trans_a=True)
    return quotient
