"""Right-hand sides that a program passes as an array."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import require_count
from solvemeter.solvers.systems.arrays import real_matrix_shape
from solvemeter.solvers.systems.loading import require_finite


def shared_rhs(given: ArrayLike | None, size: int, comm: Comm, dtype: DTypeLike = float) -> Doubles:
    """A copy with one column for each. Collective; all ranks must pass the same."""

    def read() -> Doubles:
        array = np.asarray(given)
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
    # Ranks that each computed b may differ in its last bits.
    messages.broadcast(comm, b, 0)
    return b
