"""The plan of one solve with any workload: its sizes, ranks and protection. It needs no MPI."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from solvemeter.errors import InputError

#: The type of x in each precision.
PRECISIONS = {"single": np.float32, "double": np.float64, "mixed": np.float64}
MAX_TOLERANCE = 64
_LIMITS = {
    "tolerance": (0, MAX_TOLERANCE),
    "number of right-hand sides": (1, 100_000),
    "number of threads": (1, 1024),
    "side of the Poisson problem": (1, 10_000),
    "size of a sparse system": (1, 10**12),
    "number of iterations": (1, 10**7),
    "seed": (0, 2**63 - 1),
}


@dataclass(frozen=True)
class Checkpointing:
    """Settings for when a solve takes checkpoints, and whether it writes them to disk.

    With neither `every_steps` nor `mtbf_seconds`, a checkpoint is taken after each quarter of the
    steps. Checkpoints need a `directory`, or LU or CG with a `tolerance`, which keeps them in
    memory. For CG, the quarters are those of the way to convergence.

    Parameters
    ----------
    every_steps : int, optional
        The number of steps or iterations between checkpoints.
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


class Workload(Protocol):
    """The part of a workload's interface that a plan needs. `solvers/workload.py` documents it."""

    name: str

    def spare_ranks(self, grid: tuple[int, int], tolerance: int) -> int: ...
    def work_left(self, fraction: float) -> float: ...


@dataclass(frozen=True)
class Plan:
    """The workload, sizes, ranks and protection of one solve.

    A workload that has more to decide, such as a block size, uses a subclass.
    """

    workload: Workload
    size: int
    nrhs: int
    precision: str
    grid: tuple[int, int]
    _: KW_ONLY
    tolerance: int = 0
    checkpointing: Checkpointing = Checkpointing()

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            choices = ", ".join(PRECISIONS)
            raise InputError(f"the precision must be one of {choices}, not {self.precision!r}")
        timing = self.checkpointing.every_steps or self.checkpointing.mtbf_seconds
        if timing and not self.takes_checkpoints:
            raise InputError(
                "a checkpoint interval has no effect here; "
                "give a checkpoint directory, or use LU with a tolerance, or CG with checkpoints"
            )

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(PRECISIONS[self.precision])

    @property
    def steps(self) -> int | None:
        """The number of steps, or None if it is not known before the solve has ended."""
        return None

    @property
    def compute_ranks(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def spare_ranks(self) -> int:
        return self.workload.spare_ranks(self.grid, self.tolerance)

    @property
    def ranks(self) -> int:
        return self.compute_ranks + self.spare_ranks

    @property
    def keeps_snapshots(self) -> bool:
        """Whether each checkpoint copies the solver's state in memory, as in protected LU."""
        return False

    @cached_property
    def takes_checkpoints(self) -> bool:
        return self.keeps_snapshots or self.checkpointing.directory is not None

    def position(self, rank: int) -> tuple[int, int] | None:
        """Return a rank's process row and column, or None for a spare outside the grid."""
        return divmod(rank, self.grid[1]) if rank < self.compute_ranks else None

    def choices(self) -> dict[str, Any]:
        """Return the settings that the workload chose or completed, by their names in a run.

        A setting that is at the workload's default is None, so that naming a default does not make
        a run look like another configuration.
        """
        return {"grid": self.grid}

    def facts(self) -> dict[str, Any]:
        """Return the fields of a run's result that are known before the solve begins."""
        names = "size nrhs precision steps tolerance ranks compute_ranks spare_ranks"
        grid = "{}x{}".format(*self.grid)
        return {name: getattr(self, name) for name in names.split()} | {"grid": grid}


def require_count(what: str, value: int) -> None:
    """Raise `InputError` unless `value` is an integer in the range that is allowed for `what`.

    `what` names the value in the message, and selects its range from `_LIMITS`. The default range
    is 1 to 10⁸.
    """
    minimum, maximum = _LIMITS.get(what, (1, 100_000_000))
    if not isinstance(value, int | np.integer) or not minimum <= value <= maximum:
        allowed = f"a whole number from {minimum} to {maximum:,}"
        raise InputError(f"the {what} must be {allowed}, not {value!r}")
