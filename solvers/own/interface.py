"""The base classes of a user's own solver, with and without fault tolerance."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from numpy.typing import ArrayLike

from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.systems.base import System


class Solver(ABC):
    """The base class of your own solver, for `run --solver` and campaigns.

    A plain function `NAME(system, comm, observer)` is a solver too. A class can also say what it
    needs and how many operations it does. Each solve gets a new instance, which is made without
    arguments and then given the attributes below.

    Attributes
    ----------
    title : str, optional
        A class attribute with the solver's name in summaries. By default it is the class's name.
    precision : {"double", "single", "mixed"}
        The run's `--precision`. With single, x is held to the limits of single precision.
    block : int or None
        The run's `--block`, if it was given.
    grid : tuple of int
        The process rows and process columns of the compute ranks.
    rtol : float or None
        The relative residual that x must reach, or None if x is judged as a direct solver's is.
    max_iterations : int or None
        The run's `--max-iterations`, if it was given.
    tolerance : int
        The number of ranks that may be lost at the same time. It is 0 unless the class is a
        `ProtectedSolver`.
    iterations : int or None
        Set it during the solve, if the result is to report a number of iterations.

    Examples
    --------
    >>> import numpy as np
    >>> from solvemeter import Solver
    >>> class Lapack(Solver):
    ...     def solve(self, system, comm, observer):
    ...         rows = np.arange(system.size)
    ...         return np.linalg.solve(system.entries(rows, rows), system.rhs(rows))
    """

    title: ClassVar[str]
    precision: str
    block: int | None
    grid: tuple[int, int]
    rtol: float | None
    max_iterations: int | None
    tolerance: int
    iterations: int | None = None

    @abstractmethod
    def solve(self, system: System, comm: Comm, observer: Observer) -> ArrayLike:
        """Solve the system on the ranks of `comm`, and return all of x on every rank.

        The call starts in the phase `"solve"`. To keep the reading of the matrix out of the solve
        time, enter the phase `"generate"` before it and `"solve"` after it. A phase with a name of
        your own counts as solving.

        Parameters
        ----------
        system : System
            The system. Its `rhs` always returns the right-hand sides, and its solution is hidden.
        comm : mpi4py.MPI.Intracomm
            The ranks of the solve. The calls on it are recorded as bursts.
        observer : Observer
            The receiver of the solver's phases, parts and steps. Calling it is optional.

        Returns
        -------
        array_like
            x, with shape `(size, nrhs)`, or `(size,)` for one right-hand side.
        """

    def count_operations(self, system: System) -> float | None:
        """Return the floating-point operations of the finished solve, which define its rate.

        Parameters
        ----------
        system : System
            The system that was solved.

        Returns
        -------
        float or None
            The count. The default, None, means LU's count for a direct solver, and no rate for one
            that is judged by `rtol`.
        """
        return None

    @classmethod
    def rank_bytes(cls, size: int, compute_ranks: int) -> int:
        """Estimate the memory of one rank, so that a run which cannot fit is refused early.

        Parameters
        ----------
        size : int
            The order n of the matrix.
        compute_ranks : int
            The number of ranks that share the work.

        Returns
        -------
        int
            The bytes. The default is 0.
        """
        return 0


class ProtectedSolver(Solver):
    """The base class of your own solver that survives lost ranks, and so gets fault injection.

    solvemeter calls `load`, `encode` and `advance`. After a loss it calls `rebuild`, and then
    `advance` again. A lost rank has a new instance by then, on which `load` was never called. After
    a real death `comm` is new too, so do not keep it between calls. The methods are collective, and
    the last ranks of `comm` are the spares.

    Attributes
    ----------
    step : int
        The number of steps that are complete. Keep it up to date, also in `rebuild`.
    operations : tuple of str
        A class attribute with the names that the solver passes to `Observer.begin_operation`, so
        that `--fault 0@NAME:1` is accepted. They are in lower case, with `-` or `_` for spaces.

    Examples
    --------
    Here every rank keeps the whole system, so any survivor can rebuild the others:

    >>> import numpy as np
    >>> from solvemeter import ProtectedSolver
    >>> class Replicated(ProtectedSolver):
    ...     def load(self, system, comm):
    ...         rows = np.arange(system.size)
    ...         self.data = system.entries(rows, rows), system.rhs(rows)
    ...     def advance(self, comm, observer):
    ...         observer.reach_step(0, 1)
    ...         return np.linalg.solve(*self.data)
    ...     def rebuild(self, comm, lost):
    ...         survivor = min(set(range(comm.size)) - set(lost))
    ...         self.data = comm.bcast(getattr(self, "data", None), survivor)
    """

    step = 0
    operations: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def spare_ranks(cls, grid: tuple[int, int], tolerance: int) -> int:
        """Return the number of spare ranks that a tolerance needs.

        Parameters
        ----------
        grid : tuple of int
            The process rows and process columns of the compute ranks.
        tolerance : int
            The number of ranks that may be lost at the same time.

        Returns
        -------
        int
            The number of spares. The default is `tolerance`.
        """
        return tolerance

    @abstractmethod
    def load(self, system: System, comm: Comm) -> None:
        """Read this rank's part of the system. This is not part of the solve time.

        Parameters
        ----------
        system : System
            The system, as `Solver.solve` gets it.
        comm : mpi4py.MPI.Intracomm
            The compute ranks and the spares.
        """

    def encode(self, comm: Comm) -> None:
        """Compute the redundant data from which `rebuild` works. By default it does nothing.

        Parameters
        ----------
        comm : mpi4py.MPI.Intracomm
            The compute ranks and the spares.
        """

    @abstractmethod
    def advance(self, comm: Comm, observer: Observer) -> ArrayLike:
        """Take the remaining steps, and return all of x on every rank.

        Call `observer.reach_step` on every rank wherever a loss may be injected, and let its
        exceptions and those of MPI pass.

        Parameters
        ----------
        comm : mpi4py.MPI.Intracomm
            The compute ranks and the spares.
        observer : Observer
            The receiver of the solver's phases, parts and steps.

        Returns
        -------
        array_like
            x, as `Solver.solve` returns it.
        """

    @abstractmethod
    def rebuild(self, comm: Comm, lost: Sequence[int]) -> None:
        """Restore the data of the lost ranks from the others, leaving all at the same step.

        Parameters
        ----------
        comm : mpi4py.MPI.Intracomm
            The compute ranks and the spares, with a replacement for each lost rank.
        lost : sequence of int
            The lost ranks, of which there are at most `tolerance`.
        """

    def solve(self, system: System, comm: Comm, observer: Observer) -> ArrayLike:
        """Call `load`, `encode` and `advance`, for a solve outside solvemeter's recovery loop."""
        self.load(system, comm)
        self.encode(comm)
        return self.advance(comm, observer)
