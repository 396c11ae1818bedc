"""Telling a singular matrix from an ill-conditioned one.

Rounding usually leaves a singular matrix with a tiny pivot, not a zero one, and the huge "solution"
that follows has a small scaled residual. So a tiny pivot leads to a second solve, in double
precision, which estimates the condition number.
"""

import numpy as np
from mpi4py import MPI

from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.plan import make_plan
from solvemeter.solvers.distribution.table import strips
from solvemeter.solvers.elimination.equilibration import power_of_two_scales
from solvemeter.solvers.errors import SingularMatrixError
from solvemeter.solvers.methods.driver import Solution, run_solve
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.systems.base import System, uniform

SINGULAR_CONDITION = 1 / float(np.finfo(np.float64).eps)
_PROBES, _PROBE_STREAM = 8, 3


def require_nonsingular(system: System, solution: Solution, comm: MPI.Intracomm) -> None:
    """Raise `SingularMatrixError` if the matrix is singular to double precision. Collective."""
    if solution.pivot_ratio > 1000 * system.size * np.finfo(solution.x.dtype).eps:
        return
    probe = _Probe(system, comm)
    team = Team(comm, make_plan("lu", system.size, probe.nrhs, comm.size))
    team.assemble()
    # The probes' entries are below 1, so this is a lower bound of ‖A‖∞·‖A⁻¹‖∞.
    condition = probe.norm * float(abs(run_solve(probe, team, Observer()).x).max())
    if not condition < SINGULAR_CONDITION:
        raise SingularMatrixError(
            "the matrix is singular to double precision: "
            f"after scaling, its condition number is at least {condition:.1e}"
        )


class _Probe(System):
    """The matrix with rows and columns scaled to about 1, and random right-hand sides."""

    nrhs = _PROBES

    def __init__(self, system: System, comm: MPI.Intracomm) -> None:
        self.size, self._system = system.size, system
        everything = np.arange(self.size)
        own_strips = [everything[s] for s in strips(self.size, self.size)[comm.rank :: comm.size]]
        self._row_scales, largest = np.zeros(self.size), np.zeros(self.size)
        for rows in own_strips:
            sizes = abs(system.entries(rows, everything))
            self._row_scales[rows] = power_of_two_scales(sizes.max(axis=1))
            largest = np.maximum(largest, (sizes * self._row_scales[rows, None]).max(axis=0))
        messages.reduce_to_all(comm, self._row_scales)
        messages.reduce_to_all(comm, largest, MPI.MAX)
        self._column_scales = power_of_two_scales(largest)
        sums = (abs(self.entries(rows, everything)).sum(axis=1).max() for rows in own_strips)
        self.norm = float(comm.allreduce(max(sums, default=0), MPI.MAX))

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        block = self._system.entries(rows, columns) * self._row_scales[rows, None]
        return np.asarray(block * self._column_scales[columns])

    def rhs(self, rows: Indices) -> Doubles:
        return uniform(rows, np.arange(self.nrhs), 0, _PROBE_STREAM)
