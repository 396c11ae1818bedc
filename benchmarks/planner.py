"""The solvers' planning rules, in the form that advice and predictions need."""

from collections.abc import Iterable

from solvemeter.analysis.models.advice.planner import MeasuredGrid, Schedule
from solvemeter.harness.records.configuration import parse_grid
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.plan import MAX_TOLERANCE, Checkpointing
from solvemeter.solvers.distribution.shapes import (
    choose_block,
    choose_grid,
    grids_of,
    squarest_grid,
)
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.registry import BUILT_IN
from solvemeter.solvers.resilience.schedule import daly_interval_seconds


def default_block(size: int, compute_ranks: int, grid: str | None = None) -> int:
    """Return the block size that `run` chooses on a grid, or without one on the squarest."""
    return choose_block(size, parse_grid(grid) if grid else squarest_grid(compute_ranks))


def default_grid(size: int, compute_ranks: int) -> str:
    """Return the grid that `run` chooses, as text."""
    return "{}x{}".format(*choose_grid(size, grids_of(compute_ranks)))


def grid_to_give(size: int, compute_ranks: int, measured: Iterable[MeasuredGrid]) -> str | None:
    """Return the `--grid` that makes a run like some measured jobs, or None if it needs none.

    That is the grid of the job on as many ranks that is nearest in size, or else the squarest.
    """
    alike = [(abs(n - size), grid) for n, ranks, grid in measured if ranks == compute_ranks]
    grid = min(alike)[1] if alike else "{}x{}".format(*squarest_grid(compute_ranks))
    return None if grid == default_grid(size, compute_ranks) else grid


class SolverPlanner:
    """The advice model's `Planner`, implemented with the code that plans a real solve."""

    max_tolerance = MAX_TOLERANCE
    default_block = staticmethod(default_block)

    def __init__(self) -> None:
        self.protections = {
            name: each.protections for name, each in BUILT_IN.items() if each.protections
        }

    def spare_ranks(self, solver: str, compute_ranks: int, tolerance: int) -> int:
        return BUILT_IN[solver].spare_ranks(squarest_grid(compute_ranks), tolerance)

    def can_protect(self, solver: str, ranks: int) -> bool:
        return ranks <= BUILT_IN[solver].max_protected_ranks

    def schedule(
        self, solver: str, size: int, block: int, is_on_disk: bool, every_steps: int | None = None
    ) -> Schedule:
        # An imported study may name a solver that solvemeter lacks. Assume that it works like LU.
        method = METHODS.get(solver, METHODS["lu"])
        # The steps do not depend on the grid, the precision or where the checkpoints go.
        checkpointing = Checkpointing(every_steps, directory=".")
        plan = DensePlan(method, size, 1, "double", (1, 1), block, checkpointing=checkpointing)
        return Schedule(
            size=size,
            block=block,
            steps=plan.steps,
            is_on_disk=is_on_disk,
            interval_steps=plan.checkpoint_interval_steps,
            work_left_after=plan.work_left_after,
            interval_seconds=daly_interval_seconds,
            saves_all_factors=getattr(method, "needs_factors", True),
        )

    def iterative_schedule(self, size: int, steps: int, is_on_disk: bool) -> Schedule:
        return Schedule(
            size=size,
            block=None,
            steps=steps,
            is_on_disk=is_on_disk,
            interval_steps=-(-steps // 4),
            work_left_after=lambda step: 1 - step / steps,
            interval_seconds=daly_interval_seconds,
        )
