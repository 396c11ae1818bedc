"""The base class of the dense workloads, with the planning that they share."""

import numpy as np

from solvemeter.errors import InputError
from solvemeter.kernels._panel import STRIP_WIDTH
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import require_count
from solvemeter.solvers.distribution.shapes import Shape, choose_block, choose_grid
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.solution import Solution, is_large_growth
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.workload import Request, Workload

#: How many vectors every rank holds for each right-hand side while x is verified.
_CHECK_VECTORS = 16


class Method(Workload[DensePlan]):
    """The base class of a dense elimination on a block-cyclic layout.

    The defaults describe an elimination of [A | b] without fault tolerance.
    """

    settings = ("block", "pivoting")
    #: Whether the protection is a snapshot in memory, taken at each checkpoint.
    keeps_snapshots = False
    #: Whether a recovery changes the rounding errors. If so, A is scaled to keep them small.
    recovers_inexactly = False
    #: Whether the solver works on the transpose [Aᵀ; bᵀ].
    is_transposed = False
    default_pivoting = "tournament"

    def plan_on(
        self, grid: tuple[int, int], system: System, request: Request, saved: Shape | None
    ) -> DensePlan:
        require_count("size", system.size)
        block, pivoting = request.block, request.pivoting
        if self.is_external and request.precision == "mixed":
            raise InputError(f"{self.title} does not offer mixed precision here; use lu or ime")
        if self.is_external and pivoting not in (None, self.default_pivoting):
            raise InputError(f"{self.title} has only partial pivoting; use lu or ime")
        if block is None:
            block = (saved and saved.block) or choose_block(system.size, grid)
        return DensePlan(
            *(self, system.size, system.nrhs, request.precision, grid, min(block, system.size)),
            tolerance=request.tolerance,
            checkpointing=request.checkpointing,
            is_benchmark=system.is_benchmark,
            pivoting=self.default_pivoting if pivoting is None else pivoting,
        )

    def choose_grid(self, size: int, grids: list[tuple[int, int]]) -> tuple[int, int]:
        return choose_grid(size, grids)

    def idle_settings(self, request: Request) -> list[str]:
        has_no_choice = self.is_external or request.pivoting == self.default_pivoting
        return super().idle_settings(request) + ["pivoting"] * has_no_choice

    def takes_snapshots(self, request: Request) -> bool:
        return self.keeps_snapshots and request.tolerance > 0

    def spare_position(self, plan: DensePlan, spare: int) -> tuple[int, int] | None:
        """Return a spare's process row and column, or None if spares stay outside the grid.

        `spare` counts from 0 among the spares, and is not a rank.
        """
        return None

    def fault_points(self, plan: DensePlan) -> dict[str, int | None]:
        interval = 1 if plan.checkpointing.mtbf_seconds else plan.checkpoint_interval_steps
        return {"checkpoint": (plan.steps - 1) // interval if plan.takes_checkpoints else 0}

    def work_left(self, fraction: float) -> float:
        return fraction**3

    def buffer_entries(self, plan: DensePlan) -> int:
        """Return how many entries the work buffers have on the rank with the largest matrix."""
        height, width = (axis.count for axis in plan.axes(0, 0))
        panels = plan.panel_buffers * plan.block + 2 * STRIP_WIDTH
        swaps = 2 * width if plan.grid[0] > 1 else 0
        return panels * (height + plan.block) + swaps * plan.block

    def rank_bytes(self, plan: DensePlan) -> int:
        """Estimate the bytes that a solve allocates on the rank with the largest local matrix."""
        height, width = (axis.count for axis in plan.axes(0, 0))
        copies = 2.0 if plan.keeps_snapshots else 1.0
        if plan.is_mixed:  # During a fallback, a spare protects the matrix in both precisions.
            copies = 2.5 if plan.tolerance else 1.5
        entries = int(copies * height * width) + self.buffer_entries(plan)
        return entries * plan.dtype.itemsize + 8 * plan.size * (_CHECK_VECTORS * plan.nrhs + 64)

    def solve_unprotected(
        self, system: System, comm: Comm, precision: str, pivoting: str | None = None
    ) -> Reals:
        """Solve on all of `comm` and return x, with no protection, observer or verification."""
        plan = self.plan(system, comm.size, Request(precision, pivoting=pivoting))
        group = ProcessGroup(comm, plan)
        group.assemble()
        return self.solve(system, plan, group, Observer(), verified=False).x

    def explain_failure(self, solution: Solution) -> str:
        precision = "single" if solution.has_single_factors else "double"
        if is_large_growth(growth := solution.pivot_growth, len(solution.x)):
            if growth == np.inf:
                return f"pivot growth made {self.title}'s factors overflow"
            return (
                f"pivot growth made {self.title}'s factors about {growth:.0e} times as large as A"
            )
        if solution.has_zero_pivot:
            return f"rounding to {precision} precision left a pivot of zero"
        if not np.isfinite(solution.x).all():
            return f"x or A·x overflows in {precision} precision, unless the system is scaled"
        if growth is None:
            return (
                "the factors were incomplete after a resumed checkpoint or a process's death, "
                "so they could not refine x, and a solve from the start may pass"
            )
        if solution.was_recovered and self.recovers_inexactly:
            return f"the system is too ill-conditioned for a recovery in {precision} precision"
        return f"the system is too ill-conditioned or too badly scaled for {precision} precision"
