"""A user's solver as a workload: planning it, running it, and verifying the x that it returns."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from solvemeter.errors import InputError
from solvemeter.flops import nominal_flops
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import Plan, require_count
from solvemeter.solvers.distribution.shapes import Shape
from solvemeter.solvers.garbage import collecting_garbage
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.own.finding import Found, find_solver
from solvemeter.solvers.own.given_system import GivenSystem
from solvemeter.solvers.own.interface import ProtectedSolver, Solver
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.resilience.protection import require_covered
from solvemeter.solvers.resilience.recovery import ProtectedState, RecoveryLoop
from solvemeter.solvers.resilience.silent_errors import ErrorWatch
from solvemeter.solvers.solution import Solution, Verification
from solvemeter.solvers.sparse.plan import DEFAULT_RTOL, require_rtol
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.verification.checking import check_backward_errors
from solvemeter.solvers.verification.residuals import Scales
from solvemeter.solvers.verification.sparse import check_residual
from solvemeter.solvers.workload import Request, Workload

#: Above this size, a direct solver's verdict would take too long for a sparse matrix.
_MAX_SPARSE_AS_DENSE = 50_000
_UNTIMED_PHASES = ("verify", "diagnose", "inject", "standby", "startup", "shutdown", "write")


@dataclass(frozen=True)
class OwnPlan(Plan):
    """The plan of a user's solver. With an `rtol`, x is judged by its relative residual."""

    _: KW_ONLY
    block: int | None = None
    rtol: float | None = None
    max_iterations: int | None = None

    def choices(self) -> dict[str, Any]:
        return super().choices() | {"rtol": self.rtol}

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"block": self.block, "rtol": self.rtol}


class OwnWorkload(Workload[OwnPlan]):
    """The workload of a user's function or class, which is imported only when it is needed."""

    settings = ("block", "rtol", "max_iterations")
    is_external = names_own_phases = True

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def title(self) -> str:  # type: ignore[override]
        return str(getattr(self._code, "title", None) or self.name.rpartition(":")[2])

    @cached_property
    def source_hash(self) -> str | None:  # type: ignore[override]
        return self._found.source_hash

    @cached_property
    def max_protected_ranks(self) -> int:  # type: ignore[override]
        return sys.maxsize if self.is_protected else 0

    @property
    def is_protected(self) -> bool:
        return inspect.isclass(self._code) and issubclass(self._code, ProtectedSolver)

    @cached_property
    def _found(self) -> Found:
        found = find_solver(self.name)
        _require_interface(self.name, found.code)
        return found

    @property
    def _code(self) -> Any:
        return self._found.code

    def require_protection(self) -> None:
        if not self.is_protected:
            raise InputError(
                f"{self.title} has no fault tolerance or checkpoints; to get fault injection, make "
                "it a subclass of solvemeter.ProtectedSolver"
            )

    def plan_on(
        self, grid: tuple[int, int], system: System, request: Request, saved: Shape | None
    ) -> OwnPlan:
        if request.checkpointing.directory is not None:
            raise InputError(f"{self.title} has no checkpoints on disk; leave out --checkpoint-dir")
        is_poisson, rtol = system.is_sparse and system.is_benchmark, request.rtol
        if rtol is None and is_poisson:
            rtol = DEFAULT_RTOL
        if rtol is not None:
            require_rtol(rtol)
        elif system.is_sparse and system.size > _MAX_SPARSE_AS_DENSE:
            raise InputError(
                f"a sparse matrix of more than {_MAX_SPARSE_AS_DENSE:,} rows is verified by its "
                "relative residual; give --rtol"
            )
        require_count("block size", request.block or 1)
        return OwnPlan(
            *(self, system.size, system.nrhs, request.precision, grid),
            tolerance=request.tolerance,
            checkpointing=request.checkpointing,
            block=request.block,
            rtol=rtol,
            max_iterations=request.max_iterations,
        )

    def solve(
        self, system: System, plan: OwnPlan, group: ProcessGroup, observer: Observer, verified: bool
    ) -> Solution:
        state = _OwnState(self, system, plan, group, observer, verified)
        try:
            with redirect_stdout(sys.stderr):  # Standard output may be a JSON document.
                return RecoveryLoop(state, group, observer, ErrorWatch(group, observer)).run()
        except SystemExit as request:  # The other ranks would wait for this one for ever.
            error = RuntimeError(f"{self.title} called exit({request.code!r})")
            raise error.with_traceback(request.__traceback__) from None

    def new_solver(self, plan: OwnPlan) -> Any:
        """Return the user's function, or a new instance of their class with the run's settings."""
        if not inspect.isclass(self._code):
            return self._code
        solver = self._code()
        if isinstance(solver, Solver):
            for name in ("precision", "block", "grid", "rtol", "max_iterations", "tolerance"):
                setattr(solver, name, getattr(plan, name))
        return solver

    def spare_ranks(self, grid: tuple[int, int], tolerance: int) -> int:
        return self._code.spare_ranks(grid, tolerance) if tolerance and self.is_protected else 0

    def rank_bytes(self, plan: OwnPlan) -> int:
        estimate = getattr(self._code, "rank_bytes", None)
        own = estimate(plan.size, plan.compute_ranks) if estimate else 0
        return int(own) + 8 * 8 * plan.size * plan.nrhs

    def explain_failure(self, solution: Solution) -> str:
        return f"{self.title} returned an x that is not accurate enough"

    def suggest_remedy(self, solver: str) -> str:
        return f"the system is not the cause, since {solver} solves it"

    def count_operations(self, plan: OwnPlan, solution: Solution) -> float | None:
        if solution.operations is not None or plan.rtol is not None:
            return solution.operations
        return nominal_flops(plan.size, plan.nrhs)

    def fault_points(self, plan: OwnPlan) -> dict[str, int | None]:
        return dict.fromkeys(("checkpoint", *getattr(self._code, "operations", ())))


