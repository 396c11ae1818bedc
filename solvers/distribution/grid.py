"""The communicators of a process grid."""

from typing import cast

from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.distribution.plan import Plan


class Grid:
    """A rank's position in the process grid, with its row, column and whole-grid communicators.

    Construction is collective over `parent`. `comm` has the compute ranks row by row, and then the
    spares. A process whose `rank` is None takes part in the splits and gets null communicators.
    """

    def __init__(self, parent: Comm, plan: Plan, rank: int | None) -> None:
        self.position = None if rank is None else plan.position(rank)
        self.is_spare = rank is not None and rank >= plan.compute_ranks
        row, column = self.position or (None, None)
        self.comm = _split(parent, None if rank is None else 0, rank)
        self.along_row = _split(parent, row, column)
        self.along_column = _split(parent, column, row)

    def communicators(self) -> list[Comm]:
        """Return the row, column and whole-grid communicators, leaving out the null ones."""
        return [comm for comm in (self.along_row, self.along_column, self.comm) if comm]

    def release(self) -> None:
        for comm in self.communicators():
            comm.Free()


def _split(parent: Comm, colour: int | None, key: int | None) -> Comm:
    comm = parent.Split(MPI.UNDEFINED if colour is None else colour, key or 0)
    return cast(Comm, comm)
