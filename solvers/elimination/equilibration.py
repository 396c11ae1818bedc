"""Scaling a table by powers of two, which rounds nothing."""

import numpy as np

from solvemeter.kernels._rows import find_largest
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.distribution.table import Table, strips


def equilibrate(table: Table, grid: Grid) -> None:
    """Bring the largest entry of each equation, then of each unknown, to between 1/2 and 1."""
    per_equation, per_unknown = _largest_entries(table, grid)
    equation_scales = power_of_two_scales(per_equation)
    if (equation_scales != 1).any():
        if not grid.is_spare:
            table.augmented[:] *= equation_scales[table.equations.owned(), None]
        _, per_unknown = _largest_entries(table, grid)

    unknown_scales = power_of_two_scales(per_unknown)
    if (unknown_scales != 1).any() and not grid.is_spare:
        own_scales = unknown_scales[table.own_unknowns()]
        table.augmented[:, : len(own_scales)] *= own_scales
    table.ledger.equation_scales[:] = equation_scales
    table.ledger.unknown_scales[:] = unknown_scales


def measure_equations(table: Table, grid: Grid) -> None:
    """Enter the 1-norm of each equation in the ledger."""
    norms = np.zeros(table.plan.size)
    if not grid.is_spare:
        square, own_norms = table.square, np.zeros(table.equations.count)
        weights = (1 / table.ledger.unknown_scales[table.own_unknowns()]).astype(square.dtype)
        for strip in strips(*square.shape):
            if table.plan.is_transposed:
                own_norms += weights[strip] @ abs(square[strip])
            else:
                own_norms[strip] = abs(square[strip]) @ weights
        norms[table.equations.owned()] = own_norms
    messages.reduce_to_all(grid.comm, norms)
    table.ledger.equation_norms = norms


def power_of_two_scales(largest: Reals) -> Reals:
    limits = np.finfo(largest.dtype)
    exponents = np.clip(-np.frexp(largest)[1], limits.minexp, limits.maxexp - 1)
    scales: Reals = np.ldexp(np.ones_like(largest), exponents)
    return scales


def _largest_entries(table: Table, grid: Grid) -> tuple[Reals, Reals]:
    """Of each equation and of each unknown, on every rank."""
    plan, square = table.plan, table.square
    per_row, per_column = largest = np.zeros((2, plan.size), plan.dtype)
    if not grid.is_spare:
        own_rows, own_columns = (np.zeros(length, plan.dtype) for length in square.shape)
        find_largest(square, own_rows, own_columns)
        per_row[table.rows.owned()[: len(own_rows)]] = own_rows
        per_column[table.columns.owned()[: len(own_columns)]] = own_columns
    messages.reduce_to_all(grid.comm, largest, MPI.MAX)
    return (per_column, per_row) if plan.is_transposed else (per_row, per_column)
