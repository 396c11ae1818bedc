"""The inhibition method (IMe) in a blocked, pivoted and deferred form, on the table T = [Aᵀ; bᵀ].

Each step passes one panel of columns from K, the part still to be inhibited, to E, the part that
accumulates the solution. The rows of a finished step are called retired. There is no back
substitution.

Since K = E·Aᵀ, a column of K is only swapped until its turn comes, and is then brought up to date
in one product, the catch-up. A catch-up handles a group G of one panel per process column. The
steps update only the window: E, and the group that was caught up last.

For a new right-hand side, `_replay` repeats the steps and catch-ups on that row alone, from the
retired rows, in O(n²). docs/explanation/solvers.md describes the method.
"""

import numpy as np

from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import (
    LocalMatrix,
    solve_triangle,
    subtract_product,
)
from solvemeter.solvers.elimination.catch_up import TERMS_IN_FLIGHT
from solvemeter.solvers.elimination.pipeline import Pipeline, Workspace
from solvemeter.solvers.elimination.table import Table
from solvemeter.solvers.methods import ime_check
from solvemeter.solvers.methods.driver import PanelMethod
from solvemeter.solvers.resilience.checksums import Checksums
from solvemeter.solvers.resilience.weights import checksum_weights


class Ime(PanelMethod):
    """The inhibition method, protected by checksums on spare ranks."""

    name, title, protections = "ime", "IMe", ("checksums",)
    protection, recovers_inexactly = Checksums, True
    max_protected_ranks = 2**31 - 1
    is_transposed = needs_factors = True
    take_row_sums = staticmethod(ime_check.take_row_sums)
    find_mismatch = staticmethod(ime_check.find_mismatch)

    def spare_ranks(self, grid: tuple[int, int], tolerance: int) -> int:
        return tolerance * grid[0]

    def spare_position(self, plan: DensePlan, spare: int) -> tuple[int, int]:
        """Return a spare's process row and column. Spares extend each process row to the right."""
        row, place = divmod(spare, plan.tolerance)
        return row, plan.grid[1] + place

    def protected_groups(self, plan: DensePlan) -> list[list[int]]:
        rows: list[list[int]] = [[] for _ in range(plan.grid[0])]
        for rank in range(plan.ranks):
            rows[(plan.position(rank) or (0, 0))[0]].append(rank)
        return rows

    def fault_points(self, plan: DensePlan) -> dict[str, int | None]:
        return super().fault_points(plan) | {"catch-up": (plan.steps - 1) // plan.grid[1]}

    def work_left(self, fraction: float) -> float:
        return fraction**2 * (3 - 2 * fraction)

    def buffer_entries(self, plan: DensePlan) -> int:
        height, width = (axis.count for axis in plan.axes(0, 0))
        terms = 2 * min(plan.grid[1] - 1, TERMS_IN_FLIGHT) + 2 + bool(plan.tolerance)
        catch_up = terms * height + (plan.grid[1] + 1) * width
        return super().buffer_entries(plan) + catch_up * plan.block

    def workspace(self, matrix: LocalMatrix, is_spare: bool) -> Workspace:
        weights = checksum_weights(matrix.plan.tolerance, matrix.plan.grid[1])
        return Workspace(matrix, is_spare, weights)

    def eliminate(self, matrix: LocalMatrix, pipeline: Pipeline) -> None:
        plan, state, table = matrix.plan, matrix.state, Table(pipeline)
        while state.step < plan.steps:
            # T[I, G] ← T[I, G] + E·T[retired, G], for the rows I that are left and the next group G
            if state.window == state.step * plan.block:
                table.catch_up()
            window = matrix.columns.span(0, state.window)

            # P·[T[J, J]; T[I, J]] = [L₁₁; L₂₁]·U₁₁, for the panel's columns J and the rows I below
            for panel in pipeline.panels(state.window):
                # T ← P·T
                pivot_rows = pipeline.swap(panel, window, to_last_column=True)
                table.look_ahead(panel)

                # T[J, J] ← identity, T[I, J] ← 0
                table.pass_to_e(panel, pivot_rows)

                # T[J, window] ← L₁₁⁻¹·T[J, window]
                pipeline.solve_triangular(panel, pivot_rows)

                # T[I, window] ← T[I, window] - L₂₁·T[J, window]
                pipeline.update(panel, pivot_rows, window, table.ends_with(panel))

                # T[J, J] is L₁₁⁻¹, which leaves room for U₁₁
                table.keep_u11(panel, pivot_rows)

    def solve_carried(self, matrix: LocalMatrix, grid: Grid) -> Reals:
        return _solution_from(matrix, matrix.own_part_of_rhs())

    def solve_further(self, matrix: LocalMatrix, grid: Grid, b: Reals) -> Reals:
        return _solution_from(matrix, _replay(matrix, grid, b))

    def live_blocks(self, matrix: LocalMatrix) -> list[Reals]:
        if matrix.state.has_whole_factors:
            return [matrix.local]
        return [matrix.local[matrix.rows.span(matrix.plan.panel_columns(matrix.state.step)[0])]]

    def needed_blocks(self, matrix: LocalMatrix) -> list[Reals]:
        rows, columns = matrix.rows, matrix.columns
        start, stop = matrix.plan.panel_columns(matrix.state.step)
        first_of_retired = 0 if matrix.plan.keeps_factors else matrix.state.window
        return [
            matrix.local[rows.span(0, start), columns.span(first_of_retired)],
            matrix.local[rows.span(start), columns.span(0, start)],
            matrix.local[rows.span(start), columns.span(stop)],
        ]


def _solution_from(matrix: LocalMatrix, eliminated_rhs: Reals) -> Reals:
    """Return x from an eliminated right-hand side, which holds -x in pivot order."""
    x = np.empty_like(eliminated_rhs)
    x[matrix.state.row_order] = -eliminated_rhs
    return x


def _replay(matrix: LocalMatrix, grid: Grid, b: Reals) -> Reals:
    """Apply the finished elimination to new right-hand sides `b`, and return this rank's part.

    The parts have the shape of `b`, and add up over the ranks to -x in pivot order. Collective.
    During the replay, each rank holds a partial sum of the entries that would lie below its own
    columns of T.
    """
    plan, own_columns = matrix.plan, matrix.columns.owned()
    row = b[own_columns] * (matrix.rows.process == 0)
    for start, stop in plan.panels():
        if start % plan.group_width == 0:
            window = min(plan.size, start + plan.group_width)
            _replay_catch_up(matrix, grid, row, start, window)
        _replay_step(matrix, grid, row, start, stop, window)
    result = np.zeros_like(b)
    if not grid.is_spare:
        result[own_columns] = row
    return result


def _replay_catch_up(
    matrix: LocalMatrix, grid: Grid, row: Reals, retired: int, window: int
) -> None:
    """Apply one catch-up to a new right-hand side: row[G] += row[retired]·T[retired, G].

    The first `retired` rows are finished, and G is the columns from there up to `window`. `row` is
    changed in place. Collective.
    """
    e, group = matrix.columns.span(0, retired), matrix.columns.span(retired, window)
    negated = np.zeros((retired, row.shape[1]), row.dtype)
    if not grid.is_spare:
        negated[matrix.columns.owned()[e]] = -row[e]
    messages.reduce_to_all(grid.comm, negated)
    if not grid.is_spare:
        rows = matrix.rows.span(0, retired)
        subtract_product(
            row[group], matrix.local[rows, group].T, negated[matrix.rows.owned()[rows]]
        )


def _replay_step(
    matrix: LocalMatrix, grid: Grid, row: Reals, start: int, stop: int, window: int
) -> None:
    """Apply the elimination step of the panel J = [start, stop) to a new right-hand side.

    Collective. `row` has this rank's partial sums, with a line for each of its columns of T. It is
    changed in place, in the columns before `window`:

        l = row[J]·U₁₁⁻¹; row[J] ← 0; row[window] -= l·T[J, window]
    """
    rows, columns, panel = matrix.rows, matrix.columns, matrix.columns.span(start, stop)
    multipliers = np.zeros((stop - start, row.shape[1]), row.dtype)
    diagonal = None if grid.is_spare else matrix.diagonal_block(start, stop)
    if columns.owns(start) and not grid.is_spare:
        multipliers[:], row[panel] = row[panel], 0
        messages.reduce_to(grid.along_column, multipliers, rows.owner(start))
    if not rows.owns(start):
        return
    if diagonal is not None:
        solve_triangle(diagonal.T, multipliers, is_lower=True, is_unit=False)
    messages.broadcast(grid.along_row, multipliers, columns.owner(start))
    if grid.is_spare:
        return
    in_window = columns.span(0, window)
    subtract_product(row[in_window], matrix.local[rows.span(start, stop), in_window].T, multipliers)
    if diagonal is not None:  # In the diagonal block, use L₁₁⁻¹ and skip the U₁₁ above it.
        row[panel] = -multipliers
        subtract_product(row[panel], np.tril(diagonal, -1).T, multipliers)
