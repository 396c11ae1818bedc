"""The interface that every solver implements, with the planning that they share."""

from abc import ABC, abstractmethod

from solvemeter.errors import InputError
from solvemeter.kernels._panel import STRIP_WIDTH
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import Checkpointing, Plan, require_count
from solvemeter.solvers.distribution.shapes import Shape, choose_block, choose_grid, grids_of
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.resilience.protection import Protection
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System

#: How many vectors every rank holds for each right-hand side while x is verified.
_CHECK_VECTORS = 16


class Method(ABC):
    """The base class of a solver, which plans a solve, estimates its memory and runs it.

    The defaults describe an elimination of [A | b] without fault tolerance.
    """

    name: str
    title: str
    #: The protection that a tolerance turns on. None means no fault tolerance and no checkpoints.
    protection: type[Protection] | None = None
    #: Whether the protection is a snapshot in memory, taken at each checkpoint.
    keeps_snapshots = False
    #: Whether a recovery changes the rounding errors. If so, A is scaled to keep them small.
    recovers_inexactly = False
    #: Whether the solver works on the transpose [Aᵀ; bᵀ].
    is_transposed = False
    #: Whether another library does the work, with its own BLAS and its own MPI calls.
    is_external = False
    default_pivoting = "tournament"

    @abstractmethod
    def solve(
        self, system: System, group: ProcessGroup, observer: Observer, verified: bool
    ) -> Solution:
        """Solve the system on an assembled process group, ending in the phase "verify". Collective.

        A `verified` solve checks x with its factors, and refines x if its accuracy is in doubt. If
        no complete factors were kept, the returned solution has no verification yet.
        """

    def require_library(self) -> None:  # noqa: B027
        """Raise `InputError` if a library that this solver needs cannot be loaded."""

    def spare_ranks(self, grid: tuple[int, int], tolerance: int) -> int:
        """Return the number of spare ranks that a tolerance needs on a grid."""
        return tolerance

    def count_ranks(self, grid: tuple[int, int], tolerance: int) -> int:
        return grid[0] * grid[1] + self.spare_ranks(grid, tolerance)

    def spare_position(self, plan: Plan, spare: int) -> tuple[int, int] | None:
        """Return a spare's process row and column, or None if spares stay outside the grid.

        `spare` counts from 0 among the spares, and is not a rank.
        """
        return None

    def protected_groups(self, plan: Plan) -> list[list[int]]:
        """Return the groups of ranks that can each lose as many ranks as the tolerance."""
        return [list(range(plan.ranks))]

    def catch_ups(self, plan: Plan) -> int:
        """Return the number of catch-ups (IMe's deferred updates) in a solve with this plan."""
        return 0

    def work_left(self, fraction: float) -> float:
        """Return the fraction of the operations that remains when `fraction` of the rows remain."""
        return fraction**3

    def buffer_entries(self, plan: Plan) -> int:
        """Return how many entries the work buffers have on the rank with the largest matrix."""
        height, width = (axis.count for axis in plan.axes(0, 0))
        panels = plan.panel_buffers * plan.block + 2 * STRIP_WIDTH
        swaps = 2 * width if plan.grid[0] > 1 else 0
        return panels * (height + plan.block) + swaps * plan.block

    def rank_bytes(self, plan: Plan) -> int:
        """Estimate the bytes that a solve allocates on the rank with the largest local matrix."""
        height, width = (axis.count for axis in plan.axes(0, 0))
        copies = 2.0 if plan.keeps_snapshots else 1.0
        if plan.is_mixed:  # During a fallback, a spare protects the matrix in both precisions.
            copies = 2.5 if plan.tolerance else 1.5
        entries = int(copies * height * width) + self.buffer_entries(plan)
        return entries * plan.dtype.itemsize + 8 * plan.size * (_CHECK_VECTORS * plan.nrhs + 64)

    def plan(
        self,
        system: System,
        ranks: int,
        precision: str = "double",
        grid: tuple[int, int] | None = None,
        block: int | None = None,
        tolerance: int = 0,
        checkpointing: Checkpointing | None = None,
        pivoting: str | None = None,
        saved: Shape | None = None,
    ) -> Plan:
        """Plan a solve for exactly `ranks` ranks, spares included, or raise `InputError`.

        The grid and the block size are chosen if they are not given. The choice is the `saved`
        shape of any existing checkpoints, if that fits the ranks.
        """
        size, checkpointing = system.size, checkpointing or Checkpointing()
        require_count("number of right-hand sides", system.nrhs)
        require_count("tolerance", tolerance)
        if precision == "mixed":
            self.require_factors("mixed precision")
        if tolerance or checkpointing.directory is not None:
            self.require_protection()
        require_count("size", size)
        if self.is_external and pivoting not in (None, self.default_pivoting):
            raise InputError(f"{self.title} has only partial pivoting; use lu or ime")
        if grid is None and saved and self.count_ranks(saved.grid, tolerance) == ranks:
            grid = saved.grid
        if grid is None:
            grids = grids_of(ranks, lambda rows: self.spare_ranks((rows, 1), tolerance))
            grid = choose_grid(size, grids)
        rows, columns = grid
        require_count("grid's height", rows)
        require_count("grid's width", columns)
        grid = rows, columns
        if block is None:
            block = saved.block if saved else choose_block(size, grid)
        shape = size, system.nrhs, precision, grid, min(block, size), tolerance, checkpointing
        pivoting = self.default_pivoting if pivoting is None else pivoting
        plan = Plan(self, *shape, is_benchmark=system.is_benchmark, pivoting=pivoting)
        if plan.ranks != ranks:
            spares = f" and {plan.spare_ranks} spare" if plan.spare_ranks else ""
            raise InputError(
                f"the grid {rows}x{columns} needs {plan.ranks} ranks ({plan.compute_ranks} compute"
                f"{spares}), but the job has {ranks}; change the grid or the number of ranks"
            )
        if self.protection and tolerance and ranks > self.protection.max_ranks:
            raise InputError(f"{self.title} protects at most {self.protection.max_ranks:,} ranks")
        return plan

    def solve_unprotected(
        self, system: System, comm: Comm, precision: str, pivoting: str | None = None
    ) -> Reals:
        """Solve on all of `comm` and return x, with no protection, observer or verification."""
        group = ProcessGroup(comm, self.plan(system, comm.size, precision, pivoting=pivoting))
        group.assemble()
        return self.solve(system, group, Observer(), verified=False).x

    def require_factors(self, purpose: str) -> None:
        """Raise `InputError`, naming `purpose`, if this solver cannot keep its factors."""
        if self.is_external:
            raise InputError(f"{self.title} does not offer {purpose} here; use lu or ime")

    def require_protection(self) -> None:
        """Raise `InputError` if this solver has no fault tolerance and no checkpoints."""
        if self.protection is None:
            raise InputError(
                f"{self.title} has no fault tolerance or checkpoints; use another solver"
            )
