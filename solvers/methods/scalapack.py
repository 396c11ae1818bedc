"""ScaLAPACK's PDGESV and PSGESV, as a solver under the same harness."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from solvemeter.benchmarks.peers.libraries import load_scalapack
from solvemeter.kernels.arrays import Reals, allocate_matrix
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.layout import Axis
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.errors import SingularMatrixError
from solvemeter.solvers.methods.driver import Solution
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.loading import load_system

_BURSTS_NOTE = (
    "ScaLAPACK's own MPI calls are not seen: its solve is one burst on each rank, "
    "which includes the time spent communicating and waiting"
)


def run_solve(system: System, team: Team, observer: Observer) -> Solution:
    """Like the driver's `run_solve`, on the same block-cyclic layout."""
    plan, grid = team.plan, team.grid
    observer.note(_BURSTS_NOTE)
    observer.enter_phase("generate")
    rows, columns = plan.axes(grid.along_column.rank, grid.along_row.rank)
    rhs_columns = Axis(plan.nrhs, plan.block, plan.grid[1], grid.along_row.rank)
    table, b = (_by_columns(rows, axis, plan) for axis in (columns, rhs_columns))
    load_system(system, grid, table, rows, columns)
    # PxGESV wants b in an array of its own, which starts in process column 0.
    whole_b = np.zeros((rows.count, plan.nrhs), plan.dtype)
    own_rhs = columns.span(plan.size)
    whole_b[:, columns.owned()[own_rhs] - plan.size] = table[:, own_rhs]
    messages.reduce_to_all(grid.along_row, whole_b)
    b[:] = whole_b[:, rhs_columns.owned()]

    with _blacs_context(grid.comm, plan) as context:
        team.synchronise()
        observer.enter_phase("solve")
        has_zero_pivot = _gesv(context, plan, table, b)
        team.synchronise()
        observer.enter_phase("verify")

    x = np.zeros((plan.size, plan.nrhs), plan.dtype)
    x[np.ix_(rows.owned(), rhs_columns.owned())] = b
    messages.reduce_to_all(grid.comm, x)
    _, *diagonal = np.intersect1d(rows.owned(), columns.owned(), return_indices=True)
    pivots = abs(table[tuple(diagonal)])
    smallest = grid.comm.allreduce(float(pivots.min(initial=np.inf)), MPI.MIN)
    largest = grid.comm.allreduce(float(pivots.max(initial=0)), MPI.MAX)
    team.conclude(None)
    if has_zero_pivot or not largest:
        raise SingularMatrixError.at_zero_pivot(plan.precision)
    return Solution(x, smallest / largest)


def _by_columns(rows: Axis, columns: Axis, plan: Plan) -> Reals:
    padded = allocate_matrix(max(2, columns.count), max(1, rows.count), plan.dtype)
    return padded.T[: rows.count, : columns.count]


@contextmanager
def _blacs_context(comm: MPI.Intracomm, plan: Plan) -> Iterator[int]:
    context = np.array([comm.py2f()], np.intc)
    _call("blacs_gridinit_", context, b"Row", *plan.grid)
    yield int(context[0])
    _call("blacs_gridexit_", context)


def _gesv(context: int, plan: Plan, a: Reals, b: Reals) -> bool:
    """Overwrite a with its factors and b with the solution. Returns whether a pivot was zero."""

    def distributed(local: Reals, width: int) -> tuple[Any, ...]:
        leading = local.strides[1] // local.itemsize
        descriptor = [1, context, plan.size, width, plan.block, plan.block, 0, 0, leading]
        return local, 1, 1, np.array(descriptor, np.intc)

    pivots, info = np.zeros(len(a) + plan.block, np.intc), np.zeros(1, np.intc)
    routine = "pdgesv_" if plan.precision == "double" else "psgesv_"
    arguments = (*distributed(a, plan.size), pivots, *distributed(b, plan.nrhs), info)
    _call(routine, plan.size, plan.nrhs, *arguments)
    if info[0] < 0:
        raise ValueError(f"{routine} refused its argument {-info[0]}")
    return bool(info[0])


def _call(routine: str, *arguments: int | bytes | NDArray[Any]) -> None:
    """Fortran takes everything by address."""

    def address(argument: int | bytes | NDArray[Any]) -> Any:
        if isinstance(argument, np.ndarray):
            return ctypes.c_void_p(argument.ctypes.data)
        return argument if isinstance(argument, bytes) else ctypes.byref(ctypes.c_int(argument))

    getattr(load_scalapack(), routine)(*map(address, arguments))
