"""Conjugate gradients as a workload: its planning, its memory and its count of operations."""

from solvemeter.errors import InputError
from solvemeter.solvers.distribution.shapes import Shape
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.erasure import MAX_CODED_RANKS
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.resilience.recovery import RecoveryLoop
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.sparse.plan import (
    CHECKPOINTS,
    DEFAULT_RTOL,
    PROTECTIONS,
    RECONSTRUCTION,
    IterativePlan,
)
from solvemeter.solvers.sparse.state import CgState
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.generated import GeneratedSystem
from solvemeter.solvers.workload import Request, Workload

#: A non-zero takes 12 bytes. While x is verified, the input's own copy is in memory beside it.
_NONZERO_BYTES = 28
_VECTORS = 20
#: Beside the product, an iteration has three inner products, three updates and the preconditioner.
_FLOPS_PER_ROW = 13


class ConjugateGradients(Workload[IterativePlan]):
    """Conjugate gradients with a Jacobi preconditioner, for a sparse positive definite matrix."""

    name, title, protections = "cg", "CG", PROTECTIONS
    settings = ("rtol", "protection", "max_iterations", "copy_every")
    max_protected_ranks = MAX_CODED_RANKS
    needs_definite = True

    def plan_on(
        self, grid: tuple[int, int], system: System, request: Request, saved: Shape | None
    ) -> IterativePlan:
        if isinstance(system, GeneratedSystem):
            raise InputError(
                "CG needs a symmetric positive definite matrix, which a random dense one is not; "
                "give --poisson SIDE or a sparse --matrix"
            )
        if request.precision != "double":
            raise InputError(f"CG has only double precision, not {request.precision}")
        if system.nrhs != 1:
            raise InputError(f"CG solves for one right-hand side, but the system has {system.nrhs}")
        protection, is_on_disk = request.protection, request.checkpointing.directory is not None
        if protection and not request.tolerance and not (protection == CHECKPOINTS and is_on_disk):
            raise InputError(
                f"the protection {protection} needs a tolerance; give one of 1 or more"
            )
        return IterativePlan(
            *(self, system.size, 1, "double", (1, grid[0] * grid[1])),
            tolerance=request.tolerance,
            checkpointing=request.checkpointing,
            rtol=DEFAULT_RTOL if request.rtol is None else request.rtol,
            protection=(protection or CHECKPOINTS) if request.tolerance else None,
            max_iterations=request.max_iterations,
            copy_every=request.copy_every,
            max_nonzeros=getattr(system, "max_nonzeros", 0),
            gathers_x=request.gathers_x,
        )

    def solve(
        self,
        system: System,
        plan: IterativePlan,
        group: ProcessGroup,
        observer: Observer,
        verified: bool,
    ) -> Solution:
        state = CgState(system, plan, group, observer, verified)
        return RecoveryLoop(state, group, observer, state.watch).run()

    def rank_bytes(self, plan: IterativePlan) -> int:
        vectors = _VECTORS + 4 * plan.tolerance * (plan.protection == RECONSTRUCTION)
        shared = _NONZERO_BYTES * plan.max_nonzeros + 8 * vectors * plan.size
        return shared // plan.compute_ranks + 8 * plan.size * plan.gathers_x

    def explain_failure(self, solution: Solution) -> str:
        return "CG did not converge"

    def count_operations(self, plan: IterativePlan, solution: Solution) -> float:
        per_iteration = 2 * (solution.nonzeros or 0) + _FLOPS_PER_ROW * plan.size
        return per_iteration * (solution.iterations or 0)

    def choose_grid(self, size: int, grids: list[tuple[int, int]]) -> tuple[int, int]:
        return grids[-1]

    def usual_grid(self, compute_ranks: int) -> tuple[int, int]:
        return 1, compute_ranks

    def fault_points(self, plan: IterativePlan) -> dict[str, int | None]:
        return {"checkpoint": None if plan.takes_checkpoints else 0}

    def takes_snapshots(self, request: Request) -> bool:
        return request.tolerance > 0 and request.protection != RECONSTRUCTION

    def idle_settings(self, request: Request) -> list[str]:
        reconstructs = request.tolerance and request.protection == RECONSTRUCTION
        is_default = {"protection": not reconstructs, "copy_every": not reconstructs}
        is_default |= {"rtol": request.rtol == DEFAULT_RTOL, "grid": True}
        return super().idle_settings(request) + [name for name in is_default if is_default[name]]
