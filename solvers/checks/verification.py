"""Judging a system before the solve, and a solution after it.

Both go through the system's own rows, shared evenly over any communicator, and use nothing of the
solver's layout: a mistake in that layout cannot cancel out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpi4py import MPI

from solvemeter.kernels.arrays import Doubles, Indices, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.table import strips
from solvemeter.solvers.errors import InputError
from solvemeter.solvers.systems.base import System

RESIDUAL_LIMIT = 16.0


@dataclass(frozen=True)
class Verification:
    """The worst figures over the right-hand sides. What is not a number becomes infinite.

    `residual` is HPL's ‖Ax - b‖∞ / (ε·n·(‖A‖∞·‖x‖∞ + ‖b‖∞)). `relative_error` is
    ‖x - x*‖∞ / ‖x*‖∞, or None where the solution x* is unknown.
    """

    residual: float
    relative_error: float | None

    @property
    def passed(self) -> bool:
        return self.residual < RESIDUAL_LIMIT


@np.errstate(all="ignore")
def verify(system: System, x: Reals, comm: MPI.Intracomm) -> Verification:
    """Check x, in double precision, against the rounding unit of x's own. Collective."""
    unit_roundoff = float(np.finfo(x.dtype).eps) / 2
    x, known = np.asarray(x, np.float64).reshape(system.size, system.nrhs), system.known_solution()
    norms = np.zeros((3, system.nrhs))
    for _, a, b in own_equations(system, comm):
        for norm, terms in zip(norms, (a @ x - b, b, abs(a).sum(axis=1)[:, None]), strict=True):
            np.maximum(norm, _largest(terms), out=norm)
    messages.reduce_to_all(comm, norms, MPI.MAX)

    residual_norm, b_norm, a_norm = norms
    scale = a_norm * _largest(x) + b_norm
    residuals = np.where(residual_norm == 0, 0, residual_norm / scale) / unit_roundoff / system.size
    residual = float(_largest(np.where(np.isfinite(scale), residuals, np.inf)))
    if known is None:
        return Verification(residual, None)
    return Verification(residual, float(_largest(_largest(x - known) / _largest(known))))


def check_entries(system: System, dtype: np.dtype[Any], comm: MPI.Intracomm) -> None:
    """Raise `InputError` on every rank unless all of A and b is finite in `dtype`. Collective."""

    def check_own_rows() -> None:
        rows = _own_rows(system, comm)
        if (rhs := system.rhs(rows)) is not None:
            _require_finite("right-hand side", rhs, rows, dtype)
        for strip, a in _strips_of(system, rows):
            _require_finite("matrix", a, rows[strip], dtype)

    collectively(comm, check_own_rows)


def own_equations(
    system: System, comm: MPI.Intracomm
) -> Iterator[tuple[Indices, Doubles, Doubles]]:
    """This rank's rows, a strip at a time: their numbers, and their parts of A and b."""
    rows, known = _own_rows(system, comm), system.known_solution()
    rhs = system.rhs(rows)
    for strip, a in _strips_of(system, rows):
        yield rows[strip], a, a @ np.asarray(known) if rhs is None else rhs[strip]


def _own_rows(system: System, comm: MPI.Intracomm) -> Indices:
    return np.arange(*(system.size * rank // comm.size for rank in (comm.rank, comm.rank + 1)))


def _strips_of(system: System, rows: Indices) -> Iterator[tuple[slice, Doubles]]:
    columns = np.arange(system.size)
    for strip in strips(len(rows), system.size):
        yield strip, system.entries(rows[strip], columns)


def _largest(values: Reals) -> Doubles:
    """The largest size in each column. NaN counts as infinite: MPI's maximum may drop it."""
    return np.asarray(np.nan_to_num(abs(values).max(axis=0), nan=np.inf, posinf=np.inf))


def _require_finite(what: str, block: Doubles, rows: Indices, dtype: np.dtype[Any]) -> None:
    usable = abs(block) <= np.finfo(dtype).max
    if usable.all():
        return
    row, column = np.argwhere(~usable)[0]
    value = block[row, column]
    remedy = "use double precision" if np.isfinite(value) else "every entry must be finite"
    raise InputError(
        f"the {what} has {value:g} in row {rows[row] + 1}, column {column + 1}; {remedy}"
    )
