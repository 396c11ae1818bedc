"""IMe's steps and catch-ups again, on new right-hand sides alone: O(n²), from the retired rows.

The deferred, pivoted inhibition method on the table T = [Aᵀ; bᵀ].

Each step passes one panel of columns from K, the part still to be inhibited, to E, the part that
accumulates the solution. There is no back substitution. Since K = E·Aᵀ, a column of K is left as it
was, apart from swaps, until its turn comes, and is then caught up in one product. The steps update
only the window: E, and the group of panels that was caught up last.
"""

import numpy as np
from scipy.linalg import get_blas_funcs

from solvemeter.kernels._rows import subtract_rows, zero_rows
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import Table, subtract_product
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.elimination.panel import Panel
from solvemeter.solvers.elimination.pipeline import Pipeline
from solvemeter.solvers.methods.driver import PanelMethod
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


def replay(table: Table, grid: Grid, b: Reals) -> Reals:
    """What the elimination would have made of `b`, as parts that add up over the ranks.

    Meanwhile a rank holds a part of the entries that lie below its own columns.
    """
    plan, own_columns = table.plan, table.columns.owned()
    row = b[own_columns] * (table.rows.process == 0)
    for start, stop in plan.panels():
        if start % plan.group_width == 0:
            window = min(plan.size, start + plan.group_width)
            _replay_catch_up(table, grid, row, start, window)
        _step(table, grid, row, start, stop, window)
    result = np.zeros_like(b)
    if not grid.is_spare:
        result[own_columns] = row
    return result


def _replay_catch_up(table: Table, grid: Grid, row: Reals, retired: int, window: int) -> None:
    """row[G] += row[retired]·T[retired, G]"""
    e, group = table.columns.span(0, retired), table.columns.span(retired, window)
    negated = np.zeros((retired, row.shape[1]), row.dtype)
    if not grid.is_spare:
        negated[table.columns.owned()[e]] = -row[e]
    messages.reduce_to_all(grid.comm, negated)
    if not grid.is_spare:
        rows = table.rows.span(0, retired)
        subtract_product(row[group], table.local[rows, group].T, negated[table.rows.owned()[rows]])


def _step(table: Table, grid: Grid, row: Reals, start: int, stop: int, window: int) -> None:
    """l = row[J]·U₁₁⁻¹; row[J] ← 0; row[window] -= l·T[J, window]"""
    rows, columns, panel = table.rows, table.columns, table.columns.span(start, stop)
    multipliers = np.zeros((stop - start, row.shape[1]), row.dtype)
    diagonal = None if grid.is_spare else table.diagonal_block(start, stop)
    if columns.owns(start) and not grid.is_spare:
        multipliers[:], row[panel] = row[panel], 0
        messages.reduce_to(grid.along_column, multipliers, rows.owner(start))
    if not rows.owns(start):
        return
    if diagonal is not None:
        multipliers[:] = _divide_by_u11(multipliers, diagonal)
    messages.broadcast(grid.along_row, multipliers, columns.owner(start))
    if grid.is_spare:
        return
    in_window = columns.span(0, window)
    subtract_product(row[in_window], table.local[rows.span(start, stop), in_window].T, multipliers)
    if diagonal is not None:  # There the factor is L₁₁⁻¹ alone, without the U₁₁ above it.
        row[panel] = -multipliers
        subtract_product(row[panel], np.tril(diagonal, -1).T, multipliers)


def _divide_by_u11(row: Reals, diagonal: Reals) -> Reals:
    """A recovery can round a tiny pivot to zero. Then x is not finite, which every rank sees.

    So this is BLAS's solve: LAPACK's would raise on this rank alone.
    """
    quotient: Reals = get_blas_funcs("trsm", (diagonal, row))(1, diagonal, row, trans_a=True)
    return quotient
