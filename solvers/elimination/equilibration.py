"""Equilibration of a distributed matrix by powers of two, which causes no rounding errors."""

import math

import numpy as np

from solvemeter.kernels._rows import find_largest
from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix, strips
from solvemeter.solvers.distribution.mpi import MPI


def equilibrate(matrix: LocalMatrix, grid: Grid) -> None:
    """Scale the matrix in place, so that each equation's largest entry is between 1/2 and 1.

    Only A's entries count, but b is scaled with its equations. The column of each unknown is then
    scaled likewise. The scales are recorded in `matrix.state`. Collective.
    """
    per_equation, per_unknown = _largest_entries(matrix, grid)
    equation_scales = np.asarray(power_of_two_scales(per_equation), np.float64)
    if (equation_scales == equation_scales[0]).all():
        unknown_scales = unknown_scales_for(per_unknown * equation_scales[:1])
    else:
        unknown_scales = unknown_scales_for(_largest_scaled_entries(matrix, grid, equation_scales))

    # Scale the unknowns first, since a small entry of a large equation could otherwise underflow.
    if (unknown_scales != 1).any() and not grid.is_spare:
        own_scales = unknown_scales[matrix.own_unknowns()]
        matrix.augmented[:, : len(own_scales)] *= own_scales
    if (equation_scales != 1).any() and not grid.is_spare:
        own_scales = equation_scales[matrix.equations.owned(), None]
        matrix.augmented[:] *= own_scales.astype(matrix.plan.dtype)
    matrix.state.equation_scales[:] = equation_scales
    matrix.state.unknown_scales[:] = unknown_scales


def equation_norms(matrix: LocalMatrix, grid: Grid, unknown_weights: Doubles) -> Doubles:
    """Return the weighted 1-norm of each equation of the distributed matrix, on every rank.

    The norm of equation i is the sum over j of |A[i, j]|·`unknown_weights[j]`. Collective.
    """
    norms = np.zeros(matrix.plan.size)
    if not grid.is_spare:
        square, own_norms = matrix.square, np.zeros(matrix.equations.count)
        weights = unknown_weights[matrix.own_unknowns()].astype(square.dtype)
        for strip in strips(*square.shape):
            if matrix.plan.is_transposed:
                own_norms += weights[strip] @ abs(square[strip])
            else:
                own_norms[strip] = abs(square[strip]) @ weights
        norms[matrix.equations.owned()] = own_norms
    messages.reduce_to_all(grid.comm, norms)
    return norms


def largest_entry(matrix: LocalMatrix, grid: Grid) -> float:
    """Return the largest magnitude in the distributed matrix, without the right-hand sides.

    The result is infinite if an entry is not finite. Collective.
    """
    square = matrix.square[:0] if grid.is_spare else matrix.square
    square = square if _is_by_rows(square) else square.T
    largest = np.max([abs(square[strip]).max(initial=0) for strip in strips(*square.shape)] or 0)
    return grid.comm.allreduce(float(largest) if np.isfinite(largest) else np.inf, MPI.MAX)


def power_of_two_scales(largest: Reals) -> Reals:
    """Return the powers of two that scale each of the given magnitudes to between 1/2 and 1.

    A magnitude of zero gets the scale 1. The scales are limited to the normal range of the dtype.
    """
    limits = np.finfo(largest.dtype)
    exponents = np.clip(-np.frexp(largest)[1], limits.minexp, limits.maxexp - 1)
    scales: Reals = np.ldexp(np.ones_like(largest), exponents)
    return scales


def unknown_scales_for(largest: Reals) -> Doubles:
    """Return the power-of-two scale of each column, given its largest entry after row scaling.

    Unlike in `power_of_two_scales`, a zero gets the largest scale, and the result is always double.
    """
    # A column that underflowed to zero in the row scaling gets the largest scale.
    return np.asarray(power_of_two_scales(np.maximum(largest, math.ulp(0), dtype=np.float64)))


def scaled_column_maxima(block: Reals, row_scales: Doubles) -> Doubles:
    """Return the largest magnitude in each column of `block * row_scales`."""
    sizes = block * row_scales
    return np.abs(sizes, out=sizes).max(axis=0, initial=0)


def _largest_entries(matrix: LocalMatrix, grid: Grid) -> tuple[Reals, Reals]:
    """Return the largest magnitude in each row and in each column of A, on every rank.

    The rows are the equations, even if the matrix is stored transposed. Collective.
    """
    plan, square = matrix.plan, matrix.square
    per_row, per_column = largest = np.zeros((2, plan.size), plan.dtype)
    if not grid.is_spare:
        own_rows, own_columns = (np.zeros(length, plan.dtype) for length in square.shape)
        if _is_by_rows(square):
            find_largest(square, own_rows, own_columns)
        else:
            find_largest(square.T, own_columns, own_rows)
        per_row[matrix.rows.owned()[: len(own_rows)]] = own_rows
        per_column[matrix.columns.owned()[: len(own_columns)]] = own_columns
    messages.reduce_to_all(grid.comm, largest, MPI.MAX)
    return (per_column, per_row) if plan.is_transposed else (per_row, per_column)


def _largest_scaled_entries(matrix: LocalMatrix, grid: Grid, equation_scales: Doubles) -> Doubles:
    """Return the largest magnitude that each column of A would have after scaling the equations.

    The matrix is not changed, and every rank gets the whole result. Collective.
    """
    largest = np.zeros(matrix.plan.size)
    if not grid.is_spare:
        unknowns, scales = matrix.own_unknowns(), equation_scales[matrix.equations.owned(), None]
        a, own_largest = matrix.augmented[:, : len(unknowns)], np.zeros(len(unknowns))
        if _is_by_rows(a):
            for rows in strips(*a.shape):
                np.maximum(
                    own_largest, scaled_column_maxima(a[rows], scales[rows]), out=own_largest
                )
        else:
            for columns in strips(*a.T.shape):
                own_largest[columns] = scaled_column_maxima(a[:, columns], scales)
        largest[unknowns] = own_largest
    messages.reduce_to_all(grid.comm, largest, MPI.MAX)
    return largest


def _is_by_rows(matrix: Reals) -> bool:
    """Return whether a matrix's rows are contiguous. ScaLAPACK's arrays are stored by columns."""
    return matrix.strides[1] == matrix.itemsize
