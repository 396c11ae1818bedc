"""The residual b - A·x, the backward errors that follow from it, and the scaling that they use.

Small backward errors show that x solves a system close to the given one. The residual takes one
pass over the system's own blocks, on any communicator. That pass uses nothing of the solver's
layout, so a mistake in the layout cannot cancel out.

A user's own system gets its residual in twice the precision of a double. In plain double precision,
the rounding of the residual would be as large as the residual of a good x, and no estimate of x's
error could rest on it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from solvemeter.kernels._compensated import add_compensated_product
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.layout import as_slice_if_run
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.elimination.equilibration import (
    power_of_two_scales,
    scaled_column_maxima,
    unknown_scales_for,
)
from solvemeter.solvers.systems.base import System, own_lines, visit_blocks

DOUBLE_ROUNDOFF = float(np.finfo(np.float64).eps) / 2


@dataclass(frozen=True)
class Scales:
    """The powers of two that bring a system's equations and unknowns to a common size.

    The scaled matrix is diag(`equations`)·A·diag(`unknowns`), and has no rounding errors.
    """

    equations: Doubles
    unknowns: Doubles

    @classmethod
    def ones(cls, size: int) -> "Scales":
        return cls(np.ones(size), np.ones(size))

    @classmethod
    def of(cls, system: System, comm: Comm) -> "Scales":
        """Compute the scales that the solvers would use, in two passes over A. Collective."""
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
        """Return the scales with which x is verified when there are no factors. Collective.

        They are all 1 for a benchmark system, and are otherwise computed from A by `Scales.of`.
        """
        return cls.ones(system.size) if system.is_benchmark else cls.of(system, comm)

    def scale_block(self, rows: Indices, columns: Indices, a: Doubles) -> Doubles:
        """Return the scaled form of the block `a` = A[rows, columns], or `a` itself if unchanged.

        The columns are scaled first, so that nothing underflows.
        """
        of_rows, of_columns = self.equations[rows, None], self.unknowns[columns]
        if (of_rows == 1).all() and (of_columns == 1).all():
            return a
        scaled = a * of_columns
        scaled *= of_rows
        return scaled


@dataclass(frozen=True)
class Residuals:
    """The residual b - A·x of the scaled system, and the magnitudes to compare it with.

    Every rank holds all of it, with a column for each column of x.
    """

    x: Doubles
    b: Doubles
    residual: Doubles
    #: |A|·|x| + |b|, the size of the terms that cancel in each residual.
    terms: Doubles
    #: The 1-norm of each equation, in the scaled unknowns and in the original ones.
    row_norms: Doubles
    original_row_norms: Doubles

    def columns(self, which: slice) -> "Residuals":
        """Return the residuals of the selected columns of x."""
        vectors = (each[:, which] for each in (self.x, self.b, self.residual, self.terms))
        x, b, residual, terms = vectors
        return Residuals(x, b, residual, terms, self.row_norms, self.original_row_norms)


def compute_residuals(
    system: System, scales: Scales, x: Doubles, comm: Comm, further_rhs: Doubles | None = None
) -> Residuals:
    """Compute b - A·x of the scaled system, for an `x` in the scaled unknowns. Collective.

    If `further_rhs` is given, it is taken as already scaled. It follows the system's right-hand
    sides, and `x` has extra columns for it.
    """
    b, known = _read_rhs(system, comm)
    vectors = x if known is None else np.hstack([x, known / scales.unknowns[:, None]])
    weights = np.column_stack([abs(x), np.ones(system.size), 1 / scales.unknowns])
    high, low, sizes = multiply(system, scales, vectors, weights, comm)

    count = x.shape[1]
    b = b * scales.equations[:, None] if known is None else high[:, count:] + low[:, count:]
    if further_rhs is not None:
        b = np.hstack([b, further_rhs])
    residual = (b - high[:, :count]) - low[:, :count]
    return Residuals(x, b, residual, sizes[:, :count] + abs(b), sizes[:, -2], sizes[:, -1])


def multiply(
    system: System, scales: Scales, vectors: Doubles, weights: Doubles, comm: Comm
) -> tuple[Doubles, Doubles, Doubles]:
    """Multiply the scaled matrix by `vectors`, in one pass over the system. Collective.

    Returns A·`vectors` as a high and a low part, whose sum has twice the precision of a double, and
    |A|·`weights`. For a benchmark system the low part is zero.
    """
    high, low, sizes = np.zeros(vectors.shape), np.zeros(vectors.shape), np.zeros(weights.shape)

    def add_block(rows: Indices, columns: Indices, entries: Doubles) -> None:
        a = scales.scale_block(rows, columns, entries)
        run = as_slice_if_run(columns)
        sizes[rows] += abs(a) @ weights[run]
        if system.is_benchmark:
            high[rows] += a @ vectors[run]
            return
        own_high, own_low = high[rows], low[rows]
        factors = (np.ascontiguousarray(factor, np.float64) for factor in (a, vectors[run].T))
        add_compensated_product(own_high, own_low, *factors)
        high[rows], low[rows] = own_high, own_low

    visit_blocks(system, comm, add_block)
    if not system.is_benchmark and comm.size > 1:
        _round_for_exact_sum(high, low, comm)
        messages.reduce_to_all(comm, low)
    messages.reduce_to_all(comm, high)
    messages.reduce_to_all(comm, sizes)
    return high, low, sizes


def _round_for_exact_sum(high: Doubles, low: Doubles, comm: Comm) -> None:
    """Move the last bits of `high` into `low`, so that `high` sums over the ranks exactly."""
    bound = abs(high)
    messages.reduce_to_all(comm, bound)
    shift = np.ldexp(4.0, np.frexp(bound)[1])
    # A rank that has the whole sum keeps its last bits, since they would swamp a tiny `low`.
    rounded = np.where(np.isfinite(shift) & (abs(high) < bound), (high + shift) - shift, high)
    low += high - rounded
    high[:] = rounded


def _read_rhs(system: System, comm: Comm) -> tuple[Doubles, Doubles | None]:
    """Return b and None, or zeros and the known solution if the system defines b through that.

    Collective. Every rank gets all rows.
    """
    b = np.zeros((system.size, system.nrhs))

    def read_own_rows() -> Doubles | None:
        rows = own_lines(system.size, comm.rank, comm.size)
        if (rhs := system.rhs(rows)) is None:
            return system.known_solution()
        b[rows] = rhs
        return None

    known = collectively(comm, read_own_rows)
    messages.reduce_to_all(comm, b)
    return b, known


def unit_roundoff(dtype: np.dtype[Any]) -> float:
    return float(np.finfo(dtype).eps) / 2


def normwise_errors(residuals: Residuals, scales: Scales) -> Doubles:
    """Return ‖b - Ax‖ / (‖A‖·‖x‖ + ‖b‖) of the original system, for each right-hand side."""
    # A common factor cancels, and this one keeps the norms of a huge matrix from overflowing.
    weights = scales.equations.min() / scales.equations
    a_norm = (residuals.original_row_norms * weights).max()
    x_norms = norms(residuals.x * scales.unknowns[:, None])
    sizes = a_norm * x_norms + norms(residuals.b * weights[:, None])
    errors = ratios(norms(residuals.residual * weights[:, None]), sizes)
    return np.where(np.isfinite(sizes), errors, np.inf)


def row_errors(residuals: Residuals, guard: float) -> Doubles:
    """Return the componentwise backward error of Oettli and Prager, for each right-hand side.

    An equation of a sparse system may have only zeros among its terms, which no rounded x satisfies
    to any digit. As Arioli, Demmel and Duff advise, such an equation is measured against its norm
    times that of x. Here its terms count as at least the fraction `guard` of that product.
    """
    min_terms = guard * np.outer(residuals.row_norms, norms(residuals.x))
    return ratios(abs(residuals.residual), np.maximum(residuals.terms, min_terms)).max(axis=0)


def row_error_limit(size: int, roundoff: float, is_benchmark: bool) -> float:
    """Return the limit that the backward error by rows must stay below for x to pass.

    The limit is √ε, where ε is `roundoff`, but in single precision that would pass a generated
    system's x with a wrong entry. The rounding errors of those systems are known to stay far below
    n·ε/4, with single precision's ε and an n of at least 1000. So a benchmark gets the lower of the
    two limits.
    """
    limit: float = roundoff**0.5
    if is_benchmark:
        return min(limit, max(size, 1000) * unit_roundoff(np.dtype(np.float32)) / 4)
    return limit


def norms(vectors: Doubles) -> Doubles:
    """Return the infinity norm of each column, with infinity in place of NaN."""
    return np.nan_to_num(abs(vectors).max(axis=0), nan=np.inf, posinf=np.inf)


def ratios(errors: Doubles, sizes: Doubles) -> Doubles:
    """Divide errors by sizes, so that 0/0 is zero and any other NaN is infinite."""
    return np.where(errors == 0, 0, np.nan_to_num(errors / sizes, nan=np.inf, posinf=np.inf))
