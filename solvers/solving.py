"""The one way to solve, for a user's own mpi4py program and for `solvemeter run`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from solvemeter.errors import InputError
from solvemeter.solvers.checks.verification import verify
from solvemeter.solvers.distribution.collective_errors import aborting_on_lone_error, collectively
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.distribution.plan import Checkpointing
from solvemeter.solvers.factors import Factors
from solvemeter.solvers.methods import METHODS, method_named
from solvemeter.solvers.methods.driver import Driver
from solvemeter.solvers.methods.factorisation import Elimination
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.disk import locking_checkpoints
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.singularity import require_nonsingular, require_nonsingular_factors
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.distributed import DistributedSystem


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
    in_place: bool = False,
) -> Solution:
    """Solve `system` on every rank of `comm`, which all pass the same arguments.

    `grid` is (process rows, process columns), by default the squarest that fits. With a
    `tolerance`, the last ranks of `comm` are spares. A `verified` solve reads the system again to
    check x, and refines it if a recovery has spoilt it. `in_place` overwrites the arrays of a
    `DistributedSystem`. Raises `InputError`, `SingularMatrixError` or `UnrecoverableError`, on
    every rank.
    """
    method, observer = method_named(solver), observer or Observer()
    if in_place:
        b = system.rhs(np.arange(system.size)) if isinstance(system, DistributedSystem) else ()
        factors = factor(
            system,
            comm,
            solver=solver,
            precision=precision,
            grid=grid,
            block=block,
            tolerance=tolerance,
            checkpointing=checkpointing,
            blas_threads=blas_threads,
            observer=observer,
            verified=verified,
            in_place=True,
        )
        factors.solve(b)
        return factors.solution

    plan = method.plan(system, comm.size, precision, grid, block, tolerance, checkpointing)
    collectively(comm, method.require_library)
    with _solving(comm, plan.checkpointing, blas_threads):
        solution = solve_on(Team(comm, plan), system, observer, verified)
        require_nonsingular(system, solution, observer, comm)
    return solution


def factor(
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
    in_place: bool = False,
) -> Factors:
    """Factor the matrix of `system`, with `solve`'s arguments, for right-hand sides to come."""
    method, observer = method_named(solver), observer or Observer()
    method.require_factors("factors or a solve in place")
    assert isinstance(method, Elimination)
    positions = own_array = None
    if in_place:
        system = _require_fit_in_place(system, comm, grid, block, checkpointing, verified)
        grid, block = system.grid[::-1], system.descriptor.blocks[0]
        positions = system.transposed_positions()
    plan = method.plan(system, comm.size, precision, grid, block, tolerance, checkpointing)
    team = Team(comm, replace(plan, nrhs=0, positions=positions))
    if in_place and isinstance(system, DistributedSystem):
        own_array = collectively(comm, partial(system.transposed_share, plan.dtype))

    with _solving(comm, plan.checkpointing, blas_threads):
        driver = Driver(method, system, team, observer, verified, own_array)
        team.assemble()
        solution = driver.solve()
        driver.factorisation.keep_only_factors()
        if in_place:
            require_nonsingular_factors(driver, solution)
        else:
            require_nonsingular(system, solution, observer, comm)
    return Factors(driver, solution, blas_threads)


def solve_on(team: Team, system: System, observer: Observer, verified: bool) -> Solution:
    """Solve by the team's plan. The processes of a `UlfmTeam` may die meanwhile."""
    team.assemble()
    solution = METHODS[team.plan.method.name].solve(system, team, observer, verified)
    if not verified or solution.verification:
        return solution
    observer.enter_phase("verify")
    return replace(solution, verification=team.run_collective(partial(verify, system, solution.x)))


@contextmanager
def _solving(comm: Comm, checkpointing: Checkpointing, blas_threads: int) -> Iterator[None]:
    with ExitStack() as stack:
        if checkpointing.directory is not None:
            lock = locking_checkpoints(None if comm.rank else checkpointing.directory)
            collectively(comm, partial(stack.enter_context, lock))
        with aborting_on_lone_error(comm), threadpool_limits(blas_threads, "blas"):
            yield


def _require_fit_in_place(
    system: System,
    comm: Comm,
    grid: tuple[int, int] | None,
    block: int | None,
    checkpointing: Checkpointing | None,
    verified: bool,
) -> DistributedSystem:
    if not isinstance(system, DistributedSystem):
        raise InputError("only a DistributedSystem can be solved in place")
    rows, columns = system.descriptor.blocks
    for is_unfit, cause in (
        (MPI.Comm.Compare(comm, system.comm) > MPI.CONGRUENT, "the ranks must be the system's own"),
        (rows != columns, f"the blocks must be square, not {rows} x {columns}"),
        (tuple(grid or system.grid) != tuple(system.grid), "the grid is the system's own"),
        (block not in (None, rows), "the block size is the descriptor's"),
        (verified, "nothing is left to verify x against"),
        (checkpointing and checkpointing.directory, "checkpoints cannot go to disk"),
    ):
        if is_unfit:
            raise InputError(f"in place, {cause}; change that, or leave out in_place")
    return system
