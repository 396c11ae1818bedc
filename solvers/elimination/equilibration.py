"""Scaling a table by powers of two, which rounds nothing."""

import math

import numpy as np

from solvemeter.kernels._rows import find_largest
from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import Table, strips
from solvemeter.solvers.distribution.mpi import MPI


def equilibrate(table: Table, grid: Grid) -> None:
    """Bring the largest entry of each equation, then of each unknown, to between 1/2 and 1."""
    per_equation, per_unknown = _largest_entries(table, grid)
    equation_scales = np.asarray(power_of_two_scales(per_equation), np.float64)
    if (equation_scales == equation_scales[0]).all():
        unknown_scales = unknown_scales_for(per_unknown * equation_scales[:1])
    else:
        unknown_scales = unknown_scales_for(_largest_scaled_entries(table, grid, equation_scales))

    # The unknowns go first, since a small entry of a large equation could otherwise underflow.
    if (unknown_scales != 1).any() and not grid.is_spare:
        own_scales = unknown_scales[table.own_unknowns()]
        table.augmented[:, : len(own_scales)] *= own_scales
    if (equation_scales != 1).any() and not grid.is_spare:
        own_scales = equation_scales[table.equations.owned(), None]
        table.augmented[:] *= own_scales.astype(table.plan.dtype)
    table.ledger.equation_scales[:] = equation_scales
    table.ledger.unknown_scales[:] = unknown_scales


def equation_norms(table: Table, grid: Grid, unknown_weights: Doubles) -> Doubles:
    """Return the weighted 1-norm of each equation in the table, on every rank."""
    norms = np.zeros(table.plan.size)
    if not grid.is_spare:
        square, own_norms = table.square, np.zeros(table.equations.count)
        weights = unknown_weights[table.own_unknowns()].astype(square.dtype)
        for strip in strips(*square.shape):
            if table.plan.is_transposed:
                own_norms += weights[strip] @ abs(square[strip])
            else:
                own_norms[strip] = abs(square[strip]) @ weights
        norms[table.equations.owned()] = own_norms
    messages.reduce_to_all(grid.comm, norms)
    return norms


def largest_entry(table: Table, grid: Grid) -> float:
    """Return the largest magnitude in the table, or infinity if an entry is not finite."""
    square = table.square[:0] if grid.is_spare else table.square
    square = square if _is_by_rows(square) else square.T
    largest = np.max([abs(square[strip]).max(initial=0) for strip in strips(*square.shape)] or 0)
    return grid.comm.allreduce(float(largest) if np.isfinite(largest) else np.inf, MPI.MAX)


def power_of_two_scales(largest: Reals) -> Reals:
    limits = np.finfo(largest.dtype)
    exponents = np.clip(-np.frexp(largest)[1], limits.minexp, limits.maxexp - 1)
    scales: Reals = np.ldexp(np.ones_like(largest), exponents)
    return scales


def unknown_scales_for(largest: Reals) -> Doubles:
    """Return the scales for columns whose largest entries, in the scaled equations, are given."""
    # An entry that underflowed to zero there gets the largest scale.
    return np.asarray(power_of_two_scales(np.maximum(largest, math.ulp(0), dtype=np.float64)))


def scaled_column_maxima(block: Reals, row_scales: Doubles) -> Doubles:
    """Return the largest magnitude in each column of a block whose rows are scaled."""
    sizes = block * row_scales
    return np.abs(sizes, out=sizes).max(axis=0, initial=0)


def _largest_entries(table: Table, grid: Grid) -> tuple[Reals, Reals]:
    """Return the largest magnitude of each equation and of each unknown, on every rank."""
    plan, square = table.plan, table.square
    per_row, per_column = largest = np.zeros((2, plan.size), plan.dtype)
    if not grid.is_spare:
        own_rows, own_columns = (np.zeros(length, plan.dtype) for length in square.shape)
        if _is_by_rows(square):
            find_largest(square, own_rows, own_columns)
        else:
            find_largest(square.T, own_columns, own_rows)
        per_row[table.rows.owned()[: len(own_rows)]] = own_rows
        per_column[table.columns.owned()[: len(own_columns)]] = own_columns
    messages.reduce_to_all(grid.comm, largest, MPI.MAX)
    return (per_column, per_row) if plan.is_transposed else (per_row, per_column)


def _largest_scaled_entries(table: Table, grid: Grid, equation_scales: Doubles) -> Doubles:
    """Return the largest magnitude that each unknown would have in the scaled equations."""
    largest = np.zeros(table.plan.size)
    if not grid.is_spare:
        unknowns, scales = table.own_unknowns(), equation_scales[table.equations.owned(), None]
        a, own_largest = table.augmented[:, : len(unknowns)], np.zeros(len(unknowns))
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
    """Return whether a row is one stretch of memory. ScaLAPACK's tables are stored by columns."""
    return matrix.strides[1] == matrix.itemsize
