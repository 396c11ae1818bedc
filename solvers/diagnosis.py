"""Settling what a solve's own factors cannot: how wrong x is, why, and what would do better.

Factors are a poor inverse if the matrix is singular, if it is too ill-conditioned for their
precision, or if their entries grew. Solving again in double precision, with LU and then with IMe,
tells these apart, since the two pivot differently. Those solves have the phase "diagnose".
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
from solvemeter.solvers.resilience.process_group import Team
from solvemeter.solvers.solution import Solution, Verification, is_large_growth
from solvemeter.solvers.systems.arrays import real_matrix_shape
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.verification.checking import (
    SUSPECT_INVERSE_ERROR,
    check_backward_errors,
    has_accurate_factors,
    is_vouched_for,
    most_trusted_condition,
)
from solvemeter.solvers.verification.residuals import Scales, norms, ratios

SINGULAR_CONDITION = 1 / float(np.finfo(np.float64).eps)
#: A known solution that is this many estimates away from x is not the system's solution.
_INCONSISTENCY = 1000
_NO_REMEDY = "neither lu nor ime solves the system in double precision"


class _SecondOpinion(NamedTuple):
    """The solver that passed and its solution, or else any evidence that the matrix is singular."""

    solver: str | None = None
    solution: Solution | None = None
    singularity: SingularMatrixError | None = None


def verify(system: System, x: ArrayLike, comm: Comm) -> Verification:
    """Judge any x, in single precision if that is its type and otherwise in double. Collective.

    A system that is not generated and does not know its solution is solved again in double
    precision, because nothing cheaper can tell how many digits of x are right.
    """
    columns = collectively(comm, lambda: _as_columns(x, system))
    check = check_backward_errors(system, columns, Scales.for_check(system, comm), comm)
    if check.relative_error is not None:
        return check
    second = _solve_again(system, comm, _candidates(system, comm))
    if second.solution is None:
        cause = second.singularity or f"{_NO_REMEDY}, so nothing confirms x"
        return replace(check, error_estimate=np.inf, cause=str(cause))
    return replace(check, error_estimate=_error_beside(columns, second.solution, comm))


def is_unsettled(system: System, solution: Solution) -> bool:
    """Return whether only a second solve can confirm how many digits of a checked x are right."""
    most_condition = most_trusted_condition(solution.x.dtype)
    return not (system.is_benchmark or is_vouched_for(solution, most_condition))


def diagnose(
    system: System,
    solution: Solution,
    solver: str,
    observer: Observer,
    comm: Comm,
    has_room: Callable[[Plan], bool] = lambda plan: True,
) -> Solution:
    """Complete the verdict of a checked solution, and give a failure its cause. Collective.

    Raises `SingularMatrixError` if the matrix is singular to double precision, and no solver gets
    a right x all the same. A second solve is left out unless `has_room` says that its plan fits.
    """
    check = solution.verification
    assert check
    if system.is_benchmark:
        cause = explain(solution, solver) if solution.has_zero_pivot else None
        return replace(solution, verification=replace(check, cause=cause))
    if check.passed and not is_unsettled(system, solution):
        return solution

    plans = [plan for plan in _candidates(system, comm) if not _repeats(plan, solution, solver)]
    plans.sort(key=lambda plan: plan.method.name != solver)
    if fitting := [plan for plan in plans if has_room(plan)]:
        observer.note("the factors left a doubt, so a second solve tested the system")
        observer.enter_phase("diagnose")
    second = _solve_again(system, comm, fitting)
    if second.solution:
        check = replace(check, error_estimate=_error_beside(solution.x, second.solution, comm))
        other = "" if second.solver == solver else f"the solver {second.solver} in "
        remedy = f"use {other}double precision"
    else:
        is_double = not solution.has_single_factors
        stands_alone = is_double and check.passed and has_accurate_factors(solution)
        singularity = evidence_of_singularity(solution) or second.singularity
        if singularity and not stands_alone:
            raise singularity
        # What double precision cannot confirm, single-precision factors cannot either.
        if check.error_estimate is None or (fitting and not is_double):
            check = replace(check, error_estimate=np.inf)
        remedy = _NO_REMEDY if fitting == plans else "there was no memory to try double precision"
    if not check.passed:
        cause = f"{explain(solution, solver)}; {remedy}"
        if (check.relative_error or 0) > _INCONSISTENCY * (check.error_estimate or 0) > 0:
            cause = "x solves the system, so the system's known_solution does not"
        check = replace(check, cause=cause)
    return replace(solution, verification=check)


def explain(solution: Solution, solver: str) -> str:
    """Say why a solve failed, as far as its own factors show."""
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
            "an older checkpoint or a death left no whole factors to refine x with, "
            "so a solve from the start may pass"
        )
    if solution.was_recovered and METHODS[solver].recovers_inexactly:
        return f"with its recovery, the system is too ill-conditioned for {precision} precision"
    return f"the system is too ill-conditioned or too badly scaled for {precision} precision"


def evidence_of_singularity(solution: Solution) -> SingularMatrixError | None:
    """Return the error to raise if a checked solve shows that its matrix is singular."""
    growth, condition = solution.pivot_growth, solution.least_condition
    # Accurate factors show a regular matrix, however large its condition number is.
    is_suspect = not (solution.inverse_error or 0) < SUSPECT_INVERSE_ERROR
    if is_suspect and condition is not None and condition >= SINGULAR_CONDITION:
        return SingularMatrixError.at_condition(condition)
    is_sound = growth is not None and not is_large_growth(growth, len(solution.x))
    if solution.has_zero_pivot and is_sound and _has_plain_double_factors(solution):
        return SingularMatrixError("the matrix is singular to double precision: a pivot is zero")
    return None


def has_tiny_pivot(solution: Solution) -> bool:
    """Return whether a pivot is small enough to be a zero that rounding has disturbed."""
    epsilon = float(np.finfo(np.float32 if solution.has_single_factors else np.float64).eps)
    # Without the cap, every pivot of a large single-precision matrix would count as tiny.
    return not solution.pivot_ratio > min(1000 * len(solution.x) * epsilon, epsilon**0.5)


def _candidates(system: System, comm: Comm) -> list[Plan]:
    return [METHODS[name].plan(system, comm.size) for name in ("lu", "ime")]


def _repeats(plan: Plan, solution: Solution, solver: str) -> bool:
    """Return whether a plan would only repeat the solve that is being diagnosed."""
    was_measured = solution.pivot_growth is not None
    return plan.method.name == solver and was_measured and _has_plain_double_factors(solution)


def _has_plain_double_factors(solution: Solution) -> bool:
    """Return whether the factors were computed in double precision, and without a recovery."""
    return not (solution.has_single_factors or solution.was_recovered)


def _solve_again(system: System, comm: Comm, plans: list[Plan]) -> _SecondOpinion:
    """Solve by each plan in turn, until one passes with accurate factors."""
    singularity = None
    for plan in plans:
        team = Team(comm, plan)
        team.assemble()
        second = METHODS[plan.method.name].solve(system, team, Observer(), verified=True)
        assert second.verification
        if second.verification.passed and has_accurate_factors(second):
            return _SecondOpinion(plan.method.name, second)
        singularity = singularity or evidence_of_singularity(second)
    return _SecondOpinion(singularity=singularity)


def _as_columns(x: ArrayLike, system: System) -> Reals:
    array = np.asarray(x)
    real_matrix_shape("x", array.shape, array.dtype)
    if array.size != system.size * system.nrhs:
        expected = f"{system.size} rows, and a column for each of {system.nrhs} right-hand sides"
        raise InputError(f"x has the shape {array.shape}, but the system needs {expected}")
    columns = array.reshape(system.size, system.nrhs)
    return columns if columns.dtype == np.float32 else columns.astype(np.float64)


@np.errstate(all="ignore")
def _error_beside(x: Reals, reference: Solution, comm: Comm) -> float:
    """Estimate the error of x from its distance to a solution whose own error is estimated."""
    assert reference.verification and reference.verification.error_estimate is not None
    wide = np.asarray(x, np.float64)
    distance = ratios(norms(wide - reference.x), norms(wide)).max()
    return comm.bcast(float(distance) + reference.verification.error_estimate)
