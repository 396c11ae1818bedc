"""The interface of a solver."""

from abc import ABC, abstractmethod

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Reals
from solvemeter.kernels.panels import STRIP_WIDTH
from solvemeter.solvers.distribution import plan as plans
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import Checkpointing, Plan, require_count
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.process_group import Team
from solvemeter.solvers.resilience.protection import Protection
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System

#: The vectors that every rank holds at once for each right-hand side while x is checked.
_CHECK_VECTORS = 16


class Method(ABC):
    """The defaults are those of an elimination of [A | b] that has no fault tolerance."""

    name: str
    title: str
    #: What a tolerance gives it. Without one, it takes no faults and no checkpoints.
    protection: type[Protection] | None = None
    #: Whether its protection is a snapshot in memory, taken at each checkpoint.
    keeps_snapshots = False
    #: Whether a recovery changes the rounding errors. Then the table is scaled to keep them small.
    recovers_inexactly = False
    #: Whether its table is [Aᵀ; bᵀ].
    is_transposed = False
    #: Whether another library does the work, with its own BLAS and unseen MPI calls.
    is_external = False

    @abstractmethod
    def solve(self, system: System, team: Team, observer: Observer, verified: bool) -> Solution:
        """Collective over an assembled team. Its last phase is "verify".

        A `verified` solve checks x with its factors, and refines it if it is in doubt. Without
        whole factors, it returns a solution that has no verification yet.
        """

    def require_library(self) -> None:  # noqa: B027
        """Raise `InputError` unless it can run on this machine."""

    def spare_ranks(self, grid: tuple[int, int], tolerance: int) -> int:
        return tolerance

    def spare_position(self, plan: Plan, spare: int) -> tuple[int, int] | None:
        return None

    def protected_groups(self, plan: Plan) -> list[list[int]]:
        """Each of these groups of ranks can lose as many as the tolerance."""
        return [list(range(plan.ranks))]

    def catch_ups(self, plan: Plan) -> int:
        return 0

    def work_left(self, share: float) -> float:
        """The share of the operations that remains, when this share of the rows does."""
        return share**3

    def buffer_entries(self, plan: Plan) -> int:
        """What it holds beside the table, on the rank with the largest share."""
        height, width = (axis.count for axis in plan.axes(0, 0))
        swaps = 3 * width if plan.grid[0] > 1 else 0
        return (2 * plan.block + STRIP_WIDTH) * (height + plan.block) + swaps * plan.block

    def rank_bytes(self, plan: Plan) -> int:
        """What it allocates on the rank with the largest share."""
        height, width = (axis.count for axis in plan.axes(0, 0))
        tables = 2.0 if plan.keeps_snapshots else 1.0
        if plan.is_mixed:  # While it falls back, a spare protects both tables.
            tables = 2.5 if plan.tolerance else 1.5
        entries = int(tables * height * width) + self.buffer_entries(plan)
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
    ) -> Plan:
        """Fit a solve to exactly `ranks` ranks, spares included, choosing what was left open."""
        size, checkpointing = system.size, checkpointing or Checkpointing()
        require_count("number of right-hand sides", system.nrhs)
        require_count("tolerance", tolerance)
        if precision == "mixed":
            self.require_factors("mixed precision")
        if tolerance or checkpointing.directory is not None:
            self.require_protection()
        rows, columns = grid or plans.choose_grid(
            ranks, lambda p: self.spare_ranks((p, 1), tolerance)
        )
        require_count("grid's height", rows)
        require_count("grid's width", columns)
        grid = rows, columns
        block = plans.choose_block(size, grid) if block is None else min(block, size)
        shape = size, system.nrhs, precision, grid, block, tolerance, checkpointing
        plan = Plan(self, *shape, is_benchmark=system.is_benchmark)
        if plan.ranks != ranks:
            spares = f" and {plan.spare_ranks} spare" if plan.spare_ranks else ""
            raise InputError(
                f"the grid {rows}x{columns} needs {plan.ranks} ranks ({plan.compute_ranks} compute"
                f"{spares}), but the job has {ranks}; change the grid or the number of ranks"
            )
        if self.protection and tolerance and ranks > self.protection.most_ranks:
            raise InputError(f"{self.title} protects at most {self.protection.most_ranks:,} ranks")
        return plan

    def solve_plainly(self, system: System, comm: Comm, precision: str) -> Reals:
        """x, from all of `comm`, with no protection and no observer."""
        team = Team(comm, self.plan(system, comm.size, precision))
        team.assemble()
        return self.solve(system, team, Observer(), verified=False).x

    def require_factors(self, purpose: str) -> None:
        if self.is_external:
            raise InputError(f"{self.title} does not offer {purpose} here; use lu or ime")

    def require_protection(self) -> None:
        if self.protection is None:
            raise InputError(
                f"{self.title} has no fault tolerance or checkpoints; use another solver"
            )
