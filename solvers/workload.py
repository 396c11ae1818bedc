"""The interface of a workload, which is all that runs and campaigns know of a solver.

A workload says what it needs, plans a solve, runs it, checks its answer and counts its operations.
The dense eliminations in `methods/` are one family of workloads. `sparse/` has CG, and `own/`
makes a workload of a user's solver.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from typing import Generic, TypeVar

from solvemeter.errors import InputError
from solvemeter.flops import nominal_flops
from solvemeter.solvers.distribution.plan import Checkpointing, Plan, require_count
from solvemeter.solvers.distribution.shapes import Shape, grids_of, squarest_grid
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System

AnyPlan = TypeVar("AnyPlan", bound=Plan)


@dataclass(frozen=True)
class Request:
    """The settings that a user asks for. A setting that is None is left to the workload."""

    precision: str = "double"
    grid: tuple[int, int] | None = None
    tolerance: int = 0
    checkpointing: Checkpointing = field(default_factory=Checkpointing)
    block: int | None = None
    pivoting: str | None = None
    rtol: float | None = None
    protection: str | None = None
    max_iterations: int | None = None
    copy_every: int | None = None
    #: Whether the caller needs x. If not, a workload may leave it distributed.
    gathers_x: bool = True


#: The settings of a `Request` that only some workloads have.
OPTIONAL_SETTINGS = tuple(each.name for each in fields(Request))[4:-1]


class Workload(ABC, Generic[AnyPlan]):
    """The base class of a solver. Its defaults describe one without fault tolerance."""

    name: str
    title: str
    #: Those of the `OPTIONAL_SETTINGS` that this workload has.
    settings: tuple[str, ...] = ()
    #: The names of the protections that a tolerance can give, with the default first.
    protections: tuple[str, ...] = ()
    #: The largest number of ranks that a tolerance can protect, or 0 without fault tolerance.
    max_protected_ranks = 0
    #: Whether another library does the work, with its own BLAS and its own MPI calls.
    is_external = False
    #: Whether solvemeter's own dense matrix product does most of the work.
    uses_own_gemm = False
    #: Whether the matrix must be symmetric positive definite, which a generated dense one is not.
    needs_definite = False
    #: Whether the workload exposes its data to the observer, so that bits can be flipped in it.
    exposes_data = True
    #: Whether the workload may enter phases with names of its own, which count as solving.
    names_own_phases = False
    #: A hash of the workload's code, if that is not part of solvemeter.
    source_hash: str | None = None

    def plan(
        self, system: System, ranks: int, request: Request, saved: Shape | None = None
    ) -> AnyPlan:
        """Plan a solve for exactly `ranks` ranks, spares included, or raise `InputError`.

        A grid that is not requested is chosen. The choice is the `saved` shape of any existing
        checkpoints, if that fits the ranks.
        """
        tolerance, grid = request.tolerance, request.grid
        require_count("number of right-hand sides", system.nrhs)
        require_count("tolerance", tolerance)
        if tolerance or request.checkpointing.directory is not None:
            self.require_protection()
        require_count("size of a sparse system" if system.is_sparse else "size", system.size)
        for name in OPTIONAL_SETTINGS:
            if getattr(request, name) is not None and name not in self.settings:
                option = name.replace("_", "-")
                raise InputError(f"--{option} does not apply to {self.title}; leave it out")
        if grid is None and saved and self.count_ranks(saved.grid, tolerance) == ranks:
            grid = saved.grid
        if grid is None:
            grids = grids_of(ranks, lambda rows: self.spare_ranks((rows, 1), tolerance))
            grid = self.choose_grid(system.size, grids)
        rows, columns = grid
        require_count("grid's height", rows)
        require_count("grid's width", columns)
        plan = self.plan_on((rows, columns), system, request, saved)
        if plan.ranks != ranks:
            spares = f" and {plan.spare_ranks} spare" if plan.spare_ranks else ""
            raise InputError(
                f"the grid {rows}x{columns} needs {plan.ranks} ranks ({plan.compute_ranks} compute"
                f"{spares}), but the job has {ranks}; change the grid or the number of ranks"
            )
        if tolerance and ranks > self.max_protected_ranks:
            raise InputError(f"{self.title} protects at most {self.max_protected_ranks:,} ranks")
        return plan

    @abstractmethod
    def plan_on(
        self, grid: tuple[int, int], system: System, request: Request, saved: Shape | None
    ) -> AnyPlan:
        """Complete the plan of a solve whose grid is chosen, or raise `InputError`."""

    @abstractmethod
    def solve(
        self, system: System, plan: AnyPlan, group: ProcessGroup, observer: Observer, verified: bool
    ) -> Solution:
        """Solve the system on an assembled process group, and conclude the group. Collective.

        The solve ends in the phase "verify". With `verified`, the solution has a verification,
        which `diagnosis.diagnose` makes final.
        """

    @abstractmethod
    def rank_bytes(self, plan: AnyPlan) -> int:
        """Estimate the bytes that a solve allocates on the rank with the largest share."""

    @abstractmethod
    def explain_failure(self, solution: Solution) -> str:
        """Return the likely cause of a solution that failed its verification, as text."""

    def suggest_remedy(self, solver: str) -> str:
        """Return what to do about a failed solve, if `solver` passes in double precision."""
        return f"use {'' if solver == self.name else f'the solver {solver} in '}double precision"

    def count_operations(self, plan: AnyPlan, solution: Solution) -> float | None:
        """Return the floating-point operations that define a solve's rate, or None if unknown."""
        return nominal_flops(plan.size, plan.nrhs)

    def choose_grid(self, size: int, grids: list[tuple[int, int]]) -> tuple[int, int]:
        """Return the best of some grids for a system of this size. The first is the squarest."""
        return grids[0]

    def usual_grid(self, compute_ranks: int) -> tuple[int, int]:
        """Return the grid that a campaign gives to a number of ranks, whatever the size."""
        return squarest_grid(compute_ranks)

    def spare_ranks(self, grid: tuple[int, int], tolerance: int) -> int:
        """Return the number of spare ranks that a tolerance needs on a grid."""
        return tolerance

    def count_ranks(self, grid: tuple[int, int], tolerance: int) -> int:
        return grid[0] * grid[1] + self.spare_ranks(grid, tolerance)

    def protected_groups(self, plan: AnyPlan) -> list[list[int]]:
        """Return the groups of ranks that can each lose as many ranks as the tolerance."""
        return [list(range(plan.ranks))]

    def fault_points(self, plan: AnyPlan) -> dict[str, int | None]:
        """Map each operation in whose middle a fault can be injected to how often it occurs.

        A count of None means that it is not known before the solve.
        """
        return {}

    def work_left(self, fraction: float) -> float:
        """Return the fraction of the operations that remains when `fraction` of the steps do."""
        return fraction

    def idle_settings(self, request: Request) -> list[str]:
        """Return the names of a run's settings that would have no effect with this request.

        A campaign leaves them out, so that jobs which differ only in them become one job.
        """
        idle = [name for name in OPTIONAL_SETTINGS if name not in self.settings]
        if request.checkpointing.directory is None and not self.takes_snapshots(request):
            idle += ["checkpoint_every", "mtbf_seconds"]
        return idle

    def takes_snapshots(self, request: Request) -> bool:
        """Return whether the requested protection takes checkpoints in memory."""
        return False

    def require_library(self) -> None:
        """Raise `InputError` if a library that this solver needs cannot be loaded."""

    def require_protection(self) -> None:
        """Raise `InputError` if this solver has no fault tolerance and no checkpoints."""
        if not self.max_protected_ranks:
            raise InputError(
                f"{self.title} has no fault tolerance or checkpoints; use another solver"
            )
