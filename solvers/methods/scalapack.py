"""The solver that calls ScaLAPACK's PDGESV or PSGESV, and the code that loads that library.

It uses the same block-cyclic layout as LU and IMe.
"""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Reals, allocate_matrix
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.layout import Axis
from solvemeter.solvers.distribution.local_matrix import LocalMatrix
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.elimination.equilibration import (
    equilibrate,
    largest_entry,
    power_of_two_scales,
)
from solvemeter.solvers.garbage import collecting_garbage
from solvemeter.solvers.methods.base import Method
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.solution import Solution, pivot_ratio
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.loading import load_system
from solvemeter.solvers.verification.checking import Inverse, check_and_refine, check_without_x
from solvemeter.solvers.verification.residuals import Scales

_MKL = "libmkl_scalapack_lp64.so"


class Scalapack(Method):
    """ScaLAPACK's LU solver, as a reference without fault tolerance or kept factors."""

    name, title = "scalapack", "ScaLAPACK"
    is_external, default_pivoting = True, "partial"
    exposes_data = False

    def require_library(self) -> None:
        load_scalapack()

    @np.errstate(all="ignore")
    def solve(
        self,
        system: System,
        plan: DensePlan,
        group: ProcessGroup,
        observer: Observer,
        verified: bool,
    ) -> Solution:
        grid = group.grid
        if _is_mkl():
            observer.note("MKL's ScaLAPACK ran with its sequential BLAS: one thread on each rank")
        observer.enter_phase("generate")
        rows, columns = plan.axes(grid.along_column.rank, grid.along_row.rank)
        matrix = LocalMatrix(plan, grid.position, _allocate_by_columns(rows, columns, plan.dtype))
        load_system(system, plan, grid, matrix.local)

        factors = _Factors(matrix, grid)
        with collecting_garbage(False):
            group.synchronise()
            observer.enter_phase("solve")
            if not system.is_benchmark:
                equilibrate(matrix, grid)
            has_zero_pivot = factors.factor_and_solve()
            group.synchronise()
            observer.enter_phase("verify")

        scales = Scales(matrix.state.equation_scales, matrix.state.unknown_scales)
        x = np.full((plan.size, plan.nrhs), np.nan) if has_zero_pivot else factors.carried_x()
        solution = Solution(
            (x * scales.unknowns[:, None]).astype(plan.dtype),
            0.0 if has_zero_pivot else factors.pivot_ratio(),
            has_single_factors=plan.precision == "single",
        )
        if verified:
            growth = None if system.is_benchmark else largest_entry(matrix, grid)
            if solution.has_zero_pivot:
                solution = check_without_x(system, solution, growth)
            else:
                inverse = Inverse(scales, factors.solve_further, growth)
                solution = check_and_refine(system, solution, inverse, grid.comm, observer)
        factors.release()
        group.conclude(None)
        return solution


class _Factors:
    """A distributed [A | b] in a BLACS context, which ScaLAPACK overwrites with [LU | x]."""

    def __init__(self, matrix: LocalMatrix, grid: Grid) -> None:
        self._matrix, self._comm = matrix, grid.comm
        self._context = np.array([grid.comm.py2f()], np.intc)
        call("blacs_gridinit_", self._context, b"Row", *matrix.plan.grid)
        self._pivots = np.zeros(len(matrix.local) + matrix.plan.block, np.intc)
        self._descriptor = self._describe(matrix.local, matrix.columns.length)

    def factor_and_solve(self) -> bool:
        """Factor and solve with PxGESV, and return whether a pivot was zero."""
        plan, local = self._matrix.plan, self._matrix.local
        a = local, 1, 1, self._descriptor
        rhs = local, 1, plan.size + 1, self._descriptor
        info = self._call("gesv", plan.size, plan.nrhs, *a, self._pivots, *rhs)
        return info > 0

    def carried_x(self) -> Doubles:
        x = np.asarray(self._matrix.own_part_of_rhs(), np.float64)
        messages.reduce_to_all(self._comm, x)
        return x

    def solve_further(self, b: Doubles) -> Doubles:
        """Solve with PxGETRS for a `b` that every rank has, and return x on every rank."""
        matrix, plan = self._matrix, self._matrix.plan
        columns = Axis(b.shape[1], plan.block, plan.grid[1], matrix.columns.process)
        own = np.ix_(matrix.rows.owned(), columns.owned())
        # Scale b, which might otherwise overflow or underflow in single precision.
        scales = power_of_two_scales(abs(b).max(axis=0))
        local = _allocate_by_columns(matrix.rows, columns, plan.dtype)
        local[:] = (b * scales)[own]
        a = matrix.local, 1, 1, self._descriptor
        rhs = local, 1, 1, self._describe(local, columns.length)
        self._call("getrs", b"N", plan.size, columns.length, *a, self._pivots, *rhs)
        x = np.zeros(b.shape)
        x[own] = local
        messages.reduce_to_all(self._comm, x)
        return x / scales

    def pivot_ratio(self) -> float:
        rows, columns = self._matrix.rows.owned(), self._matrix.columns.owned()
        _, *diagonal = np.intersect1d(rows, columns, return_indices=True)
        pivots = abs(self._matrix.local[tuple(diagonal)])
        smallest = self._comm.allreduce(float(pivots.min(initial=np.inf)), MPI.MIN)
        return pivot_ratio(smallest, self._comm.allreduce(float(pivots.max(initial=0)), MPI.MAX))

    def release(self) -> None:
        call("blacs_gridexit_", self._context)

    def _describe(self, local: Reals, columns: int) -> NDArray[np.intc]:
        """Return the ScaLAPACK descriptor of a local array with `columns` global columns."""
        size, block = self._matrix.plan.size, self._matrix.plan.block
        leading = local.strides[1] // local.itemsize
        return np.array([1, self._context[0], size, columns, block, block, 0, 0, leading], np.intc)

    def _call(self, name: str, *arguments: Any) -> int:
        routine = f"p{'d' if self._matrix.plan.precision == 'double' else 's'}{name}_"
        info = np.zeros(1, np.intc)
        call(routine, *arguments, info)
        if info[0] < 0:
            raise ValueError(f"{routine} refused its argument {-info[0]}")
        return int(info[0])


