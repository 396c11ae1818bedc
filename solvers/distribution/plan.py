"""The plan of one solve: its sizes, process grid and protection. The module needs no MPI."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from solvemeter.errors import InputError
from solvemeter.solvers.distribution.layout import Axis

#: The type of x in each precision.
PRECISIONS = {"single": np.float32, "double": np.float64, "mixed": np.float64}
PIVOTINGS = ("tournament", "partial")
MAX_TOLERANCE = 64
_LIMITS = {
    "tolerance": (0, MAX_TOLERANCE),
    "number of right-hand sides": (1, 100_000),
    "number of threads": (1, 1024),
    "seed": (0, 2**63 - 1),
}


@dataclass(frozen=True)
class Checkpointing:
    """Settings for when a solve takes checkpoints, and whether it writes them to disk.

    With neither `every_steps` nor `mtbf_seconds`, a checkpoint is taken after each quarter of the
    steps. Checkpoints need a `directory`, or LU with a `tolerance`, which keeps them in memory.

    Parameters
    ----------
    every_steps : int, optional
        The number of elimination steps between checkpoints.
    mtbf_seconds : float, optional
        The mean time between failures. The interval then follows Daly's formula, from the measured
        cost of a checkpoint and the measured rate of work.
    directory : str or pathlib.Path, optional
        Where to write checkpoints, of which the last two are kept. All nodes must see the
        directory, and only one solve at a time can use it. A solve refuses a directory with the
        checkpoints of another system, solver, precision, grid or block size. If a checkpoint cannot
        be written, the solve continues and calls `Observer.miss_checkpoint`.
    resume : bool, default False
        Whether to continue from the newest intact checkpoint in `directory`. If there is none, the
        solve starts from the beginning.
    force : bool, default False
        Whether to discard the checkpoints in `directory`, once the input has been read. Without
        `resume`, those of another problem are then discarded too, instead of being refused.

    Raises
    ------
    InputError
        If an interval is not positive, if both `every_steps` and `mtbf_seconds` are given, or if
        `resume` is set without a `directory`.

    Examples
    --------
    The second solve resumes from the last checkpoint of the first:

    >>> from tempfile import TemporaryDirectory
    >>> from mpi4py import MPI
    >>> from solvemeter import Checkpointing, GeneratedSystem, solve
    >>> system = GeneratedSystem(100)
    >>> with TemporaryDirectory() as directory:
    ...     saving = Checkpointing(every_steps=2, directory=directory, resume=True)
    ...     first = solve(system, MPI.COMM_SELF, checkpointing=saving)
    ...     second = solve(system, MPI.COMM_SELF, checkpointing=saving)
    >>> second.verification.passed
    True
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
    """The part of a solver's interface that a plan needs. `methods.base.Method` documents it."""

    name: str
    is_transposed: bool
    keeps_snapshots: bool

    def spare_ranks(self, grid: tuple[int, int], tolerance: int) -> int: ...
    def spare_position(self, plan: "Plan", spare: int) -> tuple[int, int] | None: ...
    def work_left(self, fraction: float) -> float: ...


@dataclass(frozen=True)
class Plan:
    """The method, sizes, process grid and protection of one solve.

    `nrhs` is the number of right-hand sides that are carried through the elimination, and is 0 for
    a factorisation alone. `positions` gives each compute rank's process row and column for a solve
    in place, and is None otherwise. `is_benchmark` is copied from the system.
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
    pivoting: str = "tournament"

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            choices = ", ".join(PRECISIONS)
            raise InputError(f"the precision must be one of {choices}, not {self.precision!r}")
        if self.pivoting not in PIVOTINGS:
            choices = " or ".join(PIVOTINGS)
            raise InputError(f"the pivoting must be {choices}, not {self.pivoting!r}")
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
        """Whether the ranks store the transpose [Aᵀ; bᵀ] instead of [A | b].

        That holds for a solve in place too, since A stored by columns is Aᵀ stored by rows.
        """
        return self.method.is_transposed or self.is_in_place

    @cached_property
    def steps(self) -> int:
        return -(-self.size // self.block)

    @property
    def group_width(self) -> int:
        """The number of columns in a group of panels, which has one panel per process column."""
        return self.grid[1] * self.block

    @property
    def panel_buffers(self) -> int:
        """The number of panels that a rank holds. With three, it can post a broadcast early."""
        return 3 if self.grid[1] > 2 else 2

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
        """Whether each checkpoint copies the local matrix in memory, as in protected LU."""
        return self.method.keeps_snapshots and self.tolerance > 0

    @cached_property
    def takes_checkpoints(self) -> bool:
        return self.keeps_snapshots or self.checkpointing.directory is not None

    @property
    def checkpoint_interval_steps(self) -> int:
        return self.checkpointing.every_steps or max(1, self.steps // 4)

    def in_single(self) -> "Plan":
        """Return the plan of the single-precision factorisation that a mixed solve tries first.

        The plan has no right-hand sides, so A is factored alone and its factors are kept.
        """
        return replace(self, precision="single", nrhs=0)

    def in_double(self) -> "Plan":
        """Return the plan of the double-precision elimination that a mixed solve falls back on."""
        return replace(self, precision="double")

    def panel_columns(self, step: int) -> tuple[int, int]:
        """Return the first global column of a step's panel, and the column after its last."""
        return min(step * self.block, self.size), min((step + 1) * self.block, self.size)

    def work_left_after(self, steps: int) -> float:
        """Return the fraction of the elimination's operations that remains after `steps` steps."""
        return self.method.work_left(1 - self.panel_columns(steps)[0] / self.size)

    def panels(self) -> list[tuple[int, int]]:
        """Return the start and stop column of every panel, in order."""
        return [self.panel_columns(step) for step in range(self.steps)]

    def position(self, rank: int) -> tuple[int, int] | None:
        """Return a rank's process row and column, or None for a spare outside the grid."""
        if rank < self.compute_ranks:
            return self.positions[rank] if self.positions else divmod(rank, self.grid[1])
        return self.method.spare_position(self, rank - self.compute_ranks)

    def axes(self, row: int, column: int) -> tuple[Axis, Axis]:
        """Return the row axis and the column axis of the local matrix at a grid position.

        The matrix is [A | b], or its transpose if the plan `is_transposed`.
        """
        height, width = self.size, self.size + self.nrhs
        if self.is_transposed:
            height, width = width, height
        # A spare's checksum is as wide as the widest local matrix, that of process column 0.
        column = column if column < self.grid[1] else 0
        rows = Axis(height, self.block, self.grid[0], row)
        return rows, Axis(width, self.block, self.grid[1], column)


def require_count(what: str, value: int) -> None:
    """Raise `InputError` unless `value` is an integer in the range that is allowed for `what`.

    `what` names the value in the message, and selects its range from `_LIMITS`. The default range
    is 1 to 10⁸.
    """
    minimum, maximum = _LIMITS.get(what, (1, 100_000_000))
    if not isinstance(value, int | np.integer) or not minimum <= value <= maximum:
        allowed = f"a whole number from {minimum} to {maximum:,}"
        raise InputError(f"the {what} must be {allowed}, not {value!r}")
