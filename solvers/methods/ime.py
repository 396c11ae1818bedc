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
from scipy.linalg import get_blas_funcs

from solvemeter.kernels._rows import subtract_rows, zero_rows
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix, subtract_product
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.elimination.panel import Panel
from solvemeter.solvers.elimination.pipeline import Pipeline
from solvemeter.solvers.methods.driver import PanelMethod
from solvemeter.solvers.resilience.checksums import Checksums, encode_onto_spares
from solvemeter.solvers.resilience.weights import checksum_weights


class Ime(PanelMethod):
    """The inhibition method, protected by checksums on spare ranks."""

    name, title = "ime", "IMe"
    protection, recovers_inexactly = Checksums, True
    is_transposed = True

    def spare_ranks(self, grid: tuple[int, int], tolerance: int) -> int:
        return tolerance * grid[0]

    def spare_position(self, plan: Plan, spare: int) -> tuple[int, int]:
        """Return a spare's process row and column. Spares extend each process row to the right."""
        row, place = divmod(spare, plan.tolerance)
        return row, plan.grid[1] + place

    def protected_groups(self, plan: Plan) -> list[list[int]]:
        rows: list[list[int]] = [[] for _ in range(plan.grid[0])]
        for rank in range(plan.ranks):
            rows[(plan.position(rank) or (0, 0))[0]].append(rank)
        return rows

    def catch_ups(self, plan: Plan) -> int:
        return (plan.steps - 1) // plan.grid[1]

    def work_left(self, fraction: float) -> float:
        return fraction**2 * (3 - 2 * fraction)

    def buffer_entries(self, plan: Plan) -> int:
        height, width = (axis.count for axis in plan.axes(0, 0))
        return super().buffer_entries(plan) + (4 * height + 2 * width) * plan.block

    def eliminate(self, matrix: LocalMatrix, pipeline: Pipeline) -> None:
        plan, state, every_column = matrix.plan, matrix.state, matrix.columns.span(0)
        while state.step < plan.steps:
            # T[I, G] ← T[I, G] + E·T[retired, G], for the rows I that are left and the next group G
            if state.window == state.step * plan.block:
                _catch_up(matrix, pipeline)
            window = matrix.columns.span(0, state.window)

            # P·[T[J, J]; T[I, J]] = [L₁₁; L₂₁]·U₁₁, for the panel's columns J and the rows I below
            for panel in pipeline.panels(state.window):
                # T ← P·T
                pivot_rows = pipeline.swap(panel, every_column)[:, window]

                # T[J, J] ← identity, T[I, J] ← 0
                _pass_to_e(matrix, pipeline.grid, panel, pivot_rows)

                # T[J, window] ← L₁₁⁻¹·T[J, window]
                pipeline.solve_triangular(panel, pivot_rows)

                # T[I, window] ← T[I, window] - L₂₁·T[J, window]
                pipeline.update(panel, pivot_rows, window, _ends_with(matrix, pipeline.grid, panel))

                # T[J, J] is L₁₁⁻¹, which leaves room for U₁₁
                _keep_u11(matrix, pipeline.grid, panel, pivot_rows)

    def solve_carried(self, matrix: LocalMatrix, grid: Grid) -> Reals:
        return _solution_from(matrix, matrix.own_part_of_rhs())

    def solve_further(self, matrix: LocalMatrix, grid: Grid, b: Reals) -> Reals:
        return _solution_from(matrix, _replay(matrix, grid, b))

    def keeps_factors(self, plan: Plan) -> bool:
        return True

    def live_blocks(self, matrix: LocalMatrix) -> list[Reals]:
        if matrix.state.has_whole_factors:
            return [matrix.local]
        return [matrix.local[matrix.rows.span(matrix.plan.panel_columns(matrix.state.step)[0])]]


