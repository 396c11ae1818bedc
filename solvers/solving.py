"""The one way to solve, for a user's own mpi4py program and for `solvemeter run`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.diagnosis import diagnose, has_tiny_pivot
from solvemeter.solvers.distribution.collective_errors import aborting_on_lone_error, collectively
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.distribution.plan import Checkpointing, Plan
from solvemeter.solvers.factors import Factors
from solvemeter.solvers.methods import METHODS, method_named
from solvemeter.solvers.methods.driver import Driver
from solvemeter.solvers.methods.factorisation import Elimination
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.disk import locking_checkpoints
from solvemeter.solvers.resilience.process_group import Team
from solvemeter.solvers.solution import Solution, VerificationError
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.distributed import DistributedSystem
from solvemeter.solvers.systems.rhs import DerivedSystem, require_one_system
from solvemeter.solvers.verification.checking import Inverse, check_and_refine, check_without_x
from solvemeter.solvers.verification.projections import Projections
from solvemeter.solvers.verification.residuals import Scales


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
    verified: bool = True,
    in_place: bool = False,
) -> Solution:
    """Solve `system` on every rank of `comm`, which all pass the same arguments.

    `grid` is (process rows, process columns), by default the squarest that fits. With a
    `tolerance`, the last ranks of `comm` are spares. A `verified` solve checks x, and refines it
    if it is in doubt. `in_place` overwrites the arrays of a `DistributedSystem`. Raises
    `InputError`, `SingularMatrixError`, `VerificationError` or `UnrecoverableError`, on every rank.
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

    require_one_system(system, comm, with_rhs=True)
    plan = method.plan(system, comm.size, precision, grid, block, tolerance, checkpointing)
    collectively(comm, method.require_library)
    with _solving(comm, plan.checkpointing, blas_threads):
        solution = solve_on(Team(comm, plan), system, observer, verified)
        if verified:
            solution = diagnose(system, solution, solver, observer, comm)
        elif has_tiny_pivot(solution):
            # Even an unchecked solve reports a singular matrix, and returns no x made of NaN.
            unchecked = check_without_x(system, solution, None)
            diagnosed = diagnose(system, unchecked, solver, observer, comm)
            solution = diagnosed if solution.has_zero_pivot else solution
    if solution.verification and not solution.verification.passed:
        raise VerificationError(solution)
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
    verified: bool = True,
    in_place: bool = False,
) -> Factors:
    """Factor the matrix of `system`, with `solve`'s arguments, for right-hand sides to come."""
    method, observer = method_named(solver), observer or Observer()
    method.require_factors("factors or a solve in place")
    assert isinstance(method, Elimination)
    require_one_system(system, comm, with_rhs=False)
    positions = own_array = projections = None
    if in_place:
        system = _require_fit_in_place(system, comm, grid, block, checkpointing)
        grid, block = system.grid[::-1], system.descriptor.blocks[0]
        positions = system.transposed_positions()
    plan = method.plan(system, comm.size, precision, grid, block, tolerance, checkpointing)
    team = Team(comm, replace(plan, nrhs=0, positions=positions))
    if in_place and isinstance(system, DistributedSystem):
        own_array = collectively(comm, partial(system.transposed_share, plan.dtype))

    with _solving(comm, plan.checkpointing, blas_threads):
        if verified and in_place:
            projections = Projections.of(system, Scales.of(system, comm), comm)
        driver = Driver(method, system, team, observer, own_array)
        team.assemble()
        solution = driver.solve()
        driver.factorisation.keep_only_factors()
        if verified and not in_place:
            ledger = driver.factorisation.table.ledger
            scales = Scales(ledger.equation_scales.copy(), ledger.unknown_scales.copy())
            projections = Projections.of(system, scales, comm)
        return Factors(driver, solution, projections, blas_threads)


def solve_on(team: Team, system: System, observer: Observer, verified: bool) -> Solution:
    """Solve by the team's plan. The processes of a `UlfmTeam` may die meanwhile.

    The verdict of a `verified` solve is final only after `diagnose`.
    """
    team.assemble()
    solution = METHODS[team.plan.method.name].solve(system, team, observer, verified)
    if not verified or solution.verification:
        return solution
    observer.enter_phase("verify")
    check = partial(_check_without_factors, team.plan, system, solution, observer)
    return team.run_collective(check)


def _check_without_factors(
    plan: Plan, system: System, solution: Solution, observer: Observer, comm: Comm
) -> Solution:
    """Check x where no whole factors were kept, so that each refinement is a whole solve."""
    if solution.has_zero_pivot:
        return check_without_x(system, solution, None)
    scales = Scales.for_check(system, comm)

    def solve_anew(scaled_b: Doubles) -> Doubles:
        derived = DerivedSystem(system, scaled_b / scales.equations[:, None])
        x = METHODS[plan.method.name].solve_plainly(derived, comm, plan.precision)
        return x / scales.unknowns[:, None]

    return check_and_refine(system, solution, Inverse(scales, solve_anew), comm, observer)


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
) -> DistributedSystem:
    if not isinstance(system, DistributedSystem):
        raise InputError("only a DistributedSystem can be solved in place")
    rows, columns = system.descriptor.blocks
    for is_unfit, cause in (
        (MPI.Comm.Compare(comm, system.comm) > MPI.CONGRUENT, "the ranks must be the system's own"),
        (rows != columns, f"the blocks must be square, not {rows} x {columns}"),
        (tuple(grid or system.grid) != tuple(system.grid), "the grid is the system's own"),
        (block not in (None, rows), "the block size is the descriptor's"),
        (checkpointing and checkpointing.directory, "checkpoints cannot go to disk"),
    ):
        if is_unfit:
            raise InputError(f"in place, {cause}; change that, or leave out in_place")
    return system
