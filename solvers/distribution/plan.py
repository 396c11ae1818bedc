"""The shape of one solve: who holds what, and how it is protected. No MPI."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from solvemeter.errors import InputError
from solvemeter.solvers.distribution.layout import Axis

#: The type of x in each precision.
PRECISIONS = {"single": np.float32, "double": np.float64, "mixed": np.float64}
MOST_TOLERANCE = 64
_LIMITS = {
    "tolerance": (0, MOST_TOLERANCE),
    "number of right-hand sides": (1, 100_000),
    "seed": (0, 2**63 - 1),
}


@dataclass(frozen=True)
class Checkpointing:
    """When checkpoints are taken, and whether they also go to disk.

    With neither `every_steps` nor `mtbf_seconds`, one is taken after each quarter of the steps.
    A `directory` with another problem's checkpoints is refused, unless `force` discards them.
    """

    every_steps: int | None = None
    mtbf_seconds: float | None = None
    directory: str | Path | None = None
    resume: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        if self.every_steps is not None:
            require_count("checkpoint interval", self.every_steps)
        if self.mtbf_seconds is not None and not 0 < self.mtbf_seconds < math.inf:
            raise InputError("the mean time between failures must be a positive number of seconds")
        if self.every_steps is not None and self.mtbf_seconds is not None:
            raise InputError("give a checkpoint interval or a mean time between failures, not both")
        if self.resume and self.directory is None:
            raise InputError("there is nothing to resume from; give the checkpoint directory")


class MethodShape(Protocol):
    """What a plan asks of its method. `methods.base.Method` describes each."""

    name: str
    is_transposed: bool
    keeps_snapshots: bool

    def spare_ranks(self, grid: tuple[int, int], tolerance: int) -> int: ...
    def spare_position(self, plan: "Plan", spare: int) -> tuple[int, int] | None: ...
    def work_left(self, share: float) -> float: ...


@dataclass(frozen=True)
class Plan:
    """The sizes, grid and protection of a solve.

    `nrhs` right-hand sides are carried through the elimination. `positions` places the compute
    ranks of a solve in the caller's own arrays. `is_benchmark` is that of the system.
    """

    method: MethodShape
    size: int
    nrhs: int
    precision: str
    grid: tuple[int, int]
    block: int
    tolerance: int = 0
    checkpointing: Checkpointing = Checkpointing()
    positions: tuple[tuple[int, int], ...] | None = None
    is_benchmark: bool = True

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            choices = ", ".join(PRECISIONS)
            raise InputError(f"the precision must be one of {choices}, not {self.precision!r}")
        require_count("size", self.size)
        require_count("block size", self.block)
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
    def is_mixed(self) -> bool:
        return self.precision == "mixed"

    @property
    def is_in_place(self) -> bool:
        return self.positions is not None

    @property
    def is_transposed(self) -> bool:
        """Whether the table is [Aᵀ; bᵀ]. An array stored by columns is Aᵀ stored by rows."""
        return self.method.is_transposed or self.is_in_place

    @property
    def steps(self) -> int:
        return -(-self.size // self.block)

    @property
    def group_width(self) -> int:
        """The columns of one panel from each process column."""
        return self.grid[1] * self.block

    @property
    def compute_ranks(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def spare_ranks(self) -> int:
        return self.method.spare_ranks(self.grid, self.tolerance)

    @property
    def ranks(self) -> int:
        return self.compute_ranks + self.spare_ranks

    @property
    def keeps_factors(self) -> bool:
        """Whether LU stores L, for later right-hand sides or to estimate the error of x."""
        return self.nrhs == 0 or not self.is_benchmark

    @property
    def keeps_snapshots(self) -> bool:
        return self.method.keeps_snapshots and self.tolerance > 0

    @property
    def takes_checkpoints(self) -> bool:
        return self.keeps_snapshots or self.checkpointing.directory is not None

    @property
    def checkpoint_interval_steps(self) -> int:
        return self.checkpointing.every_steps or max(1, self.steps // 4)

    def in_single(self) -> "Plan":
        """The elimination that a mixed solve tries first."""
        return replace(self, precision="single", nrhs=0)

    def in_double(self) -> "Plan":
        """The elimination that a mixed solve falls back on."""
        return replace(self, precision="double")

    def panel_columns(self, step: int) -> tuple[int, int]:
        """The first column of a step's panel, and the one after its last."""
        return min(step * self.block, self.size), min((step + 1) * self.block, self.size)

    def work_left_after(self, steps: int) -> float:
        """As a share of the whole elimination's."""
        return self.method.work_left(1 - self.panel_columns(steps)[0] / self.size)

    def panels(self) -> list[tuple[int, int]]:
        return [self.panel_columns(step) for step in range(self.steps)]

    def position(self, rank: int) -> tuple[int, int] | None:
        """A rank's process row and column, or None for a spare that stands outside the grid."""
        if rank < self.compute_ranks:
            return self.positions[rank] if self.positions else divmod(rank, self.grid[1])
        return self.method.spare_position(self, rank - self.compute_ranks)

    def axes(self, row: int, column: int) -> tuple[Axis, Axis]:
        """The table at a position: [A | b], or its transpose."""
        height, width = self.size, self.size + self.nrhs
        if self.is_transposed:
            height, width = width, height
        # A checksum is as wide as the widest array in it, which is that of process column 0.
        column = column if column < self.grid[1] else 0
        rows = Axis(height, self.block, self.grid[0], row)
        return rows, Axis(width, self.block, self.grid[1], column)


def choose_grid(ranks: int, spares_of: Callable[[int], int] = lambda rows: 0) -> tuple[int, int]:
    """The squarest grid that uses every rank. It is never tall: pivoting down a column is dear."""
    for rows in range(math.isqrt(ranks), 0, -1):
        columns, rest = divmod(ranks - spares_of(rows), rows)
        if rest == 0 and columns >= rows:
            return rows, columns
    raise InputError(f"this tolerance needs at least {spares_of(1) + 1} ranks; the job has {ranks}")


def choose_block(size: int, grid: tuple[int, int]) -> int:
    """Wide enough for GEMM's best rate, narrow enough to give every rank several panels."""
    per_rank = size // max(*grid, 2)
    for block, least_per_rank in ((384, 7000), (256, 2500), (192, 1500), (128, 700), (64, 256)):
        if per_rank >= least_per_rank:
            return block
    return max(1, min(32, -(-size // 4)))


def require_count(what: str, value: int) -> None:
    least, most = _LIMITS.get(what, (1, 100_000_000))
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        allowed = f"a whole number from {least} to {most:,}"
        raise InputError(f"the {what} must be {allowed}, not {value!r}")
