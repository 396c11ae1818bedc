"""The one way to solve, for a user's own mpi4py program and for `solvemeter run`."""

from dataclasses import replace
from functools import partial

from threadpoolctl import threadpool_limits

from solvemeter.solvers.checks.refinement import refine
from solvemeter.solvers.checks.singularity import require_nonsingular
from solvemeter.solvers.checks.verification import verify
from solvemeter.solvers.distribution.collective_errors import aborting_on_lone_error, collectively
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import Checkpointing
from solvemeter.solvers.methods import METHODS, method_named
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System


def solve(
    system: System,
    comm: Comm,
    *,
    solver: str = "lu",
    precision: str = "double",
    grid: tuple[int, int] | None = None,
    block: int | None = None,
    tolerance: int = 0,
    checkpointing: Checkpointing | None = None,
    blas_threads: int = 1,
    observer: Observer | None = None,
    verified: bool = False,
) -> Solution:
    """Solve `system` on every rank of `comm`, which all pass the same arguments.

    `grid` is (process rows, process columns), by default the squarest that fits. With a
    `tolerance`, the last ranks of `comm` are spares. A `verified` solve reads the system again to
    check x, and refines it if a recovery has spoilt it. Raises `InputError`, `SingularMatrixError`
    or `UnrecoverableError`, on every rank.
    """
    method, observer = method_named(solver), observer or Observer()
    plan = method.plan(system, comm.size, precision, grid, block, tolerance, checkpointing)
    collectively(comm, method.require_library)
    with aborting_on_lone_error(comm), threadpool_limits(blas_threads, "blas"):
        solution = solve_on(Team(comm, plan), system, observer, verified)
        require_nonsingular(system, solution, observer, comm)
    return solution


def solve_on(team: Team, system: System, observer: Observer, verified: bool) -> Solution:
    """Solve by the team's plan. The processes of a `UlfmTeam` may die meanwhile."""
    method = METHODS[team.plan.method.name]
    team.assemble()
    solution = method.solve(system, team, observer)
    if not verified:
        return solution

    observer.enter_phase("verify")
    x, check = solution.x, team.run_collective(partial(verify, system, solution.x))
    if not check.passed and solution.was_recovered and method.recovers_inexactly:
        observer.note(f"recovery left a residual of {check.residual:.3g}, so x was refined")
        observer.enter_phase("refine")
        x = team.run_collective(partial(refine, method, team.plan.precision, system, x))
        observer.enter_phase("verify")
        check = team.run_collective(partial(verify, system, x))
    return replace(solution, x=x, verification=check)
