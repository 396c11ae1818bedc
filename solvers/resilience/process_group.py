"""The processes that carry out a solve."""

from collections.abc import Callable
from typing import TypeVar

from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import Plan

Result = TypeVar("Result")


class Team:
    """Processes that never die, and the interface of those that may (`UlfmTeam`).

    `rank` is this process's place in the plan, or None while it has none.
    """

    grid: Grid
    rank: int | None

    def __init__(self, comm: Comm, plan: Plan) -> None:
        self.everyone, self.plan = comm, plan
        self.is_replacement = self.has_lost_process = False

    def assemble(self) -> None:
        self.rank = self.everyone.rank
        self.grid = Grid(self.everyone, self.plan, self.rank)

    def synchronise(self) -> None:
        """Return when every rank of the grid has got this far."""
        self.grid.comm.Barrier()

    def confirm(self) -> None:
        """Return on every rank of the grid or on none. Without deaths, that takes no message."""

    def detect_failures(self) -> None:
        """Raise `MPI.Exception` if a rank of the grid is known to be dead. It waits for nothing."""

    def await_rank(self) -> bool:
        """Return True once this process has a place in the plan, or False if the solve is over."""
        return True

    def is_process_failure(self, failure: Exception) -> bool:
        """Whether the death of a process explains `failure`."""
        return False

    def regroup(self) -> None:
        """Fill the places of dead processes."""

    def dissolve(self) -> None:
        """End the solve after a death, without filling the places of the dead."""

    def conclude(self, outcome: Result | None) -> Result | None:
        """End the solve, and give its outcome to the processes that had no place."""
        self.grid.release()
        return outcome

    def run_collective(self, action: Callable[[Comm], Result]) -> Result:
        """Carry out a collective action on all living processes, again if one dies meanwhile."""
        return action(self.everyone)
