"""The callbacks through which a solver reports its progress and faults are injected."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

#: The two ways in which a solver deals with a silent error.
REPAIRED, ROLLED_BACK = "repaired", "rolled back"
#: A function that returns views of the floating-point arrays which a rank still needs.
NeededData = Callable[[], Sequence["NDArray[Any]"]]


class Observer:
    """A set of callbacks that follow the progress of a solve.

    Subclass it, override the methods that you need, and pass an instance as the `observer` of
    `solve` or `factor`. The solver calls the methods on every rank. By default they do nothing,
    unless their description says otherwise.

    To simulate the loss of some ranks, raise `SimulatedLoss` on every rank from a method whose name
    starts with `reach_`. Any other exception that only some ranks raise aborts the job after 10 s.

    Examples
    --------
    >>> from mpi4py import MPI
    >>> from solvemeter import GeneratedSystem, Observer, solve
    >>> class Progress(Observer):
    ...     def reach_step(self, step, steps):
    ...         print(f"{step} of {steps} steps done")
    >>> solution = solve(GeneratedSystem(64), MPI.COMM_SELF, block=32, observer=Progress())
    0 of 2 steps done
    1 of 2 steps done
    2 of 2 steps done
    """

    def enter_phase(self, name: str) -> None:
        """Handle the start of a phase of the solve, which lasts until the next phase starts.

        Parameters
        ----------
        name : str
            One of `"generate"` (generating or loading the system), `"encode"` (setting up the fault
            tolerance), `"solve"`, `"checkpoint"`, `"inject"` (wiping ranks for a `SimulatedLoss`),
            `"recover"`, `"refine"`, `"repair"` (of a silent error), `"verify"` and `"diagnose"` (a
            second solve that tests the system). A phase may be entered several times.
        """

    def enter_part(self, name: str, step: int | None = None) -> None:
        """Handle the start of one part of a step, within the current phase.

        Parameters
        ----------
        name : str
            For LU and IMe, one of `"panel"`, `"swap"`, `"triangular solve"`, `"update"` and
            `"catch-up"`. For CG, `"product"` or `"vectors"`. The search for silent
            errors is `"check"`, and the work that follows a run of steps is `"other"`.
        step : int, optional
            The step that the part belongs to, counted from 0. It is None for `"other"`.
        """

    def reach_step(self, step: int, steps: int) -> None:
        """Handle the point between two steps. This method may raise `SimulatedLoss`.

        It is also called before the first step and after the last.

        Parameters
        ----------
        step : int
            The number of steps that are complete. A step eliminates one panel, or is one iteration.
        steps : int
            The total number of steps. An iterative solver estimates it from its convergence.
        """

    def expose_data(self, needed: NeededData) -> None:
        """Handle the chance to flip a bit of the solver's data, which follows each `reach_step`.

        Parameters
        ----------
        needed : callable
            A function that returns views of the floating-point arrays which this rank still needs.
            Writing to them simulates a silent error.
        """

    def suspect_error(self, step: int) -> None:
        """Handle a failed check for silent errors. A repair or a rollback comes next.

        The method may be called again before `settle_error`, if that does not help.

        Parameters
        ----------
        step : int
            The number of steps that were complete at the check.
        """

    def settle_error(self, outcome: str | None) -> None:
        """Handle the end of a suspicion that `suspect_error` reported.

        Parameters
        ----------
        outcome : {"repaired", "rolled back"} or None
            How the error was removed. None means that the check failed again after a new start, so
            that its cause is rounding and not a silent error.
        """

    def reach_middle_of_checkpoint(self) -> None:
        """Handle the point at which a periodic checkpoint is partly written.

        This method may raise `SimulatedLoss`.
        """

    def miss_checkpoint(self, step: int, cause: str) -> None:
        """Handle a checkpoint that could not be written to disk. The solve continues.

        By default, this method passes a message to `note`.

        Parameters
        ----------
        step : int
            The number of steps that were complete at the checkpoint.
        cause : str
            Why the checkpoint could not be written.
        """
        self.note(f"the checkpoint after step {step} was not written: {cause}")

    def begin_operation(self, name: str, step: int) -> None:
        """Handle the start of an operation between two steps, in which a fault can be injected.

        Each solver names its own operations. IMe has `"catch-up"`, its deferred update of the
        columns that it needs next. By default, this method calls a method that is named after the
        operation, such as `begin_catch_up(step)`, if your subclass has one.

        Parameters
        ----------
        name : str
            The name of the operation.
        step : int
            The number of steps that are complete.
        """
        self._call_if_defined(f"begin_{name}", step)

    def reach_middle_of_operation(self, name: str, number: int) -> None:
        """Handle the point at which the operation that began last is partly done.

        This method may raise `SimulatedLoss`. By default, it calls a method that is named after the
        operation, such as `reach_middle_of_catch_up(number)`, if your subclass has one.

        Parameters
        ----------
        name : str
            The name of the operation.
        number : int
            The number of the operation among those of its name, counted from 1.
        """
        self._call_if_defined(f"reach_middle_of_{name}", number)

    def lose_ranks(self, ranks: Sequence[int]) -> None:
        """Handle the discovery that some ranks have lost their state. Recovery comes next.

        Parameters
        ----------
        ranks : sequence of int
            The ranks that were lost.
        """

    def recover_at(self, step: int) -> None:
        """Handle the end of a recovery, after which every rank has valid state again.

        Parameters
        ----------
        step : int
            The number of steps that are complete in the recovered state.
        """

    def resume_at(self, step: int) -> None:
        """Handle the resumption of a solve from a checkpoint on disk.

        Parameters
        ----------
        step : int
            The number of steps that are complete in the checkpoint.
        """

    def note(self, text: str) -> None:
        """Handle a message for the person who runs the solve, such as the reason for a refinement.

        Parameters
        ----------
        text : str
            The message, in one line.
        """

    def _call_if_defined(self, name: str, argument: int) -> None:
        if method := getattr(self, name.replace("-", "_"), None):
            method(argument)


class SimulatedLoss(Exception):
    """An exception that an `Observer` raises to make some ranks lose all of their state.

    Raise it on every rank at the same point, from a method whose name starts with `reach_`. The
    solver overwrites the data of those ranks with NaN and then recovers, or raises
    `UnrecoverableError` if its `tolerance` does not cover the loss. A recovered solve passes the
    same point again, so raise each loss only once.

    Parameters
    ----------
    ranks : sequence of int
        The ranks to lose. Compute ranks are numbered first, and spare ranks follow.

    Attributes
    ----------
    ranks : tuple of int
        The ranks to lose.

    Examples
    --------
    One process has no spare rank, so this solve cannot recover:

    >>> from mpi4py import MPI
    >>> from solvemeter import GeneratedSystem, Observer, SimulatedLoss, UnrecoverableError, solve
    >>> class LoseRankZero(Observer):
    ...     has_injected = False
    ...     def reach_step(self, step, steps):
    ...         if step == 1 and not self.has_injected:
    ...             self.has_injected = True
    ...             raise SimulatedLoss([0])
    >>> try:
    ...     solve(GeneratedSystem(64), MPI.COMM_SELF, observer=LoseRankZero())
    ... except UnrecoverableError as error:
    ...     print(error)
    rank 0 was lost, and the solve has no protection; give it a tolerance
    """

    def __init__(self, ranks: Sequence[int]) -> None:
        super().__init__(f"ranks {list(ranks)} are lost")
        self.ranks = tuple(ranks)
