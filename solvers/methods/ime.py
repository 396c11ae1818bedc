"""The blocked, pivoted inhibition method on the table T = [Aᵀ; bᵀ].

Each step passes one panel of columns from K, the part still to be inhibited, to E, the part that
accumulates the solution, and updates both. There is no back substitution.
"""

import numpy as np

from solvemeter.kernels._dense import solve_unit_lower
from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.distribution.table import Table
from solvemeter.solvers.elimination.equilibration import equilibrate
from solvemeter.solvers.elimination.panel import Panel
from solvemeter.solvers.elimination.pipeline import Pipeline
from solvemeter.solvers.methods.driver import PanelMethod
from solvemeter.solvers.resilience.checksums import Checksums
from solvemeter.solvers.resilience.weights import checksum_weights


class Ime(PanelMethod):
    name, title = "ime", "IMe"
    protection, recovers_inexactly = Checksums, True
    is_transposed = True

    def spare_ranks(self, grid: tuple[int, int], tolerance: int) -> int:
        return tolerance * grid[0]

    def spare_position(self, plan: Plan, spare: int) -> tuple[int, int]:
        """Spares extend the process rows."""
        row, place = divmod(spare, plan.tolerance)
        return row, plan.grid[1] + place

    def protected_groups(self, plan: Plan) -> list[list[int]]:
        rows: list[list[int]] = [[] for _ in range(plan.grid[0])]
        for rank in range(plan.ranks):
            rows[(plan.position(rank) or (0, 0))[0]].append(rank)
        return rows

    def work_left(self, rows: float) -> float:
        return rows**2

    def prepare(self, table: Table, grid: Grid) -> None:
        """Checksums add up columns of T, so without a common scale the small ones would drown."""
        table.ledger.unknown_scales = equilibrate(table, grid)

    def eliminate(self, table: Table, pipeline: Pipeline) -> None:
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

    def own_part_of_solution(self, table: Table, grid: Grid) -> Doubles:
        """The last rows hold -xᵀ in pivot order. Entries of other ranks are left zero."""
        plan, ledger = table.plan, table.ledger
        solution = np.zeros((plan.size, plan.nrhs))
        own_rhs = table.rows.span(plan.size)
        unknowns = ledger.row_order[table.columns.owned()]
        rhs_numbers = table.rows.owned()[own_rhs] - plan.size
        solution[np.ix_(unknowns, rhs_numbers)] = -table.local[own_rhs].T
        return solution * ledger.unknown_scales[:, None]

    def live_blocks(self, table: Table) -> list[Reals]:
        return [table.unpivoted_rows()]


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
