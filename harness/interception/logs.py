"""Reading the log of one thread. native/log.h has its layout."""

import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAPPED_BYTES, _BLOCK_ROWS = 256 * 1024, 65536
_HEAD = struct.Struct("=5q")
_FIELDS = [
    *((name, "i8") for name in ("start_ns", "end_ns", "cpu_ns", "call_ns", "call_bytes")),
    *(("calls", "i4"), ("pending_receives", "i4"), ("step", "i4"), ("call", "i2"), ("part", "i2")),
]


class Head(NamedTuple):
    events: int
    rows: int
    appended_rows: int
    is_cut_short: int
    doubtful_ns: int


class ThreadLog:
    """The rows that it had when it was first looked at. -1 stands for what is unknown."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.head = self._read_head()
        self.row_type = np.dtype([*_FIELDS, ("counts", "i8", (self.head.events,))])
        self.rows = range(self.head.rows)

    def keep_between(self, first_ns: int, last_ns: int) -> None:
        """Only the bursts that lie within these times."""
        first = bisect_left(self.rows, first_ns, key=lambda row: self.row(row)["start_ns"])
        last = bisect_right(self.rows, last_ns, key=lambda row: self.row(row)["end_ns"])
        self.rows = self.rows[first:last]

    def row(self, number: int) -> np.void:
        return self._read(range(number, number + 1))[0]

    def blocks(self) -> Iterator[NDArray[Any]]:
        for first in range(0, len(self.rows), _BLOCK_ROWS):
            yield self._read(self.rows[first : first + _BLOCK_ROWS])

    def _read_head(self) -> Head:
        # A process may have been killed before its file had any room.
        content = os.pread(self.descriptor, _HEAD.size, 0).ljust(_HEAD.size, b"\0")
        return Head(*_HEAD.unpack(content))

    def _read(self, rows: range) -> NDArray[Any]:
        # Under a trace the thread goes on, and its rows move from the buffer to the file's end.
        appended, row_bytes = self._read_head().appended_rows, self.row_type.itemsize
        split = min(max(appended, rows.start), rows.stop)
        places = (
            (split - rows.start, _MAPPED_BYTES + rows.start * row_bytes),
            (rows.stop - split, _HEAD.size + max(split - appended, 0) * row_bytes),
        )
        parts = (os.pread(self.descriptor, count * row_bytes, offset) for count, offset in places)
        return np.frombuffer(b"".join(parts), self.row_type)
