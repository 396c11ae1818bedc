"""The tests, before a solve, that a sparse matrix can be symmetric positive definite.

They are necessary but not sufficient. CG itself finds any other matrix that is not definite.
"""

from typing import Any

import numpy as np
import scipy  # It loads scipy.sparse on first use, which spares most runs the time.

from solvemeter.errors import InputError
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.systems.sparse_rows import outside_entries, send_to_owners

NEEDS = "CG needs a symmetric positive definite matrix, so use lu or ime"
#: Mirror entries may differ by this fraction of their row's diagonal, as after an assembly.
_ASYMMETRY = 1e-13


def require_symmetric_with_positive_diagonal(a: Any, own: range, comm: Comm) -> None:
    """Raise `InputError` for an entry that rules out definiteness. Collective.

    `a` has this rank's rows `own`, as a CSR array.
    """
    rows, columns, values = outside_entries(a, own)
    received = send_to_owners((columns, rows + own.start, values), a.shape[1], comm)

    def require_here() -> None:
        diagonal = a.diagonal(own.start) if own else np.zeros(0)
        i, j, mirrored = map(np.concatenate, zip(*received, strict=True))
        transposed = a[:, own.start : own.stop].T.tocsr()
        transposed = scipy.sparse.csr_array(
            (transposed.data, transposed.indices + np.int64(own.start), transposed.indptr), a.shape
        ) + scipy.sparse.csr_array((mirrored, (i, j)), a.shape)
        differences = (a - transposed).tocoo()
        is_large = abs(differences.data) > _ASYMMETRY * abs(diagonal[differences.row])
        for row, column in zip(differences.row[is_large], differences.col[is_large], strict=True):
            here, there = float(a[row, column]), float(transposed[row, column])
            row, column = own.start + row + 1, column + 1
            raise InputError(
                f"the matrix is not symmetric: it has {here!r} in row {row}, column {column}, but "
                f"{there!r} in row {column}, column {row}; {NEEDS}"
            )
        for row in np.flatnonzero(~(diagonal >= np.finfo(float).tiny))[:1]:
            raise InputError(
                f"the matrix is not positive definite: it has {diagonal[row]:g} on the diagonal in "
                f"row {own.start + row + 1}; {NEEDS}"
            )

    collectively(comm, require_here)
