"""The repair of an x whose factors a silent error has spoilt.

A flipped bit changes the matrix that was factored by a term of rank one. So GMRES on the system's
own entries, with the spoilt factors as its preconditioner, needs only a few steps.
"""

from dataclasses import replace

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.methods.factorisation import Factorisation
from solvemeter.solvers.methods.refinement import Refinement
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.verification.residuals import (
    DOUBLE_ROUNDOFF,
    Residuals,
    Scales,
    multiply,
    unit_roundoff,
)

#: Each step reads the whole system, so a repair that needs more gives way to a rollback.
_MAX_STEPS = 12


def repair(
    system: System, solution: Solution, factors: Factorisation, residuals: Residuals, comm: Comm
) -> Solution | None:
    """Return the solution with a repaired x, or None if the factors are too bad. Collective.

    `residuals` are those of the spoilt x.
    """
    state, dtype = factors.matrix.state, solution.x.dtype
    scales = Scales(state.equation_scales, state.unknown_scales)

    def times_a(x: Doubles) -> Doubles:
        high, low, _ = multiply(system, scales, x, x[:, :0], comm)
        return high + low

    norms = residuals.original_row_norms, residuals.row_norms
    refinement = Refinement(times_a, factors.solve_further, scales.unknowns, *norms, comm)
    refinement.roundoff = max(DOUBLE_ROUNDOFF, unit_roundoff(dtype) / 16)
    refinement.max_steps = _MAX_STEPS
    if (x := refinement.run(residuals.b)) is None:
        return None
    return replace(
        solution,
        x=(x * scales.unknowns[:, None]).astype(dtype),
        refinement_steps=solution.refinement_steps + refinement.steps,
        was_repaired=True,
    )