def _catch_up(matrix: LocalMatrix, pipeline: Pipeline) -> None:
    """Bring the next group of panels up to date, and extend the window to include it.

    A group has one panel for each process column, and the window is the leading columns that the
    steps update. The first group needs no product.
    """
    plan, grid, retired = matrix.plan, pipeline.grid, matrix.state.window
    window = min(plan.size, retired + plan.group_width)
    if retired:
        assert pipeline.workspace.catch_up
        pipeline.observer.begin_catch_up(matrix.state.step)
        pipeline.begin("catch-up")
        negated_product = pipeline.workspace.catch_up.negated_product(grid, retired)
        encode_onto_spares(plan, grid, negated_product)
        pipeline.observer.reach_middle_of_catch_up(retired // plan.group_width)
        pipeline.before_changes()
        group = matrix.local[matrix.rows.span(retired), matrix.columns.span(retired, window)]
        subtract_rows(group, negated_product[:, : group.shape[1]])
    matrix.state.window = window


def _pass_to_e(matrix: LocalMatrix, grid: Grid, panel: Panel, pivot_rows: Reals) -> None:
    """Turn the panel's columns into columns of E: the identity on top, and zeros below.

    E is the part of IMe's table that accumulates the solution. The identity goes into `pivot_rows`,
    the panel's rows of the window, and the zeros into `matrix`. A spare adjusts its checksum to
    match.
    """
    if grid.is_spare:
        # The old panel may stay in the checksum: the update cancels it, and leaves U₁₁ at its top.
        _add_weighted_identity(matrix, grid, panel, pivot_rows, 1)
    elif matrix.columns.owns(panel.start):
        columns = matrix.columns.span(panel.start, panel.stop)
        pivot_rows[:, columns] = np.identity(panel.width)
        zero_rows(matrix.local[matrix.rows.span(panel.stop), columns])


def _ends_with(matrix: LocalMatrix, grid: Grid, panel: Panel) -> bool:
    """Return whether this rank's part of the window ends with the panel's columns.

    The pivot rows then end in the lower triangle L₁₁⁻¹, whose zeros the update can skip. The result
    is False on a spare.
    """
    is_last = matrix.columns.before(panel.stop) == matrix.columns.before(matrix.state.window)
    return is_last and matrix.columns.owns(panel.start) and not grid.is_spare


def _keep_u11(matrix: LocalMatrix, grid: Grid, panel: Panel, pivot_rows: Reals) -> None:
    """Store U₁₁ in the upper triangle of the panel's diagonal block, for later right-hand sides.

    Only the block's owner stores it. A spare instead takes the identity that `_pass_to_e` added out
    of its checksum.
    """
    if grid.is_spare:
        _add_weighted_identity(matrix, grid, panel, pivot_rows, -1)
    elif (diagonal := matrix.diagonal_block(panel.start, panel.stop)) is not None:
        np.copyto(diagonal, panel.lu11, where=np.tri(panel.width, dtype=bool).T)


def _add_weighted_identity(
    matrix: LocalMatrix, grid: Grid, panel: Panel, pivot_rows: Reals, sign: int
) -> None:
    """Add `sign` times the weighted identity to a spare's checksum of the panel's diagonal block.

    The checksum is changed in `pivot_rows`. The weight is that of the panel's process column in
    this spare's checksum.
    """
    (owner, *_), columns = matrix.columns.locate(np.arange(panel.start, panel.stop))
    width = matrix.plan.grid[1]
    weight = checksum_weights(matrix.plan.tolerance, width)[grid.along_row.rank - width, owner]
    pivot_rows[np.arange(panel.width), columns] += sign * weight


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
        multipliers[:] = _divide_by_u11(multipliers, diagonal)
    messages.broadcast(grid.along_row, multipliers, columns.owner(start))
    if grid.is_spare:
        return
    in_window = columns.span(0, window)
    subtract_product(row[in_window], matrix.local[rows.span(start, stop), in_window].T, multipliers)
    if diagonal is not None:  # In the diagonal block, use L₁₁⁻¹ and skip the U₁₁ above it.
        row[panel] = -multipliers
        subtract_product(row[panel], np.tril(diagonal, -1).T, multipliers)


def _divide_by_u11(row: Reals, diagonal: Reals) -> Reals:
    """Return U₁₁⁻ᵀ·`row`, where U₁₁ is the upper triangle of `diagonal`.

    A recovery can round a tiny pivot to zero. BLAS's solve then gives an x that is not finite,
    which every rank sees. LAPACK's solve would raise an error on this rank alone.
    """
    quotient: Reals = get_blas_funcs("trsm", (diagonal, row))(1, diagonal, row, trans_a=True)
    return quotient
