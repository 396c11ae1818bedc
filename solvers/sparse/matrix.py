"""A rank's rows of a sparse system, in the form that CG's kernels read.

The rows are split by their columns. The own block needs only the rank's own entries of a vector.
The boundary block needs ghosts, which are copies of other ranks' entries.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from solvemeter.errors import InputError
from solvemeter.kernels._sparse import (
    SparseKernels,
    copy_own_block,
    count_groups,
    count_own_columns,
)
from solvemeter.kernels.arrays import Doubles, allocate
from solvemeter.kernels.products import choose_gemm
from solvemeter.solvers.systems.sparse_rows import outside_entries
from solvemeter.solvers.verification.sparse import OwnEquations

#: The arrays that a parity protects are stored as lines of this many doubles.
LINE = 512
_MAX_ENTRIES = 2**31 - 1


class Counts(NamedTuple):
    """The lengths of a rank's arrays, from which a replacement can allocate them."""

    rows: int = 0
    own_entries: int = 0
    boundary_rows: int = 0
    boundary_entries: int = 0
    ghosts: int = 0
    own_columns: int = 0

    def layout(self) -> list[tuple[type, int]]:
        """Return the type and the length of each array of `SparseMatrix`, in storage order."""
        rows, own, boundary_rows, boundary, ghosts, own_columns = self
        doubles = [(np.float64, length) for length in (own, boundary, rows, rows)]
        lengths = (
            rows + 1,
            count_groups(rows) + 1,
            own_columns,
            boundary_rows,
            boundary_rows + 1,
            boundary,
        )
        return [*doubles, (np.int64, ghosts), *((np.int32, length) for length in lengths)]

    @property
    def lines(self) -> int:
        """The number of lines that hold all of the arrays."""
        total = sum(np.dtype(dtype).itemsize * length for dtype, length in self.layout())
        return -(-total // (8 * LINE))


class SparseMatrix:
    """A rank's rows of A and b, and of the preconditioner. They never change after loading.

    All arrays are views of `storage`, so that one parity protects them and one checksum checks
    them. `ghosts` has the global index of each column of the boundary block, in ascending order.
    """

    def __init__(self, counts: Counts) -> None:
        self.counts = counts
        self.storage = allocate_lines(counts.lines)
        rest: NDArray[Any] = self.storage.reshape(-1).view(np.uint8)
        arrays: list[NDArray[Any]] = []
        for dtype, length in counts.layout():
            own, rest = np.split(rest, [np.dtype(dtype).itemsize * length])
            arrays.append(own.view(dtype))
        own_values, boundary_values, self.b, self.inverse_diagonal, self.ghosts = arrays[:5]
        self._own, self._boundary = (*arrays[5:8], own_values), (*arrays[8:], boundary_values)
        threads = choose_gemm()[1]
        self.kernels = SparseKernels(self._own, self._boundary, self.inverse_diagonal, threads)

    @classmethod
    def of(cls, equations: OwnEquations) -> "SparseMatrix":
        """Split a rank's equations into the two blocks, or raise `InputError` past the limit."""
        a, own = equations.a, equations.rows
        if a.nnz > _MAX_ENTRIES:
            cause = f"a rank would hold {a.nnz:,} non-zeros, and the limit is {_MAX_ENTRIES:,}"
            raise InputError(f"{cause}; use more ranks")
        rows, columns, values = outside_entries(a, own)
        boundary_rows, starts = np.unique(rows, return_index=True)
        lengths = a.nnz - len(rows), len(boundary_rows), len(rows), len(equations.ghosts)
        matrix = cls(Counts(len(own), *lengths, count_own_columns(a.indptr, a.indices, own.start)))
        copy_own_block(a.indptr, a.indices, np.asarray(a.data, np.float64), own.start, *matrix._own)
        boundary = (
            boundary_rows,
            [*starts, len(rows)],
            equations.ghosts.searchsorted(columns),
            values,
        )
        for array, content in zip(matrix._boundary, boundary, strict=True):
            array[:] = content
        matrix.ghosts[:], matrix.b[:] = equations.ghosts, equations.b[:, 0]
        matrix.inverse_diagonal[:] = 1 / a.diagonal(own.start) if own else 0
        return matrix

    @property
    def numbers(self) -> list[Doubles]:
        """Views of the floating-point arrays."""
        return [self._own[-1], self._boundary[-1], self.b, self.inverse_diagonal]

    def checksum(self) -> int:
        """Return the sum of the storage's 64-bit words, which any one flipped bit changes."""
        return int(self.storage.view(np.uint64).sum())


def allocate_lines(lines: int) -> Doubles:
    return np.asarray(allocate(lines * LINE, np.float64), np.float64).reshape(lines, LINE)
