"""Right-looking LU with partial pivoting on the table [A | b].

Finished columns are never swapped, and L is stored only where the factors are kept.
"""

from solvemeter.kernels._rows import copy_block
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.table import Table
from solvemeter.solvers.elimination.panel import Panel
from solvemeter.solvers.elimination.pipeline import Pipeline
from solvemeter.solvers.methods import lu_substitution as substitution
from solvemeter.solvers.methods.panel_method import PanelMethod
from solvemeter.solvers.resilience.parity import Parity


class Lu(PanelMethod):
    name, title = "lu", "LU"
    protection, keeps_snapshots = Parity, True

    def eliminate(self, table: Table, pipeline: Pipeline) -> None:
        # P·[A₁₁; A₂₁] = [L₁₁; L₂₁]·U₁₁
        for panel in pipeline.panels(table.plan.size):
            right = table.columns.span(panel.stop)

            # [A₁₂; A₂₂] ← P·[A₁₂; A₂₂]
            a12 = pipeline.swap(panel, right)

            # A₁₂ ← U₁₂ = L₁₁⁻¹·A₁₂
            pipeline.solve_triangular(panel, a12)

            # A₂₂ ← A₂₂ - L₂₁·U₁₂
            pipeline.update(panel, a12, right)

            # [A₁₁; A₂₁] ← their factors
            _store(table, panel)

    def solve_carried(self, table: Table, grid: Grid) -> Reals:
        return substitution.solve_u(table, grid, table.own_part_of_rhs())

    def solve_further(self, table: Table, grid: Grid, b: Reals) -> Reals:
        if table.plan.is_transposed:  # P·Aᵀ = L·U
            z = substitution.solve_u_transposed(table, grid, b)
            return substitution.solve_l_transposed(table, grid, z)
        return substitution.solve_u(table, grid, substitution.solve_l(table, grid, b))

    def live_blocks(self, table: Table) -> list[Reals]:
        """All of it where L is kept; otherwise the finished rows of U, and the trailing matrix."""
        plan, step = table.plan, table.ledger.step
        if plan.keeps_factors and table.ledger.has_whole_factors:
            return [table.local]
        finished = [plan.panel_columns(earlier) for earlier in range(step)]
        trailing = (plan.panel_columns(step)[0], plan.size)
        return [
            table.local[table.rows.span(start, stop), table.columns.span(start)]
            for start, stop in [*finished, trailing]
        ]


def _store(table: Table, panel: Panel) -> None:
    if (diagonal := table.diagonal_block(panel.start, panel.stop)) is not None:
        copy_block(diagonal, panel.lu11)
    if table.plan.keeps_factors and table.columns.owns(panel.start):
        columns = table.columns.span(panel.start, panel.stop)
        copy_block(table.local[table.rows.span(panel.stop), columns], panel.l21)
