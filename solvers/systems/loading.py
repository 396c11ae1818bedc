"""Filling a rank's share of [A | b] from a system, a strip at a time."""

import numpy as np

from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.layout import Axis
from solvemeter.solvers.distribution.table import strips
from solvemeter.solvers.systems.base import System


def load_system(
    system: System,
    grid: Grid,
    share: Reals,
    equations: Axis,
    unknowns: Axis,
    *,
    transposed: bool = False,
) -> None:
    """Fill `share`, whose rows are `equations`. `transposed` says that they lie across the grid."""
    rows = equations.owned()
    columns, rhs_numbers = np.split(unknowns.owned(), [unknowns.before(system.size)])
    rhs, x = system.rhs(rows), system.known_solution()
    products = np.zeros((len(rows), system.nrhs))

    for strip in strips(len(rows), len(columns)):
        entries = system.entries(rows[strip], columns)
        share[strip, : len(columns)] = entries
        if rhs is None and x is not None:
            products[strip] = entries @ x[columns]

    if rhs is None:
        messages.reduce_to_all(grid.along_column if transposed else grid.along_row, products)
        rhs = products
    share[:, len(columns) :] = rhs[:, rhs_numbers - system.size]
