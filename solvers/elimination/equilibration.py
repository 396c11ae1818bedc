"""Scaling IMe's table by powers of two, which rounds nothing."""

import numpy as np

from solvemeter.kernels._rows import find_largest
from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.distribution.table import Table


def equilibrate(table: Table, grid: Grid) -> Doubles:
    """Bring the largest entry of each equation, then of each unknown, to between 1/2 and 1.

    The solution of the scaled system, times the factors returned, solves the original one.
    """
    size, dtype = table.plan.size, table.plan.dtype
    own_unknowns = table.rows.span(0, size)
    transposed = table.local[own_unknowns]
    per_unknown = np.zeros(transposed.shape[0], dtype)
    per_equation = np.zeros(transposed.shape[1], dtype)

    if not grid.is_spare:
        find_largest(transposed, per_unknown, per_equation)
        messages.reduce_to_all(grid.along_column, per_equation, MPI.MAX)
        equation_scales = power_of_two_scales(per_equation)
        if (equation_scales != 1).any():
            table.local *= equation_scales
            find_largest(transposed, per_unknown, per_equation)

    messages.reduce_to_all(grid.along_row, per_unknown, MPI.MAX)
    own_scales = power_of_two_scales(per_unknown)
    if (own_scales != 1).any() and not grid.is_spare:
        transposed *= own_scales[:, None]

    unknown_scales = np.zeros(size)
    unknown_scales[table.rows.owned()[own_unknowns]] = own_scales
    messages.reduce_to_all(grid.along_column, unknown_scales)
    return unknown_scales


def power_of_two_scales(largest: Reals) -> Reals:
    limits = np.finfo(largest.dtype)
    exponents = np.clip(-np.frexp(largest)[1], limits.minexp, limits.maxexp - 1)
    scales: Reals = np.ldexp(np.ones_like(largest), exponents)
    return scales
