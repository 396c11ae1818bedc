"""IMe's check for silent errors: K·w = E·(Aᵀ·w), for the rows I that are not retired.

With u = T·w of the first table, and the deferred columns G, each such row satisfies

    T[I, after E]·w = u[I] + E·(u[retired] - T[retired, G]·w[G])
"""

import numpy as np

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix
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
    """Return the row sums u from which the later steps are checked. Collective.

    After step 0 the first table is gone, so u is that of a table which would have led to this one.
    The sums are in the original order of the rows.
    """
    weights, retired = random_weights(matrix.plan.size), _retired(matrix)
    sums = _after_e(matrix, grid, weights) - _times_e(matrix, grid, weights)
    sums[:retired] += weights[:retired]
    in_original_order = sums.copy()
    in_original_order[matrix.state.row_order] = sums[: matrix.plan.size]
    return RowSums(matrix.state.step, weights, in_original_order)


def find_mismatch(matrix: LocalMatrix, grid: Grid, earlier: RowSums) -> Mismatch:
    """Test the identity with the `earlier` row sums. Collective."""
    size, retired = matrix.plan.size, _retired(matrix)
    u = np.concatenate([earlier.sums[matrix.state.row_order], earlier.sums[size:]])
    after_e = _after_e(matrix, grid, earlier.weights)
    of_e = _times_e(matrix, grid, u - after_e)
    differences, terms = after_e - u - of_e, np.maximum(abs(after_e), abs(u))
    # A right-hand side's row holds part of x, which may have any magnitude.
    scales = rhs_scales(matrix, grid)
    differences[size:] *= scales
    terms[size:] *= scales
    return Mismatch(largest(differences[retired:]), largest(terms), earlier)


def _retired(matrix: LocalMatrix) -> int:
    return matrix.plan.panel_columns(matrix.state.step)[0]


def _after_e(matrix: LocalMatrix, grid: Grid, weights: Doubles) -> Doubles:
    """Return T[retired, G]·w[G], followed by T[I, after E]·w, on every rank."""
    retired, window = _retired(matrix), matrix.state.window
    blocks: list[Block] = [((0, retired), (window, None)), ((retired, None), (retired, None))]
    sums = own_products(matrix, grid, blocks, weights)
    messages.reduce_to_all(grid.comm, sums)
    return sums


def _times_e(matrix: LocalMatrix, grid: Grid, vector: Doubles) -> Doubles:
    """Return E·`vector[retired]` on every rank, with zeros for the retired rows."""
    retired = _retired(matrix)
    product = own_products(matrix, grid, [((retired, None), (0, retired))], vector)
    messages.reduce_to_all(grid.comm, product)
    return product
