"""Diagnosis of a solve whose own factors cannot tell how accurate x is, or why x failed.

Factors are a poor inverse if the matrix is singular, if it is too ill-conditioned for their
precision, or if their entries grew. Solving again in double precision, with LU and with IMe, tells
these cases apart, since the two methods pivot differently. An observer sees those second solves as
the phase "diagnose".
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from solvemeter.errors import InputError, SingularMatrixError
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import Plan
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

    A benchmark system never needs one, since only its backward errors count.
    """
    max_condition = max_trusted_condition(solution.x.dtype)
    return not (system.is_benchmark or has_reliable_estimate(solution, max_condition))


def diagnose(
    system: System,
    solution: Solution,
    solver: str,
    observer: Observer,
    comm: Comm,
    fits_in_memory: Callable[[Plan], bool] = lambda plan: True,
) -> Solution:
    """Complete the verification of a solution, and add the cause if it failed. Collective.

    `solver` names the method that computed x. A benchmark system gets a cause only for a zero
    pivot. If x failed or its error estimate is unreliable, a system that is not a benchmark is
    solved again in double precision. Such a solve is skipped if `fits_in_memory` rejects its plan.
    Raises `SingularMatrixError` if the matrix is singular to double precision and no solver finds a
    correct x despite that.
    """
    check = solution.verification
    assert check
    if system.is_benchmark:
        cause = explain_failure(solution, solver) if solution.has_zero_pivot else None
        return replace(solution, verification=replace(check, cause=cause))
    if check.passed and not needs_second_solve(system, solution):
        return solution

    plans = [plan for plan in _candidates(system, comm) if not _repeats(plan, solution, solver)]
    plans.sort(key=lambda plan: plan.method.name != solver)
    if fitting := [plan for plan in plans if fits_in_memory(plan)]:
        observer.note("the factors could not confirm x, so a second solve tested the system")
        observer.enter_phase("diagnose")
    second = _solve_again(system, comm, fitting)
    if second.solution:
        check = replace(
            check, error_estimate=_error_from_reference(solution.x, second.solution, comm)
        )
        other = "" if second.solver == solver else f"the solver {second.solver} in "
        remedy = f"use {other}double precision"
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
        cause = f"{explain_failure(solution, solver)}; {remedy}"
        if (check.relative_error or 0) > _INCONSISTENCY * (check.error_estimate or 0) > 0:
            cause = "x solves the system, so the system's known_solution must be wrong"
        check = replace(check, cause=cause)
    return replace(solution, verification=check)


def explain_failure(solution: Solution, solver: str) -> str:
    """Return the likely cause of a failed solve as text, using only what its own factors show."""
    precision = "single" if solution.has_single_factors else "double"
    if is_large_growth(growth := solution.pivot_growth, len(solution.x)):
        title = METHODS[solver].title
        if growth == np.inf:
            return f"pivot growth made {title}'s factors overflow"
        return f"pivot growth made {title}'s factors about {growth:.0e} times as large as A"
    if solution.has_zero_pivot:
        return f"rounding to {precision} precision left a pivot of zero"
    if not np.isfinite(solution.x).all():
        return f"x or A·x overflows in {precision} precision, unless the system is scaled"
    if growth is None:
        return (
            "the factors were incomplete after a resumed checkpoint or a process's death, "
            "so they could not refine x, and a solve from the start may pass"
        )
    if solution.was_recovered and METHODS[solver].recovers_inexactly:
        return f"the system is too ill-conditioned for a recovery in {precision} precision"
    return f"the system is too ill-conditioned or too badly scaled for {precision} precision"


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
    epsilon = float(np.finfo(np.float32 if solution.has_single_factors else np.float64).eps)
    # Without the cap, every pivot of a large single-precision matrix would count as tiny.
    return not solution.pivot_ratio > min(1000 * len(solution.x) * epsilon, epsilon**0.5)


def _candidates(system: System, comm: Comm) -> list[Plan]:
    """Return the plans of the possible second solves: LU and IMe in double precision."""
    return [METHODS[name].plan(system, comm.size) for name in ("lu", "ime")]


def _repeats(plan: Plan, solution: Solution, solver: str) -> bool:
    """Return whether a plan would only repeat the solve that is being diagnosed."""
    was_measured = solution.pivot_growth is not None
    return plan.method.name == solver and was_measured and _has_plain_double_factors(solution)


def _has_plain_double_factors(solution: Solution) -> bool:
    """Return whether the factors were computed in double precision, and without a recovery."""
    return not (solution.has_single_factors or solution.was_recovered)


def _solve_again(system: System, comm: Comm, plans: list[Plan]) -> _SecondSolve:
    """Solve the system with each plan in turn, until a solve passes with accurate factors.

    If none does, the result has no solution, but has the first evidence of singularity, if any.
    Collective.
    """
    singularity = None
    for plan in plans:
        group = ProcessGroup(comm, plan)
        group.assemble()
        second = METHODS[plan.method.name].solve(system, group, Observer(), verified=True)
        assert second.verification
        if second.verification.passed and has_accurate_factors(second):
            return _SecondSolve(plan.method.name, second)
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
