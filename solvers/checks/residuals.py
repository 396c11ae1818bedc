"""Computing b - A·x and the sizes to measure it against, in one pass over the system.

The pass uses the system's own blocks, on any communicator, and nothing of the solver's layout, so
a mistake in that layout cannot cancel out. A user's own system gets its residual in twice the
precision of a double. In plain double precision, the rounding of the residual would be as large as
the residual of a good x, and no estimate of x's error could rest on it.
"""

from dataclasses import dataclass

import numpy as np

from solvemeter.kernels._compensated import add_compensated_product
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.checks.scales import Scales
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.layout import as_slice_if_run
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.systems.base import System, own_lines, visit_blocks


@dataclass(frozen=True)
class Residuals:
    """The figures of the scaled system, with a column for each column of x, on every rank."""

    x: Doubles
    b: Doubles
    residual: Doubles
    #: |A|·|x| + |b|, the size of the terms that cancel in each residual.
    terms: Doubles
    #: The 1-norm of each equation, in the scaled unknowns and in the original ones.
    row_norms: Doubles
    original_row_norms: Doubles

    def columns(self, which: slice) -> "Residuals":
        vectors = (each[:, which] for each in (self.x, self.b, self.residual, self.terms))
        x, b, residual, terms = vectors
        return Residuals(x, b, residual, terms, self.row_norms, self.original_row_norms)


def compute_residuals(
    system: System, scales: Scales, x: Doubles, comm: Comm, further_rhs: Doubles | None = None
) -> Residuals:
    """Compute the residuals of the scaled system for its own unknowns `x`. Collective.

    The last columns of `x` belong to `further_rhs`, which follow the system's right-hand sides.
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
    """Return A·`vectors` as a high and a low part, and |A|·`weights`, for the scaled A."""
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
    """Move the last bits of `high` into `low`, so that the ranks' `high` add up exactly."""
    bound = abs(high)
    messages.reduce_to_all(comm, bound)
    shift = np.ldexp(4.0, np.frexp(bound)[1])
    # A rank that has the whole sum keeps its bits, which would swallow a tiny `low`.
    rounded = np.where(np.isfinite(shift) & (abs(high) < bound), (high + shift) - shift, high)
    low += high - rounded
    high[:] = rounded


def _read_rhs(system: System, comm: Comm) -> tuple[Doubles, Doubles | None]:
    """Return b, or else zeros and the known solution that b has to be made from."""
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
