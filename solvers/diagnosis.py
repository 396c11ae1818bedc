"""Settling what a solve's own factors cannot: how wrong x is, why, and what would do better.

Factors are a poor inverse if the matrix is singular, if it is too ill-conditioned for their
precision, or if their entries grew. Solving again in double precision, with LU and then with IMe,
tells these apart, since the two pivot differently. Those solves have the phase "diagnose".
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from solvemeter.errors import SingularMatrixError
from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.checks.backward_errors import norms, ratios
from solvemeter.solvers.checks.checking import (
    SUSPECT_INVERSE_ERROR,
    TRUSTED_INVERSE_ERROR,
    check_backward_errors,
)
from solvemeter.solvers.checks.scales import Scales
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.solution import Solution, Verification, is_large_growth
from solvemeter.solvers.systems.base import System

SINGULAR_CONDITION = 1 / float(np.finfo(np.float64).eps)


def verify(system: System, x: Reals, comm: Comm) -> Verification:
    """Judge any x, against the rounding unit of its own type. Collective.

    A system that is not generated and does not know its solution is solved again in double
    precision, because nothing cheaper can tell how many digits of x are right.
    """
    x = np.asarray(x).reshape(system.size, system.nrhs)
    scales = Scales.ones(system.size) if system.is_benchmark else Scales.of(system, comm)
    check = check_backward_errors(system, x, scales, comm)
    if check.relative_error is not None:
        return check
    try:
        _, second = _solve_again(system, comm, _candidates(system, comm))
    except SingularMatrixError as error:
        return replace(check, error_estimate=np.inf, cause=str(error))
    if second is None:
        cause = "neither LU nor IMe solves this system in double precision, so nothing confirms x"
        return replace(check, error_estimate=np.inf, cause=cause)
    return replace(check, error_estimate=_error_beside(x, second, comm))


def is_unsettled(system: System, solution: Solution) -> bool:
    """Return whether only a second solve can tell how many digits of a checked x are right."""
    error = solution.inverse_error
    return not system.is_benchmark and (error is None or not error < TRUSTED_INVERSE_ERROR)


def diagnose(
    system: System,
    solution: Solution,
    solver: str,
    observer: Observer,
    comm: Comm,
    has_room: Callable[[Plan], bool] = lambda plan: True,
) -> Solution:
    """Complete the verdict of a checked solution, and give a failure its cause. Collective.

    Raises `SingularMatrixError` if the matrix is singular to double precision. A second solve is
    left out unless `has_room` says that its plan fits in memory.
    """
    check = solution.verification
    assert check
    if system.is_benchmark:
        cause = explain(solution, solver) if solution.has_zero_pivot else None
        return replace(solution, verification=replace(check, cause=cause))
    if check.passed and not is_unsettled(system, solution):
        return solution
    require_nonsingular(solution)

    plans = [plan for plan in _candidates(system, comm) if not _repeats(plan, solution, solver)]
    fitting = [plan for plan in plans if has_room(plan)]
    if fitting:
        observer.note("the factors left a doubt, so a second solve tested the system")
        observer.enter_phase("diagnose")
    name, second = _solve_again(system, comm, fitting, first_choice=solver)
    if second and second.verification:
        check = replace(check, error_estimate=_error_beside(solution.x, second, comm))
        how = "double precision" if name == solver else f"the solver {name} in double precision"
        remedy = f"use {how}, where x has an error of {second.verification.error:.0e}"
    elif fitting == plans:
        remedy = "neither lu nor ime solves the system in double precision"
    else:
        remedy = "there was no memory to try double precision"
    if check.error_estimate is None:
        check = replace(check, error_estimate=np.inf)
    if not check.passed:
        check = replace(check, cause=f"{explain(solution, solver)}; {remedy}")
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
    if solution.was_recovered and METHODS[solver].recovers_inexactly:
        return f"with its recovery, the system is too ill-conditioned for {precision} precision"
    return f"the system is too ill-conditioned or too badly scaled for {precision} precision"


def require_nonsingular(solution: Solution) -> None:
    """Raise `SingularMatrixError` if a checked solve proves its matrix singular in double."""
    growth, condition = solution.pivot_growth, solution.least_condition
    # Accurate factors show a regular matrix, however large its condition number is.
    is_suspect = not (solution.inverse_error or 0) < SUSPECT_INVERSE_ERROR
    if is_suspect and condition is not None and condition >= SINGULAR_CONDITION:
        raise SingularMatrixError.at_condition(condition)
    is_sound = growth is not None and not is_large_growth(growth, len(solution.x))
    is_exact = not (solution.has_single_factors or solution.was_recovered)
    if solution.has_zero_pivot and is_sound and is_exact:
        raise SingularMatrixError("the matrix is singular to double precision: a pivot is zero")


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
    is_exact = not (solution.has_single_factors or solution.was_recovered)
    return plan.method.name == solver and was_measured and is_exact


def _solve_again(
    system: System, comm: Comm, plans: list[Plan], first_choice: str = "lu"
) -> tuple[str | None, Solution | None]:
    """Return the name and the solution of the first solver that passes and can vouch for x."""
    for plan in sorted(plans, key=lambda plan: plan.method.name != first_choice):
        team = Team(comm, plan)
        team.assemble()
        second = METHODS[plan.method.name].solve(system, team, Observer(), verified=True)
        assert second.verification
        if second.verification.passed and not is_unsettled(system, second):
            return plan.method.name, second
        require_nonsingular(second)
    return None, None


@np.errstate(all="ignore")
def _error_beside(x: Reals, reference: Solution, comm: Comm) -> float:
    """Estimate the error of x from its distance to a solution whose own error is estimated."""
    assert reference.verification and reference.verification.error_estimate is not None
    wide = np.asarray(x, np.float64)
    distance = ratios(norms(wide - reference.x), norms(wide)).max()
    return comm.bcast(float(distance) + reference.verification.error_estimate)
