"""Recursive LU of a tall panel with partial pivoting, on one rank or shared by a process column.

Every rank of the process column holds the same square top block, above its own rows:

    top         width × width     becomes L₁₁ and U₁₁
    own rows    any × width       become this rank's part of L₂₁

The ranks therefore run the same serial algorithm, and communicate only to choose each pivot. The
panel is stored by rows, which suits the update. The pivot search needs columns, so it works on
copies of narrow strips that fit in the cache.
"""

from collections.abc import Callable

from numpy.typing import DTypeLike

from solvemeter.kernels._dense import solve_unit_lower
from solvemeter.kernels._panel import Pivoting, factor_strip
from solvemeter.kernels._rows import copy_in_tiles
from solvemeter.kernels.arrays import Reals, allocate_matrix
from solvemeter.kernels.products import Multiplier

STRIP_WIDTH = 32


class PanelFactorer:
    """The recursive LU of panels with up to `max_rows` rows, with its scratch space."""

    def __init__(self, max_rows: int, dtype: DTypeLike, multiplier: Multiplier) -> None:
        self._multiplier = multiplier
        self.scratch = allocate_matrix(STRIP_WIDTH, max_rows, dtype).T

    def factor(
        self, panel: Reals, columns: slice, pivoting_of: Callable[[slice], Pivoting]
    ) -> None:
        """Overwrite the given columns of `panel` with their LU factors. A zero pivot stays in U₁₁.

        Only the rows from `columns.start` down are factored, and they must already have the updates
        from earlier columns. `pivoting_of` returns the `Pivoting` for a strip of the columns. Row
        interchanges are applied to all columns of `panel`.
        """
        start, stop = columns.start, columns.stop
        if stop - start <= STRIP_WIDTH:
            strip = self.scratch[: len(panel) - start, : stop - start]
            copy_in_tiles(strip, panel[start:, columns])
            factor_strip(strip, panel, start, pivoting_of(columns))
            copy_in_tiles(panel[start:, columns], strip)
            return
        middle = start + -(-(stop - start) // (2 * STRIP_WIDTH)) * STRIP_WIDTH
        left, right = slice(start, middle), slice(middle, stop)
        self.factor(panel, left, pivoting_of)
        solve_unit_lower(panel[left, left], panel[left, right])
        self._multiplier.subtract(panel[middle:, right], panel[middle:, left], panel[left, right])
        self.factor(panel, right, pivoting_of)
