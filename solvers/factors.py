"""The factors that `factor` keeps on the ranks, and solves with them for new right-hand sides."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from solvemeter.errors import SingularMatrixError
from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.diagnosis import (
    SINGULAR_CONDITION,
    diagnose,
    evidence_of_singularity,
    has_tiny_pivot,
)
from solvemeter.solvers.distribution.collective_errors import aborting_on_lone_error
from solvemeter.solvers.methods.driver import Driver
from solvemeter.solvers.methods.factorisation import Factorisation
from solvemeter.solvers.methods.refinement import MAX_REFINED_CONDITION
from solvemeter.solvers.solution import FEW_DIGITS, Solution, VerificationError, is_large_growth
from solvemeter.solvers.systems.base import probe_vectors
from solvemeter.solvers.systems.rhs import DerivedSystem, shared_rhs
from solvemeter.solvers.verification.checking import check_without_x
from solvemeter.solvers.verification.projections import Projections

_CONDITION_PROBES = 8


class Factors:
    """The distributed factors of a matrix, which solve for new right-hand sides in O(n²).

    Get an instance from `factor`; do not construct one yourself. Keep the communicator that was
    passed to `factor` for as long as you use the factors. After `in_place=True` the factors live in
    your local arrays, so leave those unchanged too.

    Attributes
    ----------
    solution : Solution
        The details of the latest call of `solve`, including its verification. Before the first
        call, its `x` has no columns.

    Examples
    --------
    >>> from mpi4py import MPI
    >>> from solvemeter import StoredSystem, factor
    >>> factors = factor(StoredSystem([[2, 1], [1, 3]]), MPI.COMM_SELF)
    >>> factors.solve([4, 7]).round(6).tolist()
    [1.0, 2.0]
    >>> factors.solution.verification.passed
    True
    """

    def __init__(
        self, driver: Driver, solution: Solution, projections: Projections | None, blas_threads: int
    ) -> None:
        self._driver, self.solution, self._projections = driver, solution, projections
        self._threads, self._blas_threads = ThreadpoolController(), blas_threads
        self._comm, self._solver = driver.group.everyone, driver.method
        #: The factorisation that was last tested, its error in each unknown, and its pivot growth.
        self._tested: tuple[Factorisation, Doubles, float | None] | None = None
        self._require_usable()

    def solve(self, b: ArrayLike) -> Reals:
        """Solve A·x = b with the factors, and return all of x on every rank.

        The call is collective. Unless `factor` was given `verified=False`, x is checked against a
        few random projections of A, without reading A again. If that check is inconclusive and the
        system still has the matrix that was factored, x gets the full check of `solve` and is
        refined if necessary. After `in_place=True` the matrix is gone, so x cannot be refined.

        Parameters
        ----------
        b : array_like
            One right-hand side with shape `(size,)`, or several with shape `(size, nrhs)`. Every
            rank passes all of b.

        Returns
        -------
        numpy.ndarray
            The solution x, in the shape of `b`.

        Raises
        ------
        InputError
            If b has the wrong shape, is not real and finite, or differs between the ranks.
        VerificationError
            If x fails its verification.
        SingularMatrixError
            If the check of x shows that the matrix is singular to double precision.

        Examples
        --------
        >>> from mpi4py import MPI
        >>> from solvemeter import StoredSystem, factor
        >>> factors = factor(StoredSystem([[2, 1], [1, 3]]), MPI.COMM_SELF)
        >>> factors.solve([[4, 3], [7, 4]]).round(6).tolist()
        [[1.0, 1.0], [2.0, 1.0]]
        """
        rhs = shared_rhs(b, self._driver.plan.size, self._comm, self._driver.plan.dtype)
        threads = self._threads.limit(limits=self._blas_threads, user_api="blas")
        with threads, aborting_on_lone_error(self._comm), np.errstate(all="ignore"):
            solution = self._solve(rhs)
            if self._projections:
                solution = self._check(self._projections, rhs, solution)
        self.solution = solution
        if solution.verification and not solution.verification.passed:
            raise VerificationError(solution)
        return solution.x.reshape(np.shape(b))

    @np.errstate(all="ignore")
    def _require_usable(self) -> None:
        """Raise `SingularMatrixError` if A is singular, or `VerificationError` for a zero pivot.

        Nothing is tested unless a pivot is tiny. The test may then solve the system again.
        Collective.
        """
        driver, solution = self._driver, self.solution
        if not has_tiny_pivot(solution):
            return
        probe = probe_vectors(driver.plan.size, 1)
        system = DerivedSystem(driver.system, probe)
        if driver.plan.is_in_place:
            solution = check_without_x(system, solution, self._inverse_growth())
            if error := evidence_of_singularity(solution):
                raise error
            if not solution.has_zero_pivot:
                self._require_finite_condition()
            solution = self._with_cause(solution)
        else:
            solution = check_without_x(system, replace(solution, x=np.zeros_like(probe)), None)
            solution = diagnose(system, solution, self._solver, driver.observer, self._comm)
        if solution.has_zero_pivot:
            raise VerificationError(solution)

    def _solve(self, rhs: Doubles, verified: bool = False) -> Solution:
        self._driver.group.assemble()
        solution = self._driver.solve(rhs, verified)
        self._driver.factorisation.keep_only_factors()
        return solution

    def _check(self, projections: Projections, rhs: Doubles, solution: Solution) -> Solution:
        """Verify x with the projections, and with the matrix only if they are inconclusive.

        Returns the solution with its verification. Its x may be new, after refinement or after a
        mixed solve's fallback on double precision. Collective.
        """
        driver = self._driver
        unknown_errors, growth = self._test_factors(projections)
        check = self._comm.bcast(projections.verify(rhs, solution.x, unknown_errors))
        solution = replace(solution, verification=check, pivot_growth=growth)
        if check.passed and (check.error_estimate or 0) < FEW_DIGITS:
            return solution
        if not driver.plan.is_in_place and projections.matches(driver.system, self._comm):
            system = DerivedSystem(driver.system, rhs)
            solution = self._solve(rhs, verified=True)
            return diagnose(system, solution, self._solver, driver.observer, self._comm)
        if driver.request_fallback():
            return self._check(projections, rhs, self._solve(rhs))
        return self._with_cause(solution)

    def _test_factors(self, projections: Projections) -> tuple[Doubles | None, float | None]:
        """Return the largest error of the factors in each scaled unknown, and their pivot growth.

        The errors come from solving for known solutions whose entries are at most 1 in magnitude.
        Both results are cached for each factorisation, and are None for a benchmark system.
        Collective.
        """
        driver = self._driver
        if projections.is_benchmark:
            return None, None
        if self._tested is None or self._tested[0] is not driver.factorisation:
            with driver.inverse() as inverse:
                errors = projections.unknown_errors(inverse)
            self._tested = driver.factorisation, errors, inverse.pivot_growth
        return self._tested[1:]

    def _inverse_growth(self) -> float | None:
        with self._driver.inverse() as inverse:
            return inverse.pivot_growth

    def _with_cause(self, solution: Solution) -> Solution:
        """Add a cause and a remedy to a failed solution whose matrix was overwritten or changed."""
        check = solution.verification
        if check is None or check.passed:
            return solution
        remedy = "the matrix has changed since it was factored, so x cannot be refined"
        if self._driver.plan.is_in_place:
            remedy = "leave out in_place, so that x can be refined and a second solve can be tried"
        if solution.has_single_factors:
            remedy = f"use double precision, or {remedy}"
        cause = f"{self._solver.explain_failure(solution)}; {remedy}"
        return replace(solution, verification=replace(check, cause=cause))

    def _require_finite_condition(self) -> None:
        """Raise `SingularMatrixError` if in-place factors show that the matrix is singular.

        The test is an estimate of the condition number. It never fails in single precision, or if
        the pivot growth is too large to trust the factors. A mixed solve may first fall back on
        double precision to get that estimate. Collective.
        """
        driver = self._driver
        if driver.plan.precision == "single":
            return
        condition = self._estimate_condition()
        if not condition < MAX_REFINED_CONDITION and driver.request_fallback():
            condition = self._estimate_condition()
        is_stable = not is_large_growth(self._inverse_growth(), driver.plan.size)
        if is_stable and not condition < SINGULAR_CONDITION:
            remedy = "if its entries are exact, a solve that is not in place may still succeed"
            raise SingularMatrixError(f"{SingularMatrixError.at_condition(condition)}; {remedy}")

    def _estimate_condition(self) -> float:
        """Estimate the scaled matrix's condition number by solving for random right-hand sides."""
        state = self._driver.factorisation.matrix.state
        probes = probe_vectors(self._driver.plan.size, _CONDITION_PROBES)
        x = self._solve(probes / state.equation_scales[:, None]).x
        return float(state.equation_norms.max() * abs(x / state.unknown_scales[:, None]).max())
