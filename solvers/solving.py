"""The entry points `solve` and `factor`, and `solve_on`, which `solvemeter run` also calls."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from solvemeter.errors import InputError
from solvemeter.solvers.diagnosis import diagnose, has_tiny_pivot
from solvemeter.solvers.distribution.collective_errors import aborting_on_lone_error, collectively
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.distribution.plan import Checkpointing, require_count
from solvemeter.solvers.distribution.shapes import Shape
from solvemeter.solvers.factors import Factors
from solvemeter.solvers.methods.driver import Driver
from solvemeter.solvers.methods.factorisation import Elimination
from solvemeter.solvers.methods.one_precision import DenseSolve
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.registry import workload_named
from solvemeter.solvers.resilience.disk import locking_checkpoints, saved_shape
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.solution import Solution, VerificationError
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.distributed import DistributedSystem
from solvemeter.solvers.systems.rhs import require_one_system
from solvemeter.solvers.verification.checking import check_without_x
from solvemeter.solvers.verification.projections import Projections
from solvemeter.solvers.verification.residuals import Scales
from solvemeter.solvers.workload import AnyPlan, Request, Workload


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
    pivoting: str | None = None,
    rtol: float | None = None,
    protection: str | None = None,
    max_iterations: int | None = None,
) -> Solution:
    """Solve a linear system A·x = b on the ranks of a communicator.

    The call is collective: every rank passes the same arguments, and gets all of x. This is the
    same solve that `solvemeter run` measures.

    Parameters
    ----------
    system : System
        The system to solve: a `GeneratedSystem`, a `PoissonSystem`, a `StoredSystem`, a
        `DistributedSystem` or your own subclass of `System`.
    comm : mpi4py.MPI.Intracomm
        Any communicator. Its size must equal the ranks of the grid plus the spare ranks.
    solver : str, default "lu"
        `"lu"`, `"ime"` (the inhibition method), `"scalapack"` (its PDGESV or PSGESV), `"cg"`
        (conjugate gradients), or your own solver as `run --solver` names it. ScaLAPACK must be
        installed separately, and offers no fault tolerance, checkpoints, mixed precision or solves
        in place. CG needs a symmetric positive definite matrix and one right-hand side.
    precision : {"double", "single", "mixed"}, default "double"
        The precision of the solve. A mixed solve factors in single precision and refines x to
        double precision. If that fails, it factors the matrix again in double precision.
    grid : tuple of int, optional
        The numbers of process rows and process columns. By default, a model of the solve's time
        chooses among the grids that use every rank and have no more rows than columns.
    block : int, optional
        The block size of the block-cyclic layout, which is also the width of a panel. By default it
        is chosen from the size and the grid, and is at most 384.
    tolerance : int, default 0
        The number of ranks, up to 64, that may be lost at the same time: in total with LU and CG,
        and in each process row with IMe. The last ranks of `comm` become spare ranks. LU and CG
        need `tolerance` of them, and IMe needs `tolerance` for each process row.
    checkpointing : Checkpointing, optional
        When to take checkpoints, and where to write them. By default none goes to disk, and LU with
        a tolerance takes one in memory after each quarter of the steps.
    blas_threads : int, default 1
        The number of threads on each rank.
    observer : Observer, optional
        Callbacks that follow the solve's progress and can simulate the loss of ranks. Pass a
        `Session` to record the solver's phases.
    verified : bool, default True
        Whether to check x against the system, and to refine x if its accuracy is in doubt. A
        singular matrix or a zero pivot is reported in either case.
    in_place : bool, default False
        Whether to work in the local arrays of a `DistributedSystem` and overwrite them, instead of
        copying the matrix. `DistributedSystem` lists the conditions.
    pivoting : {"tournament", "partial"}, optional
        How the ranks of a process column search for pivots. A tournament, the default of LU and
        IMe, needs one exchange for 32 columns. Partial pivoting needs one for each column, and
        chooses LAPACK's pivots. With one process row, the two are the same.
    rtol : float, optional
        The relative residual ‖b - A·x‖₂ / ‖b‖₂ that CG must reach. The default is 1e-8.
    protection : {"checkpoints", "reconstruction"}, optional
        How CG with a `tolerance` recovers. The default is checkpoints.
    max_iterations : int, optional
        The number of iterations after which CG gives up. The default is 10·n, but from 1,000 to
        100,000.

    Returns
    -------
    Solution
        x, its verification and details of the solve, the same on every rank.

    Raises
    ------
    InputError
        If the system or an argument cannot be used. That includes ranks whose right-hand sides, or
        last rows of the matrix, differ by more than rounding.
    SingularMatrixError
        If the matrix is singular to double precision.
    VerificationError
        If x fails its verification. The error holds the solution.
    UnrecoverableError
        If more ranks are lost than `tolerance` covers.

    Notes
    -----
    These errors are raised on every rank. `System` describes what happens to the exceptions of your
    own subclass. Any other exception that only some ranks raise, such as an observer's, aborts the
    job after 10 s.

    Examples
    --------
    >>> from mpi4py import MPI
    >>> from solvemeter import GeneratedSystem, solve
    >>> solution = solve(GeneratedSystem(200, seed=1), MPI.COMM_WORLD, solver="ime")
    >>> solution.x.shape, solution.verification.passed
    ((200, 1), True)
    """
    workload, observer = workload_named(solver), observer or Observer()
    require_count("number of threads", blas_threads)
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
            pivoting=pivoting,
        )
        factors.solve(b)
        return factors.solution

    require_one_system(system, comm, with_rhs=True)
    optional = block, pivoting, rtol, protection, max_iterations
    request = Request(precision, grid, tolerance, checkpointing or Checkpointing(), *optional)
    plan = _agreed_plan(workload, system, request, comm)
    collectively(comm, workload.require_library)
    with _solving(comm, plan.checkpointing, blas_threads):
        solution = solve_on(workload, ProcessGroup(comm, plan), system, observer, verified)
        if verified:
            solution = diagnose(system, solution, workload, observer, comm)
        elif has_tiny_pivot(solution):
            # Even an unverified solve reports a singular matrix, and never returns NaN as x.
            unchecked = check_without_x(system, solution, None)
            diagnosed = diagnose(system, unchecked, workload, observer, comm)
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
    pivoting: str | None = None,
) -> Factors:
    """Factor the matrix of a system, so that each later right-hand side costs only O(n²).

    The call is collective, and takes the same arguments as `solve`. The system's own right-hand
    sides are ignored.

    Parameters
    ----------
    system : System
        The system whose matrix is factored.
    comm : mpi4py.MPI.Intracomm
        Any communicator. Keep it for as long as you use the factors.
    solver : {"lu", "ime"}, default "lu"
        LU, or the inhibition method (IMe). ScaLAPACK is not available here.
    precision : {"double", "single", "mixed"}, default "double"
        The precision of the solves, as in `solve`.
    grid : tuple of int, optional
        The numbers of process rows and process columns. By default, a model of the solve's time
        chooses among the grids that use every rank and have no more rows than columns.
    block : int, optional
        The block size. By default it is chosen from the size and the grid.
    tolerance : int, default 0
        The number of ranks that may be lost at the same time during the factorisation, as in
        `solve`. The last ranks of `comm` become spare ranks.
    checkpointing : Checkpointing, optional
        When to take checkpoints, and where to write them, as in `solve`.
    blas_threads : int, default 1
        The number of threads on each rank, also for the later solves.
    observer : Observer, optional
        Callbacks that follow the factorisation and the later solves.
    verified : bool, default True
        Whether `Factors.solve` checks each x.
    in_place : bool, default False
        Whether to store the factors in the local arrays of a `DistributedSystem`, instead of
        copying the matrix. `DistributedSystem` lists the conditions.
    pivoting : {"tournament", "partial"}, optional
        How the ranks of a process column search for pivots, as in `solve`.

    Returns
    -------
    Factors
        The factors, whose method `solve` takes the right-hand sides.

    Raises
    ------
    InputError
        If the system or an argument cannot be used.
    SingularMatrixError
        If the matrix is singular to double precision.
    VerificationError
        If the factors have a zero pivot for another reason, such as rounding to single precision.
    UnrecoverableError
        If more ranks are lost than `tolerance` covers.

    Examples
    --------
    >>> import numpy as np
    >>> from mpi4py import MPI
    >>> from solvemeter import GeneratedSystem, factor
    >>> factors = factor(GeneratedSystem(200), MPI.COMM_WORLD, precision="mixed")
    >>> factors.solve(np.ones(200)).shape
    (200,)
    """
    method, observer = workload_named(solver), observer or Observer()
    require_count("number of threads", blas_threads)
    if not isinstance(method, Elimination):
        raise InputError(
            f"{method.title} does not offer factors or a solve in place here; use lu or ime"
        )
    require_one_system(system, comm, with_rhs=False)
    positions = own_array = projections = None
    if in_place:
        system = _require_fit_in_place(system, comm, grid, block, checkpointing)
        grid, block = system.grid[::-1], system.descriptor.blocks[0]
        positions = system.transposed_positions()
    request = Request(precision, grid, tolerance, checkpointing or Checkpointing(), block, pivoting)
    plan = replace(_agreed_plan(method, system, request, comm), nrhs=0, positions=positions)
    group = ProcessGroup(comm, plan)
    if in_place and isinstance(system, DistributedSystem):
        own_array = collectively(comm, partial(system.transposed_share, plan.dtype))

    with _solving(comm, plan.checkpointing, blas_threads):
        if verified and in_place:
            projections = Projections.of(system, Scales.of(system, comm), comm)
        driver = Driver(DenseSolve(method, system, plan, group, observer, own_array))
        group.assemble()
        solution = driver.solve()
        driver.factorisation.keep_only_factors()
        if verified and not in_place:
            state = driver.factorisation.matrix.state
            scales = Scales(state.equation_scales.copy(), state.unknown_scales.copy())
            projections = Projections.of(system, scales, comm)
        return Factors(driver, solution, projections, blas_threads)


def solve_on(
    workload: Workload[Any], group: ProcessGroup, system: System, observer: Observer, verified: bool
) -> Solution:
    """Solve a system on a process group, following the group's plan. Collective.

    The processes of a `UlfmProcessGroup` may die during the call. The verification of a `verified`
    solve is final only after `diagnose`.
    """
    group.assemble()
    return workload.solve(system, group.plan, group, observer, verified)


def _agreed_plan(
    workload: Workload[AnyPlan], system: System, request: Request, comm: Comm
) -> AnyPlan:
    """Plan a solve on every rank, and raise `InputError` unless the plans agree. Collective."""
    saved = shape_saved_for(comm, request.checkpointing)
    plan = collectively(comm, partial(workload.plan, system, comm.size, request, saved))
    settings = {"solver": workload.name, "precision": plan.precision, "tolerance": plan.tolerance}
    settings |= plan.choices()
    of_ranks = comm.allgather(settings)
    for name in settings:
        if len({each[name] for each in of_ranks}) > 1:
            raise InputError(f"the ranks differ in their {name}; every rank needs the same one")
    return plan


def shape_saved_for(comm: Comm, checkpointing: Checkpointing | None) -> Shape | None:
    """Return the `saved_shape` that rank 0 finds, on every rank. Collective."""
    if not checkpointing or checkpointing.directory is None:
        return None
    found = collectively(comm, lambda: None if comm.rank else saved_shape(checkpointing))
    return comm.bcast(found)


@contextmanager
def _solving(comm: Comm, checkpointing: Checkpointing, blas_threads: int) -> Iterator[None]:
    """Lock the checkpoint directory and limit the BLAS threads for the duration of a solve.

    An exception that only some ranks raise inside the block aborts the job.
    """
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
    """Return the system, or raise `InputError` if these settings rule out a solve in place."""
    if not isinstance(system, DistributedSystem):
        raise InputError("only a DistributedSystem can be solved in place")
    rows, columns = system.descriptor.blocks
    for is_unfit, cause in (
        (MPI.Comm.Compare(comm, system.comm) > MPI.CONGRUENT, "the ranks must be the system's"),
        (rows != columns, f"the blocks must be square, not {rows} x {columns}"),
        (tuple(grid or system.grid) != tuple(system.grid), "the grid must be the system's"),
        (block not in (None, rows), "the block size must be the descriptor's"),
        (checkpointing and checkpointing.directory, "checkpoints cannot go to disk"),
    ):
        if is_unfit:
            raise InputError(f"to solve in place, {cause}; change that, or leave out in_place")
    return system
