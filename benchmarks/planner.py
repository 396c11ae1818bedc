"""The solvers' planning rules, in the form that the advice model needs."""

from solvemeter.analysis.models.advice.planner import Schedule
from solvemeter.solvers.distribution.plan import MAX_TOLERANCE, Checkpointing, Plan
from solvemeter.solvers.distribution.shapes import choose_block, squarest_grid
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.resilience.schedule import daly_interval_seconds


class SolverPlanner:
    """The advice model's `Planner`, implemented with the code that plans a real solve."""

    max_tolerance = MAX_TOLERANCE

    def default_block(self, size: int, compute_ranks: int) -> int:
        return choose_block(size, squarest_grid(compute_ranks))

    def spare_ranks(self, solver: str, compute_ranks: int, tolerance: int) -> int:
        return METHODS[solver].spare_ranks(squarest_grid(compute_ranks), tolerance)

    def can_protect(self, solver: str, ranks: int) -> bool:
        protection = METHODS[solver].protection
        return protection is not None and ranks <= protection.max_ranks

    def schedule(
        self, solver: str, size: int, block: int, is_on_disk: bool, every_steps: int | None = None
    ) -> Schedule:
        # An imported study may name a solver that solvemeter lacks. Assume that it works like LU.
        method = METHODS.get(solver, METHODS["lu"])
        # The steps do not depend on the grid, the precision or where the checkpoints go.
        checkpointing = Checkpointing(every_steps, directory=".")
        plan = Plan(method, size, 1, "double", (1, 1), block, checkpointing=checkpointing)
        return Schedule(
            solver=method.name,
            size=size,
            block=block,
            steps=plan.steps,
            is_on_disk=is_on_disk,
            interval_steps=plan.checkpoint_interval_steps,
            work_left_after=plan.work_left_after,
            interval_seconds=daly_interval_seconds,
        )
