"""The powers of two that bring a system's equations and unknowns to a common size."""

from dataclasses import dataclass

import numpy as np

from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.elimination.equilibration import (
    power_of_two_scales,
    scaled_column_maxima,
    unknown_scales_for,
)
from solvemeter.solvers.systems.base import System, visit_blocks


@dataclass(frozen=True)
class Scales:
    """The scaled matrix is diag(`equations`)·A·diag(`unknowns`). Scaling rounds nothing."""

    equations: Doubles
    unknowns: Doubles

    @classmethod
    def ones(cls, size: int) -> "Scales":
        return cls(np.ones(size), np.ones(size))

    @classmethod
    def of(cls, system: System, comm: Comm) -> "Scales":
        """Equilibrate as the solvers do, in two passes over the matrix. Collective."""
        per_equation, per_unknown = np.zeros((2, system.size))

        def measure_equations(rows: Indices, _: Indices, a: Doubles) -> None:
            per_equation[rows] = np.maximum(per_equation[rows], abs(a).max(axis=1))

        def measure_unknowns(rows: Indices, columns: Indices, a: Doubles) -> None:
            largest = scaled_column_maxima(a, equations[rows, None])
            per_unknown[columns] = np.maximum(per_unknown[columns], largest)

        visit_blocks(system, comm, measure_equations)
        messages.reduce_to_all(comm, per_equation, MPI.MAX)
        equations = np.asarray(power_of_two_scales(per_equation), np.float64)
        visit_blocks(system, comm, measure_unknowns)
        messages.reduce_to_all(comm, per_unknown, MPI.MAX)
        return cls(equations, unknown_scales_for(per_unknown))

    @classmethod
    def for_check(cls, system: System, comm: Comm) -> "Scales":
        """Return the scales for a check without factors. A benchmark is not scaled. Collective."""
        return cls.ones(system.size) if system.is_benchmark else cls.of(system, comm)

    def scale_block(self, rows: Indices, columns: Indices, a: Doubles) -> Doubles:
        """Return a block of the scaled matrix. The columns go first, so that nothing underflows."""
        of_rows, of_columns = self.equations[rows, None], self.unknowns[columns]
        if (of_rows == 1).all() and (of_columns == 1).all():
            return a
        scaled = a * of_columns
        scaled *= of_rows
        return scaled
