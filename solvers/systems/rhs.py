"""Right-hand sides that are passed as arrays, and checks that all ranks pass the same input."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import require_count
from solvemeter.solvers.systems.arrays import as_dense_array, real_matrix_shape
from solvemeter.solvers.systems.base import Block, System
from solvemeter.solvers.systems.loading import require_finite

#: The ranks' copies of an array may differ by this many rounding units, since each may compute it.
_ROUNDING_UNITS = 256


class DerivedSystem(System):
    """A system that has another system's matrix and new right-hand sides."""

    def __init__(self, system: System, rhs: Doubles) -> None:
        self._system, self._rhs = system, rhs
        self.is_in_file, self.is_benchmark = system.is_in_file, system.is_benchmark
        self.size, self.nrhs = rhs.shape

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        return self._system.entries(rows, columns)

    def rhs(self, rows: Indices) -> Doubles:
        return self._rhs[rows]

    def divide(self, comm: Comm) -> list[Block]:
        return self._system.divide(comm)


def shared_rhs(given: ArrayLike | None, size: int, comm: Comm, dtype: DTypeLike = float) -> Doubles:
    """Validate right-hand sides that every rank passes, and return rank 0's copy. Collective.

    The result is float64 whatever `dtype` is, and has one column for each right-hand side. Raises
    `InputError` if the ranks' arrays differ by more than rounding, do not have `size` rows, or are
    not finite in `dtype`.
    """

    def read() -> Doubles:
        array = as_dense_array(given)
        rows, columns = real_matrix_shape("the right-hand side", array.shape, array.dtype)
        if rows != size:
            raise InputError(f"the right-hand side has {rows} rows, but the matrix has {size}")
        require_count("number of right-hand sides", columns)
        b = np.array(array.reshape(rows, columns), np.float64, order="C")
        require_finite("right-hand side", b, np.arange(rows), np.arange(columns), np.dtype(dtype))
        return b

    b = collectively(comm, read)
    if len(set(comm.allgather(b.shape))) > 1:
        raise InputError("the ranks pass different numbers of right-hand sides")
    return _require_same(b, "right-hand sides", comm)


def require_one_system(system: System, comm: Comm, with_rhs: bool) -> None:
    """Raise `InputError` if the ranks have different systems, as from unseeded random numbers.

    The check compares the sizes, the right-hand sides if `with_rhs` is set, and the matrix's last
    row unless the system `is_in_file`. Differences of rounding are allowed. Collective.
    """
    if len(set(comm.allgather((system.size, system.nrhs if with_rhs else 0)))) > 1:
        raise InputError("the ranks pass systems of different sizes; every rank needs the same one")
    if comm.size == 1 or (system.is_benchmark and system.is_sparse):
        return
    everything = np.arange(system.size)
    if with_rhs:
        b = collectively(comm, lambda: system.rhs(everything))
        if len(set(comm.allgather(b is None))) > 1:
            raise InputError("only some ranks pass a right-hand side; every rank needs all of it")
        if b is not None:
            _require_same(np.array(b, np.float64, order="C"), "right-hand sides", comm)
    if not system.is_in_file:
        row = collectively(comm, lambda: system.entries(everything[-1:], everything))
        _require_same(np.array(row, np.float64).reshape(-1, 1), "matrices", comm)


@np.errstate(invalid="ignore", over="ignore")
def _require_same(own: Doubles, what: str, comm: Comm) -> Doubles:
    """Return rank 0's array, or raise `InputError` if a rank's differs by more than rounding.

    Collective. `what` names the arrays in the message.
    """
    first = own.copy()
    messages.broadcast(comm, first, 0)
    is_single = (first == first.astype(np.float32)).all() and (first != np.rint(first)).any()
    rounding = np.finfo(np.float32 if is_single else np.float64).eps
    allowed = _ROUNDING_UNITS * float(rounding) * abs(first).max(axis=0)
    differing = comm.allgather(bool((abs(own - first) > allowed).any()))
    if any(differing):
        raise InputError(
            f"ranks 0 and {differing.index(True)} pass different {what}; every rank must pass "
            "the same whole array"
        )
    return first
