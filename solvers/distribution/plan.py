"""The shape of one solve: who holds what, and how it is protected. No MPI."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from solvemeter.solvers.distribution.layout import Axis
from solvemeter.solvers.errors import InputError

SOLVERS = ("lu", "ime")
PRECISIONS = {"single": np.float32, "double": np.float64}
LARGEST_SIZE = 100_000_000
LARGEST_NRHS = 100_000
LARGEST_TOLERANCE = 64
MOST_PARITY_RANKS = 65_536  # The size of the field that LU's parity is computed in.


@dataclass(frozen=True)
class Checkpointing:
    """When checkpoints are taken, and whether they also go to disk.

    With neither `every_steps` nor `mtbf_seconds`, one is taken after each quarter of the steps.
    """

    every_steps: int | None = None
    mtbf_seconds: float | None = None
    directory: str | Path | None = None
    resume: bool = False

    def __post_init__(self) -> None:
        if self.every_steps is not None:
            require_count("the checkpoint interval", self.every_steps, 1, LARGEST_SIZE)
        if self.mtbf_seconds is not None and not 0 < self.mtbf_seconds < math.inf:
            raise InputError("the mean time between failures must be a positive number of seconds")
        if self.every_steps is not None and self.mtbf_seconds is not None:
            raise InputError("give a checkpoint interval or a mean time between failures, not both")
        if self.resume and self.directory is None:
            raise InputError("there is nothing to resume from; give the checkpoint directory")


@dataclass(frozen=True)
class Plan:
    solver: str
    size: int
    nrhs: int
    precision: str
    grid: tuple[int, int]
    block: int
    tolerance: int = 0
    checkpointing: Checkpointing = Checkpointing()

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"the precision must be single or double, not {self.precision!r}")
        require_count("the size", self.size, 1, LARGEST_SIZE)
        require_count("the number of right-hand sides", self.nrhs, 1, LARGEST_NRHS)
        require_count("the block size", self.block, 1, LARGEST_SIZE)
        require_count("the tolerance", self.tolerance, 0, LARGEST_TOLERANCE)
        if self.keeps_parity and self.ranks > MOST_PARITY_RANKS:
            raise InputError(f"LU's parity covers at most {MOST_PARITY_RANKS:,} ranks")
        timing = self.checkpointing.every_steps or self.checkpointing.mtbf_seconds
        if timing and not self.takes_checkpoints:
            raise InputError(
                "a checkpoint interval has no effect here; "
                "give a checkpoint directory, or use LU with a tolerance"
            )

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(PRECISIONS[self.precision])

    @property
    def steps(self) -> int:
        return -(-self.size // self.block)

    @property
    def compute_ranks(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def spare_ranks(self) -> int:
        return count_spares(self.solver, self.grid, self.tolerance)

    @property
    def ranks(self) -> int:
        return self.compute_ranks + self.spare_ranks

    @property
    def keeps_parity(self) -> bool:
        return self.solver == "lu" and self.tolerance > 0

    @property
    def takes_checkpoints(self) -> bool:
        return self.keeps_parity or self.checkpointing.directory is not None

    @property
    def checkpoint_interval_steps(self) -> int:
        return self.checkpointing.every_steps or max(1, self.steps // 4)

    def panel_columns(self, step: int) -> tuple[int, int]:
        """The first column of a step's panel, and the one after its last."""
        return min(step * self.block, self.size), min((step + 1) * self.block, self.size)

    def position(self, rank: int) -> tuple[int, int] | None:
        """A rank's process row and column. IMe's spares extend the rows; LU's stand outside."""
        if rank < self.compute_ranks:
            return divmod(rank, self.grid[1])
        if self.solver != "ime":
            return None
        row, spare = divmod(rank - self.compute_ranks, self.tolerance)
        return row, self.grid[1] + spare

    def axes(self, row: int, column: int) -> tuple[Axis, Axis]:
        """The table at a position: [A | b] for LU, its transpose for IMe."""
        height, width = self.size, self.size + self.nrhs
        if self.solver == "ime":
            height, width = width, height
        # A checksum is as wide as the widest array in it, which is that of process column 0.
        column = column if column < self.grid[1] else 0
        return (
            Axis(height, self.block, self.grid[0], row),
            Axis(width, self.block, self.grid[1], column),
        )

    def largest_rank_bytes(self) -> int:
        """What the solver allocates on the rank with the largest share."""
        height, width = (axis.count for axis in self.axes(0, 0))
        tables = 3 if self.keeps_parity else 1
        panels = 2 * (height + self.block) * self.block
        swaps = 3 * self.block * width if self.grid[0] > 1 else 0
        vectors_bytes = 8 * self.size * (4 * self.nrhs + 4)
        return (tables * height * width + panels + swaps) * self.dtype.itemsize + vectors_bytes


def make_plan(
    solver: str,
    size: int,
    nrhs: int,
    ranks: int,
    *,
    precision: str = "double",
    grid: tuple[int, int] | None = None,
    block: int | None = None,
    tolerance: int = 0,
    checkpointing: Checkpointing | None = None,
) -> Plan:
    """Fit a solve to exactly `ranks` ranks, spares included, choosing what was left open."""
    require_count("the tolerance", tolerance, 0, LARGEST_TOLERANCE)
    rows, columns = grid or choose_grid(solver, ranks, tolerance)
    require_count("the grid's height", rows, 1, LARGEST_SIZE)
    require_count("the grid's width", columns, 1, LARGEST_SIZE)
    block = choose_block(size, (rows, columns)) if block is None else min(block, size)
    checkpointing = checkpointing or Checkpointing()
    plan = Plan(solver, size, nrhs, precision, (rows, columns), block, tolerance, checkpointing)
    if plan.ranks != ranks:
        spares = f" and {plan.spare_ranks} spare" if plan.spare_ranks else ""
        raise InputError(
            f"the grid {rows}x{columns} needs {plan.ranks} ranks ({plan.compute_ranks} compute"
            f"{spares}), but the job has {ranks}; change the grid or the number of ranks"
        )
    return plan


def count_spares(solver: str, grid: tuple[int, int], tolerance: int) -> int:
    return tolerance * grid[0] if solver == "ime" else tolerance


def choose_grid(solver: str, ranks: int, tolerance: int = 0) -> tuple[int, int]:
    """The squarest grid that uses every rank. It is never tall: pivoting down a column is dear."""
    for rows in range(math.isqrt(ranks), 0, -1):
        columns, rest = divmod(ranks - count_spares(solver, (rows, 1), tolerance), rows)
        if rest == 0 and columns >= rows:
            return rows, columns
    raise InputError(
        f"a tolerance of {tolerance} needs at least {tolerance + 1} ranks, but the job has {ranks}"
    )


def choose_block(size: int, grid: tuple[int, int]) -> int:
    """Wide enough for GEMM's best rate, narrow enough to give every rank several panels."""
    per_rank = size // max(*grid, 2)
    for block, least_per_rank in ((384, 7000), (256, 2500), (192, 1500), (128, 700), (64, 256)):
        if per_rank >= least_per_rank:
            return block
    return max(1, min(32, -(-size // 4)))


def require_count(what: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        raise InputError(f"{what} must be a whole number from {least} to {most:,}, not {value!r}")


def nominal_flops(size: int) -> float:
    """HPL's operation count, used for every solver so that their rates compare."""
    return 2 * size**3 / 3 + 3 * size**2 / 2
