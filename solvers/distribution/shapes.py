"""The choice of a process grid and a block size for a solve that names none. It needs no MPI.

The choice depends only on the size and the number of compute ranks. Solves that differ in their
solver, precision or tolerance therefore have the same shape, and can be compared.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from solvemeter.errors import InputError
from solvemeter.solvers.distribution.cost_model import Algorithm, Costs, elimination_seconds

#: The block sizes that are tried. They divide 768, and hold whole tiles of the kernels.
BLOCKS = (32, 48, 64, 96, 128, 192, 256, 384)
# The model is not accurate enough to tell apart grids whose times differ by less than this factor.
_CLEAR_GAIN = 1.05
# The model was checked only on grids with up to this many times as many columns as rows.
_MAX_ASPECT = 16
_FEWEST_STEPS = 4


class Shape(NamedTuple):
    """A process grid, and a block size if the solver has one."""

    grid: tuple[int, int]
    block: int | None


def grids_of(ranks: int, spares_of: Callable[[int], int] = lambda rows: 0) -> list[tuple[int, int]]:
    """Return the grids that use every rank and have no more rows than columns, the squarest first.

    `spares_of` gives the spare ranks that a grid with that many rows needs. Raises `InputError` if
    the spares leave no compute rank.

    >>> grids_of(12), grids_of(12, spares_of=lambda rows: rows)
    ([(3, 4), (2, 6), (1, 12)], [(3, 3), (2, 5), (1, 11)])
    """
    grids = []
    for rows in range(math.isqrt(ranks), 0, -1):
        columns, rest = divmod(ranks - spares_of(rows), rows)
        if rest == 0 and columns >= rows:
            grids.append((rows, columns))
    if not grids:
        needed = spares_of(1) + 1
        raise InputError(f"this tolerance needs at least {needed} ranks; the job has {ranks}")
    return grids


@cache
def squarest_grid(ranks: int) -> tuple[int, int]:
    return grids_of(ranks)[0]


def choose_grid(size: int, grids: list[tuple[int, int]]) -> tuple[int, int]:
    """Return the first of some grids, unless the model finds one of as many ranks clearly quicker.

    A grid that turns some spares into compute ranks would give less protection, and is passed over.
    """
    alike = (grid for grid in grids[1:] if math.prod(grid) == math.prod(grids[0]))
    grids = [grids[0], *(grid for grid in alike if grid[1] <= _MAX_ASPECT * grid[0])]
    seconds = {grid: modelled_seconds(size, grid, choose_block(size, grid)) for grid in grids}
    quickest = min(grids, key=seconds.__getitem__)
    return quickest if seconds[grids[0]] > _CLEAR_GAIN * seconds[quickest] else grids[0]


@cache
def choose_block(size: int, grid: tuple[int, int]) -> int:
    """Return the block size that the model finds quickest, of those that leave a few steps."""
    largest = -(-size // _FEWEST_STEPS)
    blocks = [block for block in BLOCKS if block <= largest] or [largest]
    return min(blocks, key=lambda block: modelled_seconds(size, grid, block))


@cache
def modelled_seconds(size: int, grid: tuple[int, int], block: int) -> float:
    """Return the geometric mean of the modelled times of LU and IMe."""
    algorithms = Algorithm(), Algorithm(has_catch_ups=True)
    times = (elimination_seconds(size, grid, block, each, Costs()) for each in algorithms)
    return math.sqrt(math.prod(times))
