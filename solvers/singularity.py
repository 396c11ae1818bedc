"""Telling a singular matrix from an ill-conditioned one.

Rounding usually leaves a singular matrix with a tiny pivot, not a zero one, and the huge "solution"
that follows has a small residual. Only a second solve, in double precision, can tell the two apart.
It is announced, and has the phase "diagnose".
"""

import numpy as np

from solvemeter.errors import SingularMatrixError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.checks.verification import products
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.elimination.equilibration import power_of_two_scales
from solvemeter.solvers.methods.driver import Driver
from solvemeter.solvers.methods.lu import Lu
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System, uniform, visit_blocks
from solvemeter.solvers.systems.derived import DerivedSystem
from solvemeter.solvers.systems.generated import GeneratedSystem

SINGULAR_CONDITION = 1 / float(np.finfo(np.float64).eps)
_MOST_TRUSTED_CONDITION = 1e12  # A refined x cannot tell more than this from singular.
_PROBES, _PROBE_STREAM = 8, 3


def require_nonsingular(system: System, solution: Solution, observer: Observer, comm: Comm) -> None:
    """Raise `SingularMatrixError` if a suspect matrix is singular to double precision."""
    if not _is_suspect(system, solution, comm):
        return
    observer.note("a pivot was tiny, so a second solve tested the matrix for singularity")
    observer.enter_phase("diagnose")
    probes = _probes(system.size)
    scaled = DerivedSystem(system, probes)
    scaled.row_scales = power_of_two_scales(_largest_entries(scaled, comm, axis=1))
    scaled.column_scales = power_of_two_scales(_largest_entries(scaled, comm, axis=0))
    # The probes' entries are below 1, so this is a lower bound of ‖A‖∞·‖A⁻¹‖∞.
    *_, norm = products(scaled, probes, comm)
    condition = norm * float(abs(Lu().solve_plainly(scaled, comm, "double")).max())
    _require_condition(condition)


def require_nonsingular_factors(driver: Driver, solution: Solution) -> None:
    """The same where the matrix is overwritten, so that its own factors must serve."""
    if not _has_tiny_pivot(solution):
        return
    if driver.plan.precision == "single":
        driver.observer.note("a pivot was tiny: the matrix may be singular")
        return
    ledger = driver.factorisation.table.ledger
    rhs = _probes(driver.plan.size) / ledger.equation_scales[:, None]

    def estimate_condition() -> float:
        driver.team.assemble()
        x = driver.solve(rhs).x / ledger.unknown_scales[:, None]
        return float(ledger.equation_norms.max() * abs(x).max())

    condition = estimate_condition()
    if driver.original and not condition < _MOST_TRUSTED_CONDITION:
        driver.answering.distrusts_single = True
        condition = estimate_condition()
    _require_condition(condition)


def _probes(size: int) -> Doubles:
    return uniform(np.arange(size), np.arange(_PROBES), 0, _PROBE_STREAM)


def _require_condition(condition: float) -> None:
    if not condition < SINGULAR_CONDITION:
        raise SingularMatrixError(
            "the matrix is singular to double precision: "
            f"after scaling, its condition number is at least {condition:.1e}"
        )


def _has_tiny_pivot(solution: Solution) -> bool:
    epsilon = float(np.finfo(np.float32 if solution.has_single_factors else np.float64).eps)
    # Without the cap, every pivot of a large single-precision matrix would count as tiny.
    return not solution.pivot_ratio > min(1000 * len(solution.x) * epsilon, epsilon**0.5)


def _is_suspect(system: System, solution: Solution, comm: Comm) -> bool:
    """Whether a pivot is tiny, and x is not known to be right."""
    if isinstance(system, GeneratedSystem) or not _has_tiny_pivot(solution):
        return False
    known = collectively(comm, system.known_solution) if solution.x.size else None
    allowed = float(np.finfo(solution.x.dtype).eps) ** 0.5
    return known is None or not abs(solution.x - known).max() < allowed * abs(known).max()


def _largest_entries(system: System, comm: Comm, axis: int) -> Doubles:
    """Of each row for axis 1, and of each column for axis 0."""
    largest = np.zeros(system.size)

    def note_largest(rows: Indices, columns: Indices, a: Doubles) -> None:
        np.maximum.at(largest, rows if axis else columns, abs(a).max(axis=axis))

    visit_blocks(system, comm, note_largest)
    messages.reduce_to_all(comm, largest, MPI.MAX)
    return largest