def _require_interface(name: str, code: Any) -> None:
    """Raise `InputError` unless a user's function or class can be called as a solver."""
    is_class, wanted = inspect.isclass(code), "(system, comm, observer)"
    if is_class and inspect.isabstract(code):
        missing = ", ".join(sorted(code.__abstractmethods__))
        raise InputError(f"the solver {name} does not define {missing}")
    if is_class and not (hasattr(code, "solve") or "__call__" in dir(code)):
        raise InputError(f"the class {name} needs a method solve{wanted}")
    try:
        inspect.signature(code).bind(*(() if is_class else (None,) * 3))
    except TypeError as error:
        form = "be made without arguments" if is_class else f"take {wanted}"
        raise InputError(f"the solver {name} must {form}: {error}") from None
    except ValueError:
        pass  # Compiled code may have no signature.


class _GuardedObserver:
    """A view of an observer that renames the phases in which a solver's work would not be timed."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._observer, name)

    def enter_phase(self, name: str) -> None:
        self._observer.enter_phase(f"own {name}" if name in _UNTIMED_PHASES else name)


class _OwnState(ProtectedState):
    """The state of a user's solver, which a loss replaces with a new instance."""

    def __init__(
        self,
        workload: OwnWorkload,
        system: System,
        plan: OwnPlan,
        group: ProcessGroup,
        observer: Observer,
        verified: bool,
    ) -> None:
        self._workload, self._system, self._plan = workload, system, plan
        self._group, self._observer, self._verified = group, observer, verified
        self._solver, self._was_recovered = workload.new_solver(plan), False

    @property
    def step(self) -> int:
        return int(getattr(self._solver, "step", 0))

    def load(self, resumes: bool) -> bool:
        with collecting_garbage(True):
            self._given = GivenSystem(self._system, self._group.grid.comm)
            if self._workload.is_protected:
                self._solver.load(self._given, self._group.grid.comm)
        return False

    def encode(self) -> None:
        if self._plan.tolerance:
            self._solver.encode(self._group.grid.comm)
            self._group.synchronise()

    def advance(self) -> Solution:
        solver, comm, observer = self._solver, self._group.grid.comm, self._observer
        observer.enter_phase("solve")
        with collecting_garbage(True):  # The user's code may depend on the collector.
            if self._workload.is_protected:
                returned = solver.advance(comm, _GuardedObserver(observer))
            else:
                returned = getattr(solver, "solve", solver)(
                    self._given, comm, _GuardedObserver(observer)
                )
        self._group.synchronise()
        observer.enter_part("other")
        observer.enter_phase("verify")
        solution = self._solution(returned, comm)
        count = getattr(solver, "count_operations", lambda system: None)(self._system)
        iterations = getattr(solver, "iterations", None)
        for name, value in (("operations", count), ("iterations", iterations)):
            if value is not None and not 0 <= value < np.inf:
                raise ValueError(f"{self._workload.title} counted {value} {name}")
        return replace(
            solution,
            was_recovered=self._was_recovered,
            iterations=comm.bcast(None if iterations is None else int(iterations)),
            operations=comm.bcast(None if count is None else float(count)),
        )

    def rebuild(self, lost: Sequence[int]) -> None:
        require_covered(lost, self._plan.tolerance)
        self._solver.rebuild(self._group.grid.comm, list(lost))
        self._was_recovered = True

    def wipe(self) -> None:
        self._solver = self._workload.new_solver(self._plan)

    def _solution(self, returned: Any, comm: Comm) -> Solution:
        """Verify what the user's code returned. Collective.

        Rank 0's x is the solution. If other ranks' differ, the one furthest from it must pass too.
        """
        plan, title = self._plan, self._workload.title
        x, own_problem = self._as_x(returned)
        for rank, problem in enumerate(comm.allgather(own_problem)):
            if problem:
                cause = f"on rank {rank}, {title} returned {problem}"
                check = Verification(np.inf, None, problem=cause)
                return Solution(np.full((plan.size, plan.nrhs), np.nan), verification=check)
        own, x = x, comm.bcast(x)
        if not self._verified:
            return Solution(x)
        check = self._check(x, comm)
        differs = comm.allgather(not np.array_equal(own, x, equal_nan=True))
        if check.passed and any(differs):
            distance = float(np.nan_to_num(abs(own - x).max() / abs(x).max(), nan=np.inf))
            rank = int(np.argmax(comm.allgather(distance)))
            if not self._check(comm.bcast(own, rank), comm).passed:
                cause = f"{title} returned another x on rank {rank} than on rank 0, and it is wrong"
                check = replace(check, problem=f"{cause}; every rank must return all of x")
        return Solution(x, verification=check, has_single_factors=plan.precision == "single")

    def _as_x(self, returned: Any) -> tuple[Reals, str | None]:
        """Convert what the solver returned to x, or say why it is not one."""
        size, nrhs = self._plan.size, self._plan.nrhs
        wanted = f"instead of all of x, with shape ({size}, {nrhs})"
        nothing = np.zeros(0)
        try:
            array = np.asarray(returned)
        except ValueError:
            return nothing, f"a {type(returned).__name__} of {len(returned)} items {wanted}"
        if array.dtype.kind not in "fiu":
            what = array.dtype if isinstance(returned, np.ndarray) else type(returned).__name__
            return nothing, f"{'None' if returned is None else what} {wanted}"
        if array.shape not in ((size, nrhs), (size,) if nrhs == 1 else None):
            return nothing, f"an array of shape {array.shape} {wanted}"
        return array.reshape(size, nrhs).astype(self._plan.dtype), None

    def _check(self, x: Reals, comm: Comm) -> Verification:
        system, rtol = self._system, self._plan.rtol
        with collecting_garbage(True):
            if rtol is None:
                return check_backward_errors(system, x, Scales.for_check(system, comm), comm)
            return check_residual(system, x[system.own_rows(comm)].astype(np.float64), rtol, comm)
