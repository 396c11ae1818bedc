"""The plan of an iterative solve. The module needs no MPI."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from solvemeter.errors import InputError
from solvemeter.solvers.distribution.plan import Plan, require_count

PROTECTIONS = CHECKPOINTS, RECONSTRUCTION = "checkpoints", "reconstruction"
DEFAULT_RTOL = 1e-8
#: At this interval, copying the search directions takes about 1% of the time.
DEFAULT_COPY_INTERVAL = 32
_MIN_RTOL = 1e-16


@dataclass(frozen=True)
class IterativePlan(Plan):
    """The plan of a CG solve, which adds the stopping rule and the kind of protection.

    `protection` is None without a tolerance. `max_nonzeros` bounds the matrix's entries, and
    `gathers_x` says whether every rank is to get all of x. A setting that is None is the default.
    """

    _: KW_ONLY
    rtol: float = DEFAULT_RTOL
    protection: str | None = None
    max_iterations: int | None = None
    copy_every: int | None = None
    max_nonzeros: int = 0
    gathers_x: bool = True

    def __post_init__(self) -> None:
        if self.protection not in (None, *PROTECTIONS):
            choices = " or ".join(PROTECTIONS)
            raise InputError(f"the protection must be {choices}, not {self.protection!r}")
        require_rtol(self.rtol)
        super().__post_init__()
        require_count("size of a sparse system", self.size)
        for count in (self.max_iterations, self.copy_every):
            require_count("number of iterations", 1 if count is None else count)
        if self.copy_every and self.protection != RECONSTRUCTION:
            raise InputError("an interval between copies needs the protection reconstruction")

    @property
    def keeps_snapshots(self) -> bool:
        return self.protection == CHECKPOINTS

    @property
    def iteration_limit(self) -> int:
        """The iteration at which the solve gives up. Rounding can make CG need more than n."""
        return self.max_iterations or min(max(10 * self.size, 1000), 100_000)

    @property
    def copy_interval(self) -> int:
        return self.copy_every or DEFAULT_COPY_INTERVAL

    def position(self, rank: int) -> tuple[int, int] | None:
        """Return a rank's position. The compute ranks form one row, whatever the grid's shape."""
        return (0, rank) if rank < self.compute_ranks else None

    def choices(self) -> dict[str, Any]:
        copy_every = None if self.copy_every == DEFAULT_COPY_INTERVAL else self.copy_every
        chosen = {"rtol": self.rtol, "protection": self.protection, "copy_every": copy_every}
        return super().choices() | chosen | {"max_iterations": self.max_iterations}

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"rtol": self.rtol, "protection": self.protection}


def require_rtol(rtol: float) -> None:
    if not (isinstance(rtol, float | int) and _MIN_RTOL <= rtol < 1):
        raise InputError(f"rtol must be at least {_MIN_RTOL:g} and below 1, not {rtol!r}")
