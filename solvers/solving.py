"""The solvers, for a user's own mpi4py program."""

from mpi4py import MPI
from threadpoolctl import threadpool_limits

from solvemeter.solvers.checks.singularity import require_nonsingular
from solvemeter.solvers.checks.verification import check_entries
from solvemeter.solvers.distribution.plan import SOLVERS, Checkpointing, make_plan
from solvemeter.solvers.errors import InputError
from solvemeter.solvers.methods.driver import Solution, run_solve
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.generated import GeneratedSystem


def solve(
    system: System,
    comm: MPI.Intracomm,
    *,
    solver: str = "lu",
    precision: str = "double",
    grid: tuple[int, int] | None = None,
    block: int | None = None,
    tolerance: int = 0,
    checkpointing: Checkpointing | None = None,
    blas_threads: int = 1,
    observer: Observer | None = None,
) -> Solution:
    """Solve `system` on every rank of `comm`, which all pass the same arguments.

    `solver` is "lu" or "ime". `grid` is (process rows, process columns), by default the squarest
    that fits. With a `tolerance`, the last ranks of `comm` are spares. Raises `InputError`,
    `SingularMatrixError` or `UnrecoverableError`, on every rank.
    """
    if solver not in SOLVERS:
        raise InputError(f"the solver must be lu or ime, not {solver!r}")
    plan = make_plan(
        solver,
        system.size,
        system.nrhs,
        comm.size,
        precision=precision,
        grid=grid,
        block=block,
        tolerance=tolerance,
        checkpointing=checkpointing,
    )
    is_trusted = isinstance(system, GeneratedSystem)
    with threadpool_limits(blas_threads, "blas"):
        if not is_trusted:
            check_entries(system, plan.dtype, comm)
        team = Team(comm, plan)
        team.assemble()
        solution = run_solve(system, team, observer or Observer())
        if not is_trusted:
            require_nonsingular(system, solution, comm)
    return solution
