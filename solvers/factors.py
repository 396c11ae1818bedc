"""Factors that stay on the ranks, for right-hand sides that come later."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.checks.verification import verify
from solvemeter.solvers.distribution.collective_errors import aborting_on_lone_error
from solvemeter.solvers.methods.driver import Driver
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.derived import DerivedSystem
from solvemeter.solvers.systems.rhs import shared_rhs


class Factors:
    """What `factor` returns. It needs that call's communicator for as long as it is used.

    `solution` has the details of the latest solve; before the first, its x has no columns.
    """

    def __init__(self, driver: Driver, solution: Solution, blas_threads: int) -> None:
        self._driver, self.solution, self._blas_threads = driver, solution, blas_threads
        self._threads = ThreadpoolController()

    def solve(self, b: ArrayLike) -> Reals:
        """x, in the shape of `b`, on every rank. Collective; every rank passes all of `b`."""
        driver, comm = self._driver, self._driver.team.everyone
        rhs = shared_rhs(b, driver.plan.size, comm, driver.plan.dtype)
        threads = self._threads.limit(limits=self._blas_threads, user_api="blas")
        with threads, aborting_on_lone_error(comm):
            driver.team.assemble()
            solution = driver.solve(rhs)
            driver.factorisation.keep_only_factors()
            if driver.answering.verified and not solution.verification:
                check = verify(DerivedSystem(driver.system, rhs), solution.x, comm)
                solution = replace(solution, verification=check)
        self.solution = solution
        return solution.x.reshape(np.shape(b))