def _allocate_by_columns(rows: Axis, columns: Axis, dtype: DTypeLike) -> Reals:
    """Allocate a local array in Fortran order, with a valid leading dimension even if empty."""
    whole = allocate_matrix(max(2, columns.count), max(1, rows.count), dtype).T
    return whole[: rows.count, : columns.count]


@cache
def load_scalapack() -> ctypes.CDLL:
    """Load the ScaLAPACK build for the MPI library in use, or raise `InputError`.

    A build for another MPI library would crash. `SOLVEMETER_SCALAPACK` overrides the search.
    """
    flavour = "openmpi" if MPI.get_vendor()[0] == "Open MPI" else "mpich"
    names = [f"libscalapack-{flavour}.so", "libscalapack.so"]
    if mkl_root := os.environ.get("MKLROOT"):
        names += map(str, sorted(Path(mkl_root, "lib").rglob(f"{_MKL}*"))[:1])
    given, causes = os.environ.get("SOLVEMETER_SCALAPACK"), []
    for name in [given] if given else names:
        try:
            return _load(name, flavour)
        except (OSError, AttributeError) as error:
            causes.append(str(error))
    raise InputError(
        f"ScaLAPACK cannot be loaded ({'; '.join(causes)}); install "
        f"libscalapack-{flavour}-dev, or set SOLVEMETER_SCALAPACK to the shared library"
    )


def _is_mkl() -> bool:
    return hasattr(load_scalapack(), "MKL_Get_Version")


def call(routine: str, *arguments: int | bytes | NDArray[Any]) -> None:
    """Call a ScaLAPACK or BLACS routine, passing every argument by address as Fortran expects."""

    def address(argument: int | bytes | NDArray[Any]) -> Any:
        if isinstance(argument, np.ndarray):
            return ctypes.c_void_p(argument.ctypes.data)
        return argument if isinstance(argument, bytes) else ctypes.byref(ctypes.c_int(argument))

    getattr(load_scalapack(), routine)(*map(address, arguments))


def _load(name: str, flavour: str) -> ctypes.CDLL:
    path = Path(name)
    library = _load_mkl(path, flavour) if "mkl_scalapack" in path.name else ctypes.CDLL(name)
    if _has_64_bit_integers(library):
        raise OSError(f"{name} has 64-bit integers, and the LP64 build is needed")
    return library


def _load_mkl(path: Path, flavour: str) -> ctypes.CDLL:
    """Load MKL's ScaLAPACK with the MKL libraries that it needs, and return a handle to them all.

    The libraries do not declare their dependencies on each other, so they are bound lazily in one
    global namespace. `flavour` names the MPI library in use, "openmpi" or "mpich", and selects the
    BLACS.
    """
    integers = "ilp64" if "ilp64" in path.name else "lp64"
    blacs = f"blacs_{'openmpi' if flavour == 'openmpi' else 'intelmpi'}_{integers}"
    parts = []
    for part in ("core", "sequential", f"intel_{integers}", blacs):
        name = f"libmkl_{part}.so"
        parts.append(str(min(path.parent.glob(f"{name}*"), default=name)))
    process = ctypes.CDLL(None)
    process.dlopen.restype, process.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
    for file in (MPI.__file__, *parts, str(path)):
        if not process.dlopen(os.fsencode(file), os.RTLD_LAZY | os.RTLD_GLOBAL):
            raise OSError(os.fsdecode(process.dlerror()))
    return process


def _has_64_bit_integers(library: ctypes.CDLL) -> bool:
    """Return whether a ScaLAPACK library was built with 64-bit integers.

    NUMROC is asked how many of 2 rows the first of 2 processes owns, with a block size of 2³² + 1.
    A 64-bit build answers 2. A 32-bit build sees a block size of 1, and answers 1.
    """
    arguments = (ctypes.c_int64(value) for value in (2, 2**32 + 1, 0, 0, 2))
    return bool(library.numroc_(*map(ctypes.byref, arguments)) == 2)
