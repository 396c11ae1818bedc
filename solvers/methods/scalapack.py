"""ScaLAPACK's PDGESV and PSGESV, on the same block-cyclic layout as our own solvers."""

import numpy as np

from solvemeter.errors import SingularMatrixError
from solvemeter.kernels.arrays import Reals, allocate_matrix
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.methods.base import Method
from solvemeter.solvers.methods.scalapack_library import call, is_mkl, load_scalapack
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.team import Team
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.loading import load_system


class Scalapack(Method):
    name, title = "scalapack", "ScaLAPACK"
    is_external = True

    def require_library(self) -> None:
        load_scalapack()

    def solve(self, system: System, team: Team, observer: Observer, verified: bool) -> Solution:
        plan, grid = team.plan, team.grid
        if is_mkl():
            observer.note("MKL's ScaLAPACK ran with its sequential BLAS: one thread on each rank")
        observer.enter_phase("generate")
        rows, columns = plan.axes(grid.along_column.rank, grid.along_row.rank)
        by_columns = allocate_matrix(max(2, columns.count), max(1, rows.count), plan.dtype).T
        table = by_columns[: rows.count, : columns.count]
        load_system(system, plan, grid, table)

        context = np.array([grid.comm.py2f()], np.intc)
        call("blacs_gridinit_", context, b"Row", *plan.grid)
        team.synchronise()
        observer.enter_phase("solve")
        has_zero_pivot = _gesv(int(context[0]), plan, table)
        team.synchronise()
        observer.enter_phase("verify")
        call("blacs_gridexit_", context)

        x, own_rhs = np.zeros((plan.size, plan.nrhs), plan.dtype), columns.span(plan.size)
        x[np.ix_(rows.owned(), columns.owned()[own_rhs] - plan.size)] = table[:, own_rhs]
        messages.reduce_to_all(grid.comm, x)
        _, *diagonal = np.intersect1d(rows.owned(), columns.owned(), return_indices=True)
        pivots = abs(table[tuple(diagonal)])
        smallest = grid.comm.allreduce(float(pivots.min(initial=np.inf)), MPI.MIN)
        largest = grid.comm.allreduce(float(pivots.max(initial=0)), MPI.MAX)
        team.conclude(None)
        if has_zero_pivot or not largest:
            raise SingularMatrixError.at_zero_pivot(plan.precision)
        return Solution(x, smallest / largest, has_single_factors=plan.precision == "single")


def _gesv(context: int, plan: Plan, table: Reals) -> bool:
    """[A | b] ← [LU | x]. Returns whether a pivot was zero."""
    size, block, leading = plan.size, plan.block, table.strides[1] // table.itemsize
    layout = np.array([1, context, size, size + plan.nrhs, block, block, 0, 0, leading], np.intc)
    pivots, info = np.zeros(len(table) + block, np.intc), np.zeros(1, np.intc)
    routine = "pdgesv_" if plan.precision == "double" else "psgesv_"
    call(routine, size, plan.nrhs, table, 1, 1, layout, pivots, table, 1, size + 1, layout, info)
    if info[0] < 0:
        raise ValueError(f"{routine} refused its argument {-info[0]}")
    return bool(info[0])
