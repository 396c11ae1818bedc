"""The check of an iterative solver's x, by its residual in the system's own sparse rows.

Each rank holds only its range of the rows and of x. The check reads the input again, and uses
nothing of the solver's layout or kernels.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.solution import Verification
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.loading import require_finite
from solvemeter.solvers.systems.sparse_rows import outside_entries, own_range, row_strips
from solvemeter.solvers.verification.residuals import DOUBLE_ROUNDOFF, norms, ratios


@dataclass(frozen=True)
class OwnEquations:
    """A rank's range of the equations: their `rows`, the CSR array `a`, and `b`.

    `ghosts` are the other ranks' unknowns that appear in them, in ascending order.
    """

    rows: range
    a: Any
    b: Doubles
    ghosts: Indices

    @classmethod
    def read(cls, system: System, comm: Comm) -> "OwnEquations":
        """Read this rank's equations, or raise `InputError` if one is not finite. Collective."""
        rows, a = own_range(system.size, comm.rank, comm.size), system.sparse_rows(comm)

        def read_rest() -> "OwnEquations":
            own = np.arange(rows.start, rows.stop)
            _require_finite_entries(a, rows)
            ghosts = np.unique(outside_entries(a, rows)[1]).astype(np.int64)
            if (b := system.rhs(own)) is None:
                needed = np.concatenate([own, ghosts])
                if (known := system.known_rows(needed)) is None:
                    raise InputError(
                        "the system has no right-hand side; define rhs or known_solution"
                    )
                b = a @ _scattered(known, needed, system.size)
            require_finite("right-hand side", b, own, np.arange(system.nrhs), np.dtype(float))
            return cls(rows, a, np.asarray(b, np.float64), ghosts)

        return collectively(comm, read_rest)


@np.errstate(all="ignore")
def check_residual(system: System, own_x: Doubles, rtol: float, comm: Comm) -> Verification:
    """Verify an x whose `own_rows` each rank has, with a column for each b. Collective."""
    equations = OwnEquations.read(system, comm)
    a, b, own = equations.a, equations.b, np.arange(equations.rows.start, equations.rows.stop)
    x = _scattered(
        np.concatenate([own_x, _fetch(own_x, equations.ghosts, system.size, comm)]),
        np.concatenate([own, equations.ghosts]),
        system.size,
    )
    magnitudes = _scattered(abs(x[own]), own, system.size)
    magnitudes[equations.ghosts] = abs(x[equations.ghosts])
    residual, terms, row_norms = b - a @ x, abs(b), np.zeros((len(b), 1))
    for strip in row_strips(a):
        sizes = abs(a[strip])
        terms[strip] += sizes @ magnitudes
        row_norms[strip, 0] = sizes.sum(axis=1)

    def largest(vectors: Doubles) -> Doubles:
        """Return the infinity norm of each column over all ranks."""
        return norms(np.array(comm.allgather(abs(vectors).max(axis=0, initial=0))))

    b_norms = largest(b)
    backward_error = ratios(largest(residual), largest(row_norms) * largest(own_x) + b_norms).max()
    scales = np.where(b_norms > 0, b_norms, 1)  # The squares of b itself could overflow.
    squares = [
        comm.allreduce(((each / scales) ** 2).sum(axis=0), MPI.SUM) for each in (residual, b)
    ]
    known, relative_error = collectively(comm, lambda: system.known_rows(own)), None
    if known is not None:
        relative_error = float(ratios(largest(own_x - known), largest(known)).max())
    verification = Verification(
        residual=float(backward_error) / DOUBLE_ROUNDOFF / system.size,
        relative_error=relative_error,
        backward_error=float(backward_error),
        row_backward_error=float(largest(ratios(abs(residual), terms)).max()),
        is_benchmark=system.is_benchmark,
        relative_residual=float(np.sqrt(ratios(*squares)).max()),
        rtol=rtol,
    )
    return comm.bcast(verification)


def _require_finite_entries(a: Any, rows: range) -> None:
    for place in np.flatnonzero(~np.isfinite(a.data))[:1]:
        row = rows.start + np.searchsorted(a.indptr, [place], "right") - 1
        require_finite("matrix", a.data[place].reshape(1, 1), row, a.indices[[place]], a.dtype)


def _scattered(values: Doubles, rows: Indices, size: int) -> Doubles:
    """Return vectors of full length with these rows. The other rows take no physical memory."""
    whole = np.zeros((size, values.shape[1]))
    whole[rows] = values
    return whole


def _fetch(own_x: Doubles, wanted: Indices, size: int, comm: Comm) -> Doubles:
    """Return the `wanted` rows of a distributed x, which must be ascending. Collective."""
    starts = [own_range(size, rank, comm.size).start for rank in range(comm.size)]
    asked = comm.alltoall(np.split(wanted, np.searchsorted(wanted, starts[1:])))
    return np.concatenate(comm.alltoall([own_x[rows - starts[comm.rank]] for rows in asked]))
