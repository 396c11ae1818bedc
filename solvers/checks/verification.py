"""Judging a solution.

It uses the system's own blocks, on any communicator, and nothing of the solver's layout: a mistake
in that layout cannot cancel out.
"""

from dataclasses import astuple
from typing import Any

import numpy as np

from solvemeter.kernels.arrays import Doubles, Indices, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.solution import Verification
from solvemeter.solvers.systems.base import System, own_lines, visit_blocks


def verify(system: System, x: Reals, comm: Comm) -> Verification:
    """Check x, in double precision, against the rounding unit of x's own. Collective."""
    figures = zip(*map(astuple, verify_each(system, x, comm)), strict=True)
    worst: list[Any] = [None if None in values else max(values) for values in figures]
    return Verification(*worst)


@np.errstate(all="ignore")
def verify_each(system: System, x: Reals, comm: Comm) -> list[Verification]:
    """One verdict for each right-hand side."""
    unit_roundoff = float(np.finfo(x.dtype).eps) / 2
    x = np.asarray(x, np.float64).reshape(system.size, system.nrhs)
    ax, b, a_norm = products(system, x, comm)
    known = collectively(comm, system.known_solution)

    residual_norm, scale = _norm(ax - b), a_norm * _norm(x) + _norm(b)
    backward_errors = np.where(np.isfinite(scale), _ratio(residual_norm, scale), np.inf).tolist()
    errors = [None] * system.nrhs
    if known is not None:
        errors = _ratio(_norm(x - known), _norm(known)).tolist()
    over_rhs, limit = _ratio(residual_norm, _norm(b)).tolist(), unit_roundoff**0.5
    return [
        Verification(eta / unit_roundoff / system.size, error, eta, limit, relative_residual)
        for eta, error, relative_residual in zip(backward_errors, errors, over_rhs, strict=True)
    ]


def products(system: System, x: Reals, comm: Comm) -> tuple[Doubles, Doubles, float]:
    """A·x, b and ‖A‖∞, on every rank. Collective."""
    ax, b, row_sums = np.zeros(x.shape), np.zeros(x.shape), np.zeros(system.size)

    def read_rhs() -> Doubles | None:
        """Returns x* where b has to be made from it."""
        rows = own_lines(system.size, comm.rank, comm.size)
        if (rhs := system.rhs(rows)) is None:
            return system.known_solution()
        b[rows] = rhs
        return None

    def add(rows: Indices, columns: Indices, a: Doubles) -> None:
        has_gaps = columns[-1] - columns[0] >= len(columns)
        run = columns if has_gaps else slice(columns[0], columns[-1] + 1)
        ax[rows] += a @ x[run]
        row_sums[rows] += abs(a).sum(axis=1)
        if known is not None:
            b[rows] += a @ known[run]

    known = collectively(comm, read_rhs)
    visit_blocks(system, comm, add)
    for total in (ax, b, row_sums):
        messages.reduce_to_all(comm, total)
    return ax, b, float(row_sums.max())


def _norm(vectors: Doubles) -> Doubles:
    return np.nan_to_num(abs(vectors).max(axis=0), nan=np.inf, posinf=np.inf)


def _ratio(error: Doubles, scale: Doubles) -> Doubles:
    return np.where(error == 0, 0, np.nan_to_num(error / scale, nan=np.inf, posinf=np.inf))
