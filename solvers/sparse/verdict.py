"""The end of a CG solve: its x, the verification of that x, and the estimate of its error."""

from dataclasses import replace

import numpy as np

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.solution import Solution, Verification
from solvemeter.solvers.sparse import cg
from solvemeter.solvers.sparse.iterate import Iterate
from solvemeter.solvers.sparse.loading import on_compute_ranks
from solvemeter.solvers.sparse.plan import IterativePlan
from solvemeter.solvers.systems.base import System, seeded_solution
from solvemeter.solvers.verification.sparse import check_residual

#: The solve for the error of x reduces its residual by this factor. Most of that residual belongs
#: to large eigenvalues and most of the error to small ones, so a few digits would not do.
_ESTIMATE_RTOL = 1e-6
_SINGULAR_EIGENVALUE = 1e-15
#: The search for a null vector reduces its residual by this factor, whose square is far below
#: the eigenvalue that counts as singular.
_NULL_SEARCH_RTOL = 1e-12
#: Below this, an inner product may have lost its digits to underflow.
_SMALLEST_SQUARE = 1e-250


def conclude(
    system: System, plan: IterativePlan, iterate: Iterate, group: ProcessGroup, verified: bool
) -> Solution:
    """Return the solution of a finished iteration, whose q holds b - A·x. Collective.

    An x that has not converged is verified even without `verified`, so that it fails. Unless the
    plan gathers x, the solution has none of its rows.
    """
    comm, outline, vectors = group.grid.comm, iterate.outline, iterate.vectors
    own_x = (vectors.x / outline.scale)[:, None]
    x = np.zeros((plan.size if plan.gathers_x else 0, 1))
    if plan.gathers_x:
        x[outline.first_rows[comm.rank] :][: len(own_x)] = own_x
        messages.reduce_to_all(comm, x)
    solution = Solution(x, iterations=iterate.current.step, nonzeros=outline.nonzeros)
    true_norm = np.sqrt(iterate.halo.add_up(vectors.q @ vectors.q)[0])
    if not verified and true_norm <= plan.rtol * outline.b_norm:
        return solution

    check = comm.bcast(
        on_compute_ranks(group.grid, lambda ranks: check_residual(system, own_x, plan.rtol, ranks))
    )
    if not system.is_benchmark and check.backward_failure:
        _require_not_singular(iterate, vectors.x)
    elif not system.is_benchmark:
        error = _solve_for_error(plan, iterate, true_norm)
        check = replace(check, error_estimate=_relative_size(error, iterate))
        _require_not_singular(iterate, error)
        rows = outline.first_rows[comm.rank] + np.arange(len(error))
        if (known := system.known_rows(rows)) is not None:
            _require_not_singular(iterate, vectors.x + error - outline.scale * known[:, 0])
        else:
            _require_not_singular(iterate, _search_null_vector(plan, iterate, rows))
    if not check.passed:
        check = replace(check, cause=_explain(check, plan, iterate))
    return replace(solution, verification=check)


def _solve_for_error(plan: IterativePlan, iterate: Iterate, true_norm: float) -> Doubles:
    """Return this rank's part of an estimate of x* - x, from A·d = b - A·x. Collective."""
    return _solve_again(plan, iterate, iterate.vectors.q, _ESTIMATE_RTOL * true_norm)


def _search_null_vector(plan: IterativePlan, iterate: Iterate, rows: Indices) -> Doubles:
    """Return this rank's part of a null vector of A, if A has one. Collective.

    A user's b may lie in the range of a singular A, and then says nothing of its null space. A
    solve for a known w cannot find the part of w that A maps to zero, so that part is its error.
    """
    halo = iterate.halo
    w = seeded_solution(rows, 1, seed=0)[:, 0] * np.sqrt(halo.matrix.inverse_diagonal)
    b = np.zeros_like(w)
    halo.multiply(w, b)
    return _solve_again(plan, iterate, b, _NULL_SEARCH_RTOL * np.sqrt(halo.add_up(b @ b)[0])) - w


def _solve_again(plan: IterativePlan, iterate: Iterate, b: Doubles, residual: float) -> Doubles:
    """Return this rank's part of A⁻¹·b for another b, solved to a residual norm. Collective."""
    vectors = cg.Vectors(len(b))
    vectors.r[:] = b
    limit = max(plan.iteration_limit, 2 * iterate.current.step)
    cg.solve_to(residual, limit, vectors, cg.Companion(iterate.halo))
    return vectors.x


def _relative_size(error: Doubles, iterate: Iterate) -> float:
    """Return ‖error‖∞ / ‖x‖∞. Collective."""
    largest = np.array([abs(each).max(initial=0) for each in (error, iterate.vectors.x)])
    messages.reduce_to_all(iterate.halo.comm, largest, MPI.MAX)
    return float(np.nan_to_num(largest[0] / largest[1], nan=np.inf)) if largest[0] else 0.0


def _require_not_singular(iterate: Iterate, v: Doubles) -> None:
    """Raise `InputError` if A maps the vector v to nothing but rounding errors. Collective.

    The quotient vᵀ·A·v / vᵀ·D·v bounds the smallest eigenvalue of the scaled matrix from above.
    """
    halo = iterate.halo
    own = halo.multiply(v, np.zeros_like(v)), (v / halo.matrix.inverse_diagonal) @ v
    vav, vdv = halo.add_up(*own)
    if _SMALLEST_SQUARE < vdv < np.inf and vav <= _SINGULAR_EIGENVALUE * vdv:
        raise InputError(
            "the matrix is singular to double precision; CG needs a positive definite one"
        )


def _explain(check: Verification, plan: IterativePlan, iterate: Iterate) -> str:
    """Return the cause of a failed verification, with its remedy."""
    if not check.residual < np.inf:
        return "the iteration overflowed; scale the system"
    if not check.backward_failure:
        return (
            f"the matrix is singular, or too ill-conditioned for an rtol of {plan.rtol:g}; "
            "give a smaller --rtol"
        )
    if iterate.current.step >= plan.iteration_limit:
        return (
            f"CG had not converged after {iterate.current.step:,} iterations; raise "
            "--max-iterations or --rtol"
        )
    return "rounding errors keep the residual from falling further; give a larger --rtol"
