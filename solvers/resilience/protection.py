"""The interface of the redundancy with which a solve recovers the data of lost ranks."""

from collections.abc import Callable, Sequence

from solvemeter.errors import UnrecoverableError
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix
from solvemeter.solvers.distribution.mpi import Comm

_UNPROTECTED = "lost, and the solve has no protection; give it a tolerance"


class Protection:
    """The base class of a solve's protection against lost ranks, which itself protects nothing.

    `Checksums` and `Parity` are the real implementations. `encode`, `checkpoint`, `recover` and
    `renew` are collective.
    """

    #: Whether recovery needs all ranks at the same step.
    needs_lockstep = False

    def __init__(self, matrix: LocalMatrix) -> None:
        self.matrix = matrix

    @property
    def has_checkpoint(self) -> bool:
        """Whether `recover` without lost ranks returns the matrix to an earlier step."""
        return False

    def allocate(self) -> None:
        """Allocate the protection's memory in advance, so that no timed phase has to."""

    def protected_group(self, grid: Grid, ranks: Sequence[int]) -> tuple[Comm, list[int]]:
        """Return the communicator of the ranks that share this rank's spares.

        The second result has those of `ranks` that belong to it, numbered as in that communicator.
        """
        return grid.comm, list(ranks)

    def encode(self, grid: Grid) -> None:
        """Compute the redundant data for the matrix as it is now, to start protecting it."""

    def checkpoint(self, grid: Grid, halfway: Callable[[], None]) -> None:
        """Save the matrix as it is now, keeping the previous checkpoint until `commit`.

        `halfway` is called in the middle, so that a fault can be injected there.
        """
        halfway()

    def commit(self) -> None:
        """Make the new checkpoint the valid one, once all ranks have finished computing it.

        It follows `encode` as well as `checkpoint`.
        """

    def recover(self, grid: Grid, lost: Sequence[int]) -> None:
        """Rebuild the lost ranks' data from the survivors, leaving all ranks at the same step.

        Raises `UnrecoverableError` if the protection does not cover the loss, which in this base
        class is always. A second death may interrupt the recovery and leave garbage in its
        messages. So nothing that a survivor needs is taken from a message.
        """
        raise UnrecoverableError(f"{describe_ranks(lost)} {_UNPROTECTED}")

    def renew(self, grid: Grid, lost: Sequence[int], confirm: Callable[[], None]) -> None:
        """Refresh the redundant data after a recovery that all ranks have agreed on.

        `confirm` is collective. It returns if every rank is alive, and otherwise raises on all.
        """

    def needed_data(self) -> list[Reals]:
        """Return views of the redundant data that a spare holds."""
        return [self.matrix.local]

    def wipe(self) -> None:
        """Destroy this rank's redundant data, to simulate the loss of the rank."""


def describe_ranks(ranks: Sequence[int]) -> str:
    """Return a list of ranks with "was" or "were", as the start of a message.

    >>> describe_ranks([2]), describe_ranks([0, 3])
    ('rank 2 was', 'ranks 0, 3 were')
    """
    listed = ", ".join(map(str, ranks))
    return f"rank {listed} was" if len(ranks) == 1 else f"ranks {listed} were"


def require_covered(lost: Sequence[int], tolerance: int) -> None:
    """Raise `UnrecoverableError` if more ranks were lost together than a tolerance covers."""
    if len(lost) > tolerance:
        cause = f"lost together, but the tolerance is {tolerance}" if tolerance else _UNPROTECTED
        raise UnrecoverableError(f"{describe_ranks(lost)} {cause}")


def first_survivor(grid: Grid, lost: Sequence[int]) -> int:
    return next(rank for rank in range(grid.comm.size) if rank not in lost)
