"""What the advice needs to know about how the solvers would run a job.

The analysis does not import the solvers, so the caller passes in a `Planner`.
`benchmarks/planner.py` implements it with the solvers' own rules.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

#: The size, the number of compute ranks and the grid of a measured job.
MeasuredGrid = tuple[int, int, str]


@dataclass(frozen=True)
class Schedule:
    """The steps of one solve, and the rules by which the solver takes checkpoints."""

    size: int
    #: The block size of a dense solve, or None for an iterative one.
    block: int | None
    steps: int
    is_on_disk: bool
    #: The number of steps between checkpoints, for a solve that is given no MTBF.
    interval_steps: int
    #: Returns the fraction of the operations that remains after a number of steps.
    work_left_after: Callable[[int], float]
    #: Returns the seconds of work between checkpoints, from a checkpoint's seconds and the MTBF.
    interval_seconds: Callable[[np.ndarray, np.ndarray], np.ndarray]
    #: Whether a checkpoint on disk has the finished columns too, and so the whole matrix.
    saves_all_factors: bool = True


class Planner(Protocol):
    """The solvers' choices of block size, spare ranks and checkpoint schedule."""

    #: The largest tolerance that any solver accepts.
    max_tolerance: int
    #: The protections that a tolerance can give each solver that has any, with its default first.
    protections: dict[str, tuple[str, ...]]

    def default_block(self, size: int, compute_ranks: int, grid: str | None = None) -> int:
        """Return the block size that a solve chooses on a grid, by default the squarest."""

    def spare_ranks(self, solver: str, compute_ranks: int, tolerance: int) -> int:
        """Return how many spare ranks the solver needs to survive losing `tolerance` ranks."""

    def can_protect(self, solver: str, ranks: int) -> bool:
        """Return whether the solver offers fault tolerance on `ranks` ranks, spares included."""

    def schedule(
        self, solver: str, size: int, block: int, is_on_disk: bool, every_steps: int | None = None
    ) -> Schedule:
        """Return a solve's number of steps and the rules by which it takes checkpoints.

        `is_on_disk` says whether the checkpoints go to disk. `every_steps` is the number of steps
        between them, or None for the solver's default.
        """

    def iterative_schedule(self, size: int, steps: int, is_on_disk: bool) -> Schedule:
        """Return the schedule of an iterative solve that takes this many equal steps."""
