"""The blocked, pivoted inhibition method on the table T = [Aᵀ; bᵀ].

Each step passes one panel of columns from K, the part still to be inhibited, to E, the part that
accumulates the solution, and updates both. There is no back substitution.
"""

import numpy as np

from solvemeter.kernels._dense import solve_unit_lower
from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.table import Table
from solvemeter.solvers.elimination.equilibration import equilibrate
from solvemeter.solvers.elimination.panel import Panel
from solvemeter.solvers.elimination.pipeline import Pipeline
from solvemeter.solvers.resilience.weights import checksum_weights
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.loading import load_system


def load(table: Table, grid: Grid, system: System) -> None:
    load_system(system, grid, table.local.T, table.columns, table.rows, transposed=True)


def prepare(table: Table, grid: Grid) -> None:
    """Checksums add up columns of T, so without a common scale the small ones would drown."""
    table.ledger.unknown_scales = equilibrate(table, grid)


def eliminate(table: Table, pipeline: Pipeline) -> None:
    every_column = table.columns.span(0)
    # P·[T[J, J]; T[I, J]] = [L₁₁; L₂₁]·U₁₁, for the panel's columns J and the rows I below them
    for panel in pipeline.panels():
        # T ← P·T
        pivot_rows = pipeline.swap(panel, every_column)

        # T[J, J] ← identity, T[I, J] ← 0
        _pass_to_e(table, pipeline.grid, panel, pivot_rows)

        # T[J, :] ← L₁₁⁻¹·T[J, :]
        solve_unit_lower(panel.lu11, pivot_rows)

        # T[I, :] ← T[I, :] - L₂₁·T[J, :]
        pipeline.update(panel, pivot_rows, every_column)


def _pass_to_e(table: Table, grid: Grid, panel: Panel, pivot_rows: Reals) -> None:
    (owner, *_), columns = table.columns.locate(np.arange(panel.start, panel.stop))
    span = slice(columns[0], columns[-1] + 1)
    if grid.is_spare:
        # The old panel may stay in the checksum: the update cancels it.
        width = table.plan.grid[1]
        weight = checksum_weights(table.plan.tolerance, width)[grid.along_row.rank - width, owner]
        pivot_rows[np.arange(panel.width), columns] += weight
    elif table.columns.owns(panel.start):
        pivot_rows[:, span] = np.identity(panel.width)
        table.local[table.rows.span(panel.stop), span] = 0


def own_part_of_solution(table: Table, grid: Grid) -> Doubles:
    """The last rows hold -xᵀ in pivot order. Entries held by other ranks are returned as zero."""
    plan, ledger = table.plan, table.ledger
    solution = np.zeros((plan.size, plan.nrhs))
    own_rhs = table.rows.span(plan.size)
    unknowns = ledger.row_order[table.columns.owned()]
    rhs_numbers = table.rows.owned()[own_rhs] - plan.size
    solution[np.ix_(unknowns, rhs_numbers)] = -table.local[own_rhs].T
    return solution * ledger.unknown_scales[:, None]


def live_blocks(table: Table) -> list[Reals]:
    """What the rest of the solve still reads: the rows that have not been pivots."""
    first_row = table.plan.panel_columns(table.ledger.step)[0]
    return [table.local[table.rows.span(first_row)]]
