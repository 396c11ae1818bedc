"""The group of processes that carries out a solve, in the form that assumes none of them dies."""

from collections.abc import Callable
from typing import TypeVar

from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import Plan

Result = TypeVar("Result")


class ProcessGroup:
    """The processes of one solve: its compute ranks and its spares.

    This class assumes that no process dies, and defines the interface that `UlfmProcessGroup`
    implements for processes that may. `everyone` is the communicator of all living processes.
    `rank` is this process's rank in the plan, or None while it stands by.
    """

    grid: Grid
    rank: int | None
    processes_can_die = False

    def __init__(self, comm: Comm, plan: Plan) -> None:
        self.everyone, self.plan = comm, plan
        self.is_replacement = self.has_lost_process = False
        self._abandoned: list[object] = []

    def assemble(self) -> None:
        """Assign the processes their ranks and build the grid's communicators. Collective."""
        self.rank = self.everyone.rank
        self.grid = Grid(self.everyone, self.plan, self.rank)

    def synchronise(self) -> None:
        """Wait until every rank of the grid has reached this call."""
        self.grid.comm.Barrier()

    def confirm(self) -> None:
        """Return on every rank of the grid if all are alive, and otherwise raise on every rank.

        If no process can die, this needs no communication.
        """

    def detect_failures(self) -> None:
        """Raise `MPI.Exception` if a rank of the grid is known to be dead, without waiting."""

    def await_rank(self) -> bool:
        """Wait until this process has a rank in the plan. Returns False if the solve ends first."""
        return True

    def is_process_failure(self, failure: Exception) -> bool:
        """Return whether the death of a process explains the exception `failure`."""
        return False

    def regroup(self) -> None:
        """Replace the dead processes and rebuild the grid.

        The replacements are standby processes, or else newly spawned ones. If spawning fails, the
        solve ends and `await_rank` raises `UnrecoverableError`.
        """

    def abandon(self, buffers: object) -> None:
        """Keep buffers alive for good, since messages may arrive in them after a death."""
        if buffers:
            self._abandoned.append(buffers)

    def dissolve(self) -> None:
        """End the solve after a death, without replacing the dead processes."""

    def conclude(self, outcome: Result | None) -> Result | None:
        """End the solve, and return its outcome on every process, including those on standby.

        A process that does not know the outcome passes None, and the result is None if all do.
        Collective.
        """
        self.grid.release()
        return outcome

    def run_collective(self, action: Callable[[Comm], Result]) -> Result:
        """Run a collective action on all living processes, and repeat it if one dies meanwhile."""
        return action(self.everyone)
