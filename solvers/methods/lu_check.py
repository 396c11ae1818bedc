"""LU's check for silent errors: P·A·w = L·(U·w), for the steps since the row sums were taken.

Here U stands for the finished rows together with the trailing matrix.
"""

import numpy as np

from solvemeter.kernels._rows import swap_rows
from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix, subtract_product
from solvemeter.solvers.methods.row_sums import (
    Block,
    Mismatch,
    RowSums,
    largest,
    own_products,
    random_weights,
    rhs_scales,
)


def take_row_sums(matrix: LocalMatrix, grid: Grid) -> RowSums:
    """Return the row sums from which the later steps are checked. Collective."""
    weights, step = random_weights(matrix.columns.length), matrix.state.step
    weights[matrix.plan.size :] *= rhs_scales(matrix, grid)
    return RowSums(step, weights, _times_u(matrix, grid, weights, _first_saved(matrix, step)))


def find_mismatch(matrix: LocalMatrix, grid: Grid, earlier: RowSums) -> Mismatch:
    """Compare the `earlier` row sums with those of the rows that a checkpoint saves. Collective."""
    first_step = _first_saved(matrix, earlier.step)
    u_sums = _times_u(matrix, grid, earlier.weights, first_step)
    rebuilt = _times_l(matrix, grid, u_sums, earlier.step)
    saved = slice(matrix.plan.panel_columns(first_step)[0], None)
    is_on_disk = matrix.plan.checkpointing.directory is not None
    return Mismatch(
        largest(rebuilt[saved] - earlier.sums[saved]),
        largest(u_sums[saved], earlier.sums[saved]),
        earlier if is_on_disk else RowSums(matrix.state.step, earlier.weights, u_sums),
    )


def _first_saved(matrix: LocalMatrix, previous_step: int) -> int:
    """Return the first step whose rows the next checkpoint saves. One on disk saves them all."""
    return previous_step if matrix.plan.checkpointing.directory is None else 0


def _times_u(matrix: LocalMatrix, grid: Grid, weights: Doubles, first_step: int) -> Doubles:
    """Return U·`weights` on every rank, with zeros for the rows of steps before `first_step`."""
    finished = matrix.plan.panels()[first_step : matrix.state.step]
    trailing = matrix.plan.panel_columns(matrix.state.step)[0], None
    blocks: list[Block] = [((start, stop), (stop, None)) for start, stop in finished]
    sums = own_products(matrix, grid, [*blocks, (trailing, trailing)], weights)
    for start, stop in () if grid.is_spare else finished:
        if (diagonal := matrix.diagonal_block(start, stop)) is not None:
            sums[start:stop] += np.triu(diagonal) @ weights[start:stop]
    messages.reduce_to_all(grid.comm, sums)
    return sums


def _times_l(matrix: LocalMatrix, grid: Grid, y: Doubles, first_step: int) -> Doubles:
    """Undo the steps from `first_step` on for a vector: return Pᵀ·L·y on every rank."""
    rows, own_rows, dtype = matrix.rows, matrix.rows.owned(), matrix.plan.dtype
    part, negated = y[:, None] * (grid.comm.rank == 0), -y[:, None].astype(dtype)
    panels = [] if grid.is_spare else matrix.plan.panels()[first_step : matrix.state.step]
    for start, stop in reversed(panels):
        if matrix.columns.owns(start):
            l21 = matrix.local[rows.span(stop), matrix.columns.span(start, stop)]
            below = np.zeros((len(l21), 1), dtype)
            subtract_product(below, l21, negated[start:stop])
            part[own_rows[rows.span(stop)]] += below
        if (diagonal := matrix.diagonal_block(start, stop)) is not None:
            part[start:stop, 0] += np.tril(diagonal, -1) @ y[start:stop]
        swap_rows(part[start:], matrix.state.pivot_rows[start:stop] - start, backwards=True)
    messages.reduce_to_all(grid.comm, part)
    return part[:, 0]
