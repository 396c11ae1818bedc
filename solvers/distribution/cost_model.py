"""A model of an elimination's time, from which the default grid and block size are chosen.

Each step takes as long as its slowest rank's work, or as the chain from one panel to the next if
that is longer. docs/explanation/solvers.md describes the model, and benchmarks/figures/shapes.py
fits its costs to replays and checks its choices. The module needs no MPI.
"""

import math
from dataclasses import dataclass

import numpy as np

from solvemeter.kernels._panel import STRIP_WIDTH
from solvemeter.kernels.arrays import Doubles

#: The network on which the costs were fitted, in seconds and in bytes per second.
LATENCY, BANDWIDTH = 1.5e-6, 5e9
_ENTRY_SECONDS = 8 / BANDWIDTH
# A longer elimination is sampled at this many of its steps.
_SAMPLED_STEPS = 256


@dataclass(frozen=True)
class Costs:
    """The seconds that a rank takes for each unit of an elimination's work.

    The defaults are fixed, so that a problem gets the same grid and block size on any machine.
    """

    #: One operation of a large product.
    flop: float = 2.0e-11
    #: Reading and writing one entry of the matrix in an update.
    updated_entry: float = 4.9e-10
    #: One entry of a panel, apart from its share of the products.
    panel_entry: float = 6.3e-9
    #: One entry of a pivot row that comes from another process row.
    swapped_entry: float = 6.2e-9
    #: One of the log₂ stages of a swap or a broadcast, and of a search for pivots.
    exchange: float = 4.3e-5
    search: float = 5.0e-5


@dataclass(frozen=True)
class Algorithm:
    """The features of an elimination that matter to its time. The defaults describe our LU."""

    has_catch_ups: bool = False
    has_look_ahead: bool = True
    has_tournaments: bool = True


def elimination_seconds(
    size: int, grid: tuple[int, int], block: int, algorithm: Algorithm, costs: Costs
) -> float:
    """Return the modelled time of an elimination in double precision, with a core for each rank."""
    (process_rows, process_columns), steps = grid, -(-size // block)
    step = np.linspace(0, steps - 1, min(steps, _SAMPLED_STEPS)).round()
    left = np.maximum(size - (step + 1) * block, 0)
    rows = _largest_share(left, block, process_rows)
    columns = swapped = _largest_share(left, block, process_columns)
    if algorithm.has_catch_ups:  # The steps update the window, but swap every column.
        columns = (step // process_columns + 1) * block
        swapped = (columns + size / process_columns) / 2

    def product(height: Doubles | int, width: Doubles | int, depth: Doubles | int) -> Doubles:
        return np.multiply(height, width) * (2 * depth * costs.flop + costs.updated_entry)

    height, width = math.log2(process_rows), math.log2(process_columns)
    pivot_rows = block**2 * columns * costs.flop + height * costs.exchange
    pivot_rows += block * swapped * (costs.swapped_entry + _ENTRY_SECONDS) * (1 - 1 / process_rows)
    panel = (rows + block) * block * (block * costs.flop + costs.panel_entry)
    searches = -(-block // STRIP_WIDTH) if algorithm.has_tournaments else block
    panel += searches * height * costs.search
    broadcast = 2 * (rows + block) * block * _ENTRY_SECONDS * (1 - 1 / process_columns)
    broadcast += width * costs.exchange
    update = product(rows, columns, block)

    chain = pivot_rows + product(rows, block, block) + panel + broadcast
    seconds = np.maximum(pivot_rows + update + panel / process_columns, chain)
    if not algorithm.has_look_ahead:
        seconds = pivot_rows + update + panel + broadcast
    if algorithm.has_catch_ups:  # Each step is charged for one term of its group's catch-up.
        retired = step // process_columns * block
        rows = _largest_share(size - retired * process_columns, block, process_rows)
        moved = retired * block * (2 * (process_rows > 1) + (process_columns > 1))
        seconds += product(rows, block, retired) + moved * _ENTRY_SECONDS
        seconds += (panel + broadcast) / process_columns * (process_columns > 1)
    return float(seconds.mean() * steps)


def _largest_share(length: Doubles, block: int, processes: int) -> Doubles:
    """Return the most indices that a process owns, of some that are dealt out in blocks."""
    cycles, rest = np.divmod(length, block * processes)
    return cycles * block + np.minimum(rest, block)
