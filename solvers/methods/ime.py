"""The deferred, pivoted inhibition method on the table T = [Aᵀ; bᵀ].

Each step passes one panel of columns from K, the part still to be inhibited, to E, the part that
accumulates the solution. There is no back substitution. Since K = E·Aᵀ, a column of K is left as it
was, apart from swaps, until its turn comes, and is then caught up in one product. The steps update
only the window: E, and the group of panels that was caught up last.
"""

import numpy as np

from solvemeter.kernels._rows import subtract_rows, zero_rows
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.distribution.table import Table
from solvemeter.solvers.elimination.panel import Panel
from solvemeter.solvers.elimination.pipeline import Pipeline
from solvemeter.solvers.methods.ime_replay import replay
from solvemeter.solvers.methods.panel_method import PanelMethod
from solvemeter.solvers.resilience.checksums import Checksums, encode_onto_spares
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

    def catch_ups(self, plan: Plan) -> int:
        return (plan.steps - 1) // plan.grid[1]

    def work_left(self, share: float) -> float:
        return share**2 * (3 - 2 * share)

    def buffer_entries(self, plan: Plan) -> int:
        height, width = (axis.count for axis in plan.axes(0, 0))
        return super().buffer_entries(plan) + (4 * height + 2 * width) * plan.block

    def eliminate(self, table: Table, pipeline: Pipeline) -> None:
        plan, ledger, every_column = table.plan, table.ledger, table.columns.span(0)
        while ledger.step < plan.steps:
            # T[I, G] ← T[I, G] + E·T[retired, G], for the rows I that are left and the next group G
            if ledger.window == ledger.step * plan.block:
                _catch_up(table, pipeline)
            window = table.columns.span(0, ledger.window)

            # P·[T[J, J]; T[I, J]] = [L₁₁; L₂₁]·U₁₁, for the panel's columns J and the rows I below
            for panel in pipeline.panels(ledger.window):
                # T ← P·T
                pivot_rows = pipeline.swap(panel, every_column)[:, window]

                # T[J, J] ← identity, T[I, J] ← 0
                _pass_to_e(table, pipeline.grid, panel, pivot_rows)

                # T[J, window] ← L₁₁⁻¹·T[J, window]
                pipeline.solve_triangular(panel, pivot_rows)

                # T[I, window] ← T[I, window] - L₂₁·T[J, window]
                pipeline.update(panel, pivot_rows, window, _ends_with(table, pipeline.grid, panel))

                # T[J, J] is L₁₁⁻¹, which leaves room for U₁₁
                _keep_u11(table, pipeline.grid, panel, pivot_rows)

    def solve_carried(self, table: Table, grid: Grid) -> Reals:
        return _solution_from(table, table.own_part_of_rhs())

    def solve_further(self, table: Table, grid: Grid, b: Reals) -> Reals:
        return _solution_from(table, replay(table, grid, b))

    def keeps_factors(self, plan: Plan) -> bool:
        return True

    def live_blocks(self, table: Table) -> list[Reals]:
        if table.ledger.has_whole_factors:
            return [table.local]
        return [table.local[table.rows.span(table.plan.panel_columns(table.ledger.step)[0])]]


def _catch_up(table: Table, pipeline: Pipeline) -> None:
    plan, grid, retired = table.plan, pipeline.grid, table.ledger.window
    window = min(plan.size, retired + plan.group_width)
    if retired:
        assert pipeline.workspace.catch_up
        pipeline.observer.begin_catch_up(table.ledger.step)
        pipeline.begin("catch-up")
        negated_product = pipeline.workspace.catch_up.negated_product(grid, retired)
        encode_onto_spares(plan, grid, negated_product)
        pipeline.observer.reach_middle_of_catch_up(retired // plan.group_width)
        pipeline.before_changes()
        group = table.local[table.rows.span(retired), table.columns.span(retired, window)]
        subtract_rows(group, negated_product[:, : group.shape[1]])
    table.ledger.window = window


def _pass_to_e(table: Table, grid: Grid, panel: Panel, pivot_rows: Reals) -> None:
    if grid.is_spare:
        # The old panel may stay in the checksum: the update cancels it, and leaves U₁₁ at its top.
        _add_weighted_identity(table, grid, panel, pivot_rows, 1)
    elif table.columns.owns(panel.start):
        columns = table.columns.span(panel.start, panel.stop)
        pivot_rows[:, columns] = np.identity(panel.width)
        zero_rows(table.local[table.rows.span(panel.stop), columns])


def _ends_with(table: Table, grid: Grid, panel: Panel) -> bool:
    """Whether this rank's part of the window ends with the panel, which now holds L₁₁⁻¹."""
    is_last = table.columns.before(panel.stop) == table.columns.before(table.ledger.window)
    return is_last and table.columns.owns(panel.start) and not grid.is_spare


def _keep_u11(table: Table, grid: Grid, panel: Panel, pivot_rows: Reals) -> None:
    if grid.is_spare:
        _add_weighted_identity(table, grid, panel, pivot_rows, -1)
    elif (diagonal := table.diagonal_block(panel.start, panel.stop)) is not None:
        np.copyto(diagonal, panel.lu11, where=np.tri(panel.width, dtype=bool).T)


def _add_weighted_identity(
    table: Table, grid: Grid, panel: Panel, pivot_rows: Reals, sign: int
) -> None:
    """To a spare's checksum of T[J, J]."""
    (owner, *_), columns = table.columns.locate(np.arange(panel.start, panel.stop))
    width = table.plan.grid[1]
    weight = checksum_weights(table.plan.tolerance, width)[grid.along_row.rank - width, owner]
    pivot_rows[np.arange(panel.width), columns] += sign * weight


def _solution_from(table: Table, eliminated_rhs: Reals) -> Reals:
    """A right-hand side ends as -x, in pivot order."""
    x = np.empty_like(eliminated_rhs)
    x[table.ledger.row_order] = -eliminated_rhs
    return x
