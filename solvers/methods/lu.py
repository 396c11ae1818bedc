"""Right-looking LU with partial pivoting on the table [A | b].

The right-hand sides are carried along, so L is not kept and finished columns are never swapped.
"""

import numpy as np

from solvemeter.kernels._dense import solve_unit_lower, solve_upper, subtract_product
from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.table import Table
from solvemeter.solvers.elimination.pipeline import Pipeline
from solvemeter.solvers.methods.driver import PanelMethod
from solvemeter.solvers.resilience.parity import Parity


class Lu(PanelMethod):
    name, title = "lu", "LU"
    protection, keeps_snapshots = Parity, True

    def eliminate(self, table: Table, pipeline: Pipeline) -> None:
        rows, columns = table.rows, table.columns
        # P·[A₁₁; A₂₁] = [L₁₁; L₂₁]·U₁₁
        for panel in pipeline.panels():
            right = columns.span(panel.stop)

            # [A₁₂; A₂₂] ← P·[A₁₂; A₂₂]
            a12 = pipeline.swap(panel, right)

            # A₁₁ ← U₁₁
            if rows.owns(panel.start) and columns.owns(panel.start):
                diagonal = (panel.start, panel.stop)
                table.local[rows.span(*diagonal), columns.span(*diagonal)] = panel.lu11

            # A₁₂ ← U₁₂ = L₁₁⁻¹·A₁₂
            solve_unit_lower(panel.lu11, a12)

            # A₂₂ ← A₂₂ - L₂₁·U₁₂
            pipeline.update(panel, a12, right)

    def own_part_of_solution(self, table: Table, grid: Grid) -> Doubles:
        """Back substitution. Each unknown is returned on one rank, and is zero on the others."""
        plan, rows, columns = table.plan, table.rows, table.columns
        solution = np.zeros((plan.size, plan.nrhs))
        own_rhs = columns.span(plan.size)
        rhs_numbers = columns.owned()[own_rhs] - plan.size
        x_by_column = np.zeros((own_rhs.start, plan.nrhs), plan.dtype)

        for step in reversed(range(plan.steps)):
            start, stop = plan.panel_columns(step)
            diagonal, right = columns.span(start, stop), columns.span(stop, plan.size)
            x1 = np.zeros((stop - start, plan.nrhs), plan.dtype)
            if rows.owns(start):
                # x₁ = U₁₁⁻¹·(b₁ - U₁₂·x₂)
                u = table.local[rows.span(start, stop)]
                x1[:, rhs_numbers] = u[:, own_rhs]
                subtract_product(x1, u[:, right], x_by_column[right])
                messages.reduce_to(grid.along_row, x1, columns.owner(start))
                if columns.owns(start):
                    solve_upper(u[:, diagonal], x1)
                    solution[start:stop] = x1
            if columns.owns(start):
                messages.broadcast(grid.along_column, x1, rows.owner(start))
                x_by_column[diagonal] = x1
        return solution

    def live_blocks(self, table: Table) -> list[Reals]:
        """The finished rows of U, and the trailing matrix."""
        plan, step = table.plan, table.ledger.step
        finished = [plan.panel_columns(earlier) for earlier in range(step)]
        trailing = (plan.panel_columns(step)[0], plan.size)
        return [
            table.local[table.rows.span(start, stop), table.columns.span(start)]
            for start, stop in [*finished, trailing]
        ]
