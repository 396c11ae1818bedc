"""Array types, and memory laid out for the kernels."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Reals = NDArray[np.floating[Any]]
Doubles = NDArray[np.float64]
Indices = NDArray[np.int64]
Bytes = NDArray[np.uint8]

CACHE_LINE_BYTES = 64


def allocate_bytes(count: int) -> Bytes:
    """Zeroed memory on a cache line. It is touched here, so that no timed loop takes its faults.

    NumPy asks the kernel for huge pages behind large arrays.
    """
    raw = np.empty(count + CACHE_LINE_BYTES, np.uint8)
    raw.fill(0)
    start = -raw.ctypes.data % CACHE_LINE_BYTES
    return raw[start : start + count]


def allocate(count: int, dtype: DTypeLike) -> Reals:
    return allocate_bytes(count * np.dtype(dtype).itemsize).view(dtype)


def leading_dimension(length: int, dtype: DTypeLike) -> int:
    """`length` rounded up to an odd number of cache lines, so that rows do not share cache sets."""
    per_line = CACHE_LINE_BYTES // np.dtype(dtype).itemsize
    return (-(-length // per_line) | 1) * per_line


def allocate_matrix(rows: int, columns: int, dtype: DTypeLike) -> Reals:
    """A zero matrix stored by rows."""
    leading = leading_dimension(columns, dtype)
    return allocate(rows * leading, dtype).reshape(rows, leading)[:, :columns]


def poison(*arrays: NDArray[Any]) -> None:
    """Set every bit, which reads as NaN in both precisions and as -1 in an index."""
    for array in arrays:
        array.view(f"i{array.itemsize}")[...] = -1
