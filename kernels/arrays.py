"""Array type aliases, and the allocation of memory that is aligned and padded for the kernels."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Reals = NDArray[np.floating[Any]]
Doubles = NDArray[np.float64]
Indices = NDArray[np.int64]
Bytes = NDArray[np.uint8]

CACHE_LINE_BYTES = 64
_FEW_BYTES, _HUGE_PAGE_BYTES = 2**14, 2**21


class _SharedPages(threading.local):
    """The huge pages from which a thread's buffers of a medium size are cut, one after the other.

    The pages are freed with the last of their buffers.
    """

    def __init__(self) -> None:
        self._allocation: Callable[[], Bytes | None] = lambda: None
        self._next = self._end = 0

    def take(self, count: int) -> Bytes:
        if (raw := self._allocation()) is None or self._next + count > self._end:
            raw, self._next = _allocate_aligned(_HUGE_PAGE_BYTES, _HUGE_PAGE_BYTES)
            self._allocation, self._end = weakref.ref(raw), self._next + _HUGE_PAGE_BYTES
        start, self._next = self._next, self._next + _round_up(count, CACHE_LINE_BYTES)
        return raw[start : start + count]


_shared_pages = _SharedPages()


def allocate_bytes(count: int) -> Bytes:
    """Allocate zeroed bytes that start on a cache line, on huge pages unless they are few.

    The memory is touched here, so that no timed loop takes its page faults.
    """
    if _FEW_BYTES < count <= _HUGE_PAGE_BYTES // 2:
        return _shared_pages.take(count)
    raw, start = _allocate_aligned(
        count, _HUGE_PAGE_BYTES if count > _FEW_BYTES else CACHE_LINE_BYTES
    )
    return raw[start : start + count]


def _allocate_aligned(count: int, alignment: int) -> tuple[Bytes, int]:
    """Allocate an array with `count` aligned zeros in it, and return it and where they start.

    NumPy asks the operating system for huge pages behind an array of two or more of them.
    """
    raw = np.empty(_round_up(count, alignment) + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    raw[start : start + count] = 0
    return raw, start


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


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
