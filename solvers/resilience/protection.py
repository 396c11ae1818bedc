"""What keeps a solve alive when ranks are lost."""

from collections.abc import Callable, Sequence

from solvemeter.errors import UnrecoverableError
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import Table
from solvemeter.solvers.distribution.mpi import Comm


class Protection:
    """No protection at all, and the interface of the two real kinds. Every call is collective."""

    #: Whether recovery needs all ranks at the same step.
    needs_lockstep = False
    most_ranks = 2**31 - 1

    def __init__(self, table: Table) -> None:
        self.table = table

    def allocate(self) -> None:
        """Take the memory that it will need, so that no timed phase has to."""

    def group(self, grid: Grid, ranks: Sequence[int]) -> tuple[Comm, list[int]]:
        """The ranks that this one shares its spares with, and the places of `ranks` among them."""
        return grid.comm, list(ranks)

    def encode(self, grid: Grid) -> None:
        """Start protecting the table as it is now."""

    def checkpoint(self, grid: Grid, halfway: Callable[[], None]) -> None:
        """Save the table as it is now, without giving up the previous checkpoint."""
        halfway()

    def commit(self) -> None:
        """Every rank has finished `encode` or `checkpoint`."""

    def recover(self, grid: Grid, lost: Sequence[int]) -> None:
        """Give every rank a whole table again, at one step, from what the others hold.

        A second death may cut it short with garbage, so it takes nothing that a survivor needs
        from a message.
        """
        raise UnrecoverableError(
            f"{describe_ranks(lost)} lost, and the solve has no protection; give it a tolerance"
        )

    def renew(self, grid: Grid, lost: Sequence[int], confirm: Callable[[], None]) -> None:
        """After a recovery that all agree on. `confirm` returns only if every rank is alive."""

    def wipe(self) -> None:
        """Lose everything."""


def describe_ranks(ranks: Sequence[int]) -> str:
    """The subject and verb of a sentence.

    >>> describe_ranks([2]), describe_ranks([0, 3])
    ('rank 2 was', 'ranks 0, 3 were')
    """
    listed = ", ".join(map(str, ranks))
    return f"rank {listed} was" if len(ranks) == 1 else f"ranks {listed} were"


def first_survivor(grid: Grid, lost: Sequence[int]) -> int:
    return next(rank for rank in range(grid.comm.size) if rank not in lost)
