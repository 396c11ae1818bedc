"""Diagnosis of a solve whose own factors cannot tell how accurate x is, or why x failed.

Factors are a poor inverse if the matrix is singular, if it is too ill-conditioned for their
precision, or if their entries grew. Solving again in double precision, with LU and with IMe, tells
these cases apart, since the two methods pivot differently. An observer sees those second solves as
the phase "diagnose".
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from solvemeter.errors import InputError, SingularMatrixError
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.solution import Solution, Verification, is_large_growth
from solvemeter.solvers.systems.arrays import real_matrix_shape
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.verification.checking import (
    SUSPECT_INVERSE_ERROR,
    check_backward_errors,
    has_accurate_factors,
    has_reliable_estimate,
    max_trusted_condition,
)
from solvemeter.solvers.verification.residuals import Scales, norms, ratios
from solvemeter.solvers.workload import Request, Workload

SINGULAR_CONDITION = 1 / float(np.finfo(np.float64).eps)
#: A known solution is taken to be wrong if it differs from x by this many times x's error estimate.
_INCONSISTENCY = 1000
_NO_REMEDY = "neither lu nor ime solves the system in double precision"


class _SecondSolve(NamedTuple):
    """The result of the second solves: the solver that passed, or any evidence of singularity."""

    solver: str | None = None
    solution: Solution | None = None
    singularity: SingularMatrixError | None = None


def verify(system: System, x: ArrayLike, comm: Comm) -> Verification:
    """Check a solution x of a system, whichever program computed it.

    The call is collective: every rank passes the same system and all of x. Unless the system knows
    its solution, it is solved again in double precision, because nothing cheaper can tell how many
    digits of x are right.

    Parameters
    ----------
    system : System
        The system A·x = b.
    x : array_like
        The solution, with shape `(size, nrhs)`, or `(size,)` for one right-hand side. An array of
        `float32` is held to the limits of single precision, and any other to those of double
        precision.
    comm : mpi4py.MPI.Intracomm
        The ranks that share the work.

    Returns
    -------
    Verification
        The errors of x, the same on every rank. A wrong x raises no exception, so read `passed`.

    Raises
    ------
    InputError
        If x is not real or has the wrong shape, or if the system cannot be read.

    Examples
    --------
    >>> from mpi4py import MPI
    >>> from solvemeter import StoredSystem, verify
    >>> system = StoredSystem([[2, 1], [1, 3]], [4, 7])
    >>> verify(system, [1, 2], MPI.COMM_SELF).passed
    True
    >>> verify(system, [1, 2.5], MPI.COMM_SELF).passed
    False
    """
    columns = collectively(comm, lambda: _as_columns(x, system))
    check = check_backward_errors(system, columns, Scales.for_check(system, comm), comm)
    if check.relative_error is not None:
        return check
    second = _solve_again(system, comm, _candidates(system, comm))
    if second.solution is None:
        cause = second.singularity or f"{_NO_REMEDY}, so nothing confirms x"
        return replace(check, error_estimate=np.inf, cause=str(cause))
    return replace(check, error_estimate=_error_from_reference(columns, second.solution, comm))


def needs_second_solve(system: System, solution: Solution) -> bool:
    """Return whether only a second solve can confirm how many digits of a verified x are right.

    A benchmark system never needs one, since only its backward errors count. Neither does an x that
    is judged by its relative residual, since its matrix may be far too large for a dense solve.
    """
    if (check := solution.verification) and (check.rtol is not None or check.problem):
        return False
    max_condition = max_trusted_condition(solution.x.dtype)
    return not (system.is_benchmark or has_reliable_estimate(solution, max_condition))


def diagnose(
    system: System,
    solution: Solution,
    workload: Workload[Any],
    observer: Observer,
    comm: Comm,
    fits_in_memory: Callable[[DensePlan], bool] = lambda plan: True,
) -> Solution:
    """Complete the verification of a solution, and add the cause if it failed. Collective.

    `workload` is the solver that computed x. A benchmark system gets a cause only for a zero
    pivot. If x failed or its error estimate is unreliable, a system that is not a benchmark is
    solved again in double precision. Such a solve is skipped if `fits_in_memory` rejects its plan.
    Raises `SingularMatrixError` if the matrix is singular to double precision and no solver finds a
    correct x despite that.
    """
    check, solver = solution.verification, workload.name
    assert check
    if check.rtol is not None or check.problem:
        return solution
    if system.is_benchmark:
        cause = workload.explain_failure(solution) if solution.has_zero_pivot else None
        return replace(solution, verification=replace(check, cause=cause))
    if check.passed and not needs_second_solve(system, solution):
        return solution

    plans = [plan for plan in _candidates(system, comm) if not _repeats(plan, solution, solver)]
    plans.sort(key=lambda plan: plan.workload.name != solver)
    if fitting := [plan for plan in plans if fits_in_memory(plan)]:
        cause = "" if workload.names_own_phases else "the factors could not confirm x, so "
        observer.note(f"{cause}a second solve tested the system")
        observer.enter_phase("diagnose")
    second = _solve_again(system, comm, fitting)
    if second.solution:
        check = replace(
            check, error_estimate=_error_from_reference(solution.x, second.solution, comm)
        )
        remedy = workload.suggest_remedy(second.solver or solver)
    else:
        is_double = not solution.has_single_factors
        is_reliable = is_double and check.passed and has_accurate_factors(solution)
        singularity = evidence_of_singularity(solution) or second.singularity
        if singularity and not is_reliable:
            raise singularity
        # If no double-precision solve confirms x, an estimate from single precision is worthless.
        if check.error_estimate is None or (fitting and not is_double):
            check = replace(check, error_estimate=np.inf)
        remedy = _NO_REMEDY if fitting == plans else "there was no memory to try double precision"
    if not check.passed:
        cause = f"{workload.explain_failure(solution)}; {remedy}"
        if (check.relative_error or 0) > _INCONSISTENCY * (check.error_estimate or 0) > 0:
            cause = "x solves the system, so the system's known_solution must be wrong"
        check = replace(check, cause=cause)
    return replace(solution, verification=check)


def evidence_of_singularity(solution: Solution) -> SingularMatrixError | None:
    """Return the error to raise if a verified solve shows that its matrix is singular, or None."""
    growth, condition = solution.pivot_growth, solution.least_condition
    # Accurate factors prove that the matrix is nonsingular, whatever its condition number.
    is_suspect = not (solution.inverse_error or 0) < SUSPECT_INVERSE_ERROR
    if is_suspect and condition is not None and condition >= SINGULAR_CONDITION:
        return SingularMatrixError.at_condition(condition)
    is_sound = growth is not None and not is_large_growth(growth, len(solution.x))
    if solution.has_zero_pivot and is_sound and _has_plain_double_factors(solution):
        return SingularMatrixError("the matrix is singular to double precision: a pivot is zero")
    return None


def has_tiny_pivot(solution: Solution) -> bool:
    """Return whether a pivot is small enough to be a zero that rounding has disturbed.

    The smallest pivot is measured against the largest. An exact zero counts too.
    """
    if solution.pivot_ratio is None:
        return False
    epsilon = float(np.finfo(np.float32 if solution.has_single_factors else np.float64).eps)
    # Without the cap, every pivot of a large single-precision matrix would count as tiny.
    return not solution.pivot_ratio > min(1000 * len(solution.x) * epsilon, epsilon**0.5)


def _candidates(system: System, comm: Comm) -> list[DensePlan]:
    """Return the plans of the possible second solves: LU and IMe in double precision."""
    return [METHODS[name].plan(system, comm.size, Request()) for name in ("lu", "ime")]


def _repeats(plan: DensePlan, solution: Solution, solver: str) -> bool:
    """Return whether a plan would only repeat the solve that is being diagnosed."""
    was_measured = solution.pivot_growth is not None
    return plan.workload.name == solver and was_measured and _has_plain_double_factors(solution)


def _has_plain_double_factors(solution: Solution) -> bool:
    """Return whether the factors were computed in double precision, and without any fault."""
    return not (solution.has_single_factors or solution.was_recovered or solution.was_repaired)


def _solve_again(system: System, comm: Comm, plans: list[DensePlan]) -> _SecondSolve:
    """Solve the system with each plan in turn, until a solve passes with accurate factors.

    If none does, the result has no solution, but has the first evidence of singularity, if any.
    Collective.
    """
    singularity = None
    for plan in plans:
        group = ProcessGroup(comm, plan)
        group.assemble()
        second = METHODS[plan.workload.name].solve(system, plan, group, Observer(), verified=True)
        assert second.verification
        if second.verification.passed and has_accurate_factors(second):
            return _SecondSolve(plan.workload.name, second)
        singularity = singularity or evidence_of_singularity(second)
    return _SecondSolve(singularity=singularity)


def _as_columns(x: ArrayLike, system: System) -> Reals:
    array, shapes = np.asarray(x), [(system.size, system.nrhs)]
    if system.nrhs == 1:
        shapes.append((1, system.size))  # A single row can mean nothing else.
    if real_matrix_shape("x", array.shape, array.dtype) not in shapes:
        expected = f"{system.size} rows, and a column for each of {system.nrhs} right-hand sides"
        raise InputError(f"x has the shape {array.shape}, but the system needs {expected}")
    columns = array.reshape(system.size, system.nrhs)
    return columns if columns.dtype == np.float32 else columns.astype(np.float64)


@np.errstate(all="ignore")
def _error_from_reference(x: Reals, reference: Solution, comm: Comm) -> float:
    """Estimate x's relative error as its distance to `reference` plus the reference's error.

    The distance is that of the worst column, in the infinity norm and relative to x. Collective.
    """
    assert reference.verification and reference.verification.error_estimate is not None
    wide = np.asarray(x, np.float64)
    distance = ratios(norms(wide - reference.x), norms(wide)).max()
    return comm.bcast(float(distance) + reference.verification.error_estimate)
