"""One step of iterative refinement, for when IMe's recovery has amplified its rounding errors."""

import numpy as np
from mpi4py import MPI

from solvemeter.kernels.arrays import Doubles, Indices, Reals
from solvemeter.solvers.checks.verification import own_equations
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.plan import Plan, make_plan
from solvemeter.solvers.methods.driver import run_solve
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.systems.base import System


def refine(system: System, x: Reals, plan: Plan, comm: MPI.Intracomm) -> Reals:
    """x + d, where A·d = b - A·x. IMe keeps no factors, so this is a second solve. Collective."""
    residual = np.zeros(x.shape)
    for rows, a, b in own_equations(system, comm):
        residual[rows] = b - a @ x
    messages.reduce_to_all(comm, residual)
    unprotected = make_plan(plan.solver, plan.size, plan.nrhs, comm.size, precision=plan.precision)
    team = Team(comm, unprotected)
    team.assemble()
    return x + run_solve(_Correction(system, residual), team, Observer()).x


class _Correction(System):
    def __init__(self, system: System, residual: Doubles) -> None:
        self.size, self.nrhs = system.size, system.nrhs
        self._system, self._residual = system, residual

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        return self._system.entries(rows, columns)

    def rhs(self, rows: Indices) -> Doubles:
        return self._residual[rows]
