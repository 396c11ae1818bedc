"""Array type aliases, and the allocation of memory that is aligned and padded for the kernels."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Reals = NDArray[np.floating[Any]]
Doubles = NDArray[np.float64]
Indices = NDArray[np.int64]
Bytes = NDArray[np.uint8]

CACHE_LINE_BYTES = 64


def allocate_bytes(count: int) -> Bytes:
    """Allocate zeroed bytes that start on a cache line.

    The memory is touched here, so that no timed loop takes its page faults. NumPy asks the
    operating system for huge pages behind large arrays.
    """
    raw = np.empty(count + CACHE_LINE_BYTES, np.uint8)
    raw.fill(0)
    start = -raw.ctypes.data % CACHE_LINE_BYTES
    return raw[start : start + count]


def allocate(count: int, dtype: DTypeLike) -> Reals:
    """Allocate a zeroed vector of `count` entries that starts on a cache line."""
    return allocate_bytes(count * np.dtype(dtype).itemsize).view(dtype)


def _leading_dimension(length: int, dtype: DTypeLike) -> int:
    """Return a row length in entries, rounded up to fill an odd number of cache lines.

    The odd stride spreads the entries of a column over all cache sets.
    """
    per_line = CACHE_LINE_BYTES // np.dtype(dtype).itemsize
    return (-(-length // per_line) | 1) * per_line


def allocate_matrix(rows: int, columns: int, dtype: DTypeLike) -> Reals:
    """Allocate a zero matrix that is stored by rows, with each row padded and aligned."""
    leading = _leading_dimension(columns, dtype)
    return allocate(rows * leading, dtype).reshape(rows, leading)[:, :columns]


def poison(*arrays: NDArray[Any]) -> None:
    """Set every bit of the arrays, which reads as NaN in both precisions and as -1 in an index."""
    for array in arrays:
        array.view(f"i{array.itemsize}")[...] = -1
