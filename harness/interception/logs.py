"""Reading one log of a process, such as a thread's bursts, from its host's file.

native/log.h defines the layout.
"""

import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

#: The fields of a log's rows, as NumPy describes them, without the counts that may follow.
Fields = Sequence[tuple[str, str]]

_BLOCK_ROWS = 65536
_HEAD, _CHUNK = struct.Struct("=7q"), struct.Struct("=3q")
_BURST = [
    *((name, "i8") for name in ("start_ns", "end_ns", "cpu_ns", "call_ns", "call_bytes")),
    *(("calls", "i4"), ("pending_receives", "i4"), ("step", "i4"), ("call", "i2"), ("part", "i2")),
]
BURSTS = "bursts with sites"
#: The fields of a log of bursts, by the name of its content. Stored spools may have either.
BURST_FIELDS = {"bursts": _BURST, BURSTS: [*_BURST, ("site", "i4"), ("padding", "i4")]}


class OpenFile(Protocol):
    def fileno(self) -> int: ...


class Head(NamedTuple):
    """The header of a log, with the fields of `Head` in native/log.h."""

    offset: int
    events: int
    buffer_rows: int
    rows: int
    last_chunk: int
    is_cut_short: int
    doubtful_ns: int


class ThreadLog:
    """A reader of the rows that a log had when the reader was created.

    The log starts at `offset` in a host's file of bursts. That file starts at `base` in `file`,
    which is not 0 if several were joined into one. In a row, -1 means unknown. The constructor
    raises `OSError` if the log is incomplete, as after the crash of a host.
    """

    def __init__(self, file: OpenFile, offset: int, fields: Fields, base: int = 0) -> None:
        self._file, self._offset, self._base = file, offset, base
        self._chunks: list[int] = []
        self.head = self._follow_chunks()
        self.row_type = np.dtype([*fields, ("counts", "i8", (self.head.events,))])
        self.rows = range(self.head.rows)
        self.read(self.rows[-1:])

    def keep_between(self, first_ns: int, last_ns: float) -> None:
        """Restrict this reader to the bursts that lie between two monotonic clock readings."""
        first = bisect_left(self.rows, first_ns, key=lambda row: self.row(row)["start_ns"])
        last = bisect_right(self.rows, last_ns, key=lambda row: self.row(row)["end_ns"])
        self.rows = self.rows[first:last]

    def end_at_call(self, call: int, after_ns: int) -> None:
        """Make this reader stop at the first burst that ends in the MPI `call` after `after_ns`.

        `call` is an index into `CALL_NAMES`, and `after_ns` is a monotonic clock reading. That
        burst is kept. If there is none, nothing is dropped. The file is not changed.
        """
        for number, block in enumerate(self.blocks()):
            for place in np.flatnonzero((block["call"] == call) & (block["end_ns"] > after_ns)):
                self.rows = self.rows[: number * _BLOCK_ROWS + place + 1]
                return

    def row(self, number: int) -> np.void:
        return self.read(range(number, number + 1))[0]

    def blocks(self) -> Iterator[NDArray[Any]]:
        """Yield the rows in blocks, as structured arrays."""
        for first in range(0, len(self.rows), _BLOCK_ROWS):
            yield self.read(self.rows[first : first + _BLOCK_ROWS])

    def read_all(self) -> NDArray[Any]:
        """Return all rows as one structured array."""
        return self.read(self.rows)

    def take(self, numbers: NDArray[np.int64], fields: Sequence[str]) -> NDArray[np.int64]:
        """Return some integer fields of the rows with the given numbers, a field at a time."""
        taken, blocks = np.empty((len(fields), len(numbers)), np.int64), numbers // _BLOCK_ROWS
        for block in np.unique(blocks):
            wanted = numbers[blocks == block]
            rows = self.read(range(wanted.min(), wanted.max() + 1))
            taken[:, blocks == block] = [rows[field][wanted - wanted.min()] for field in fields]
        return taken

    def _bytes_at(self, offset: int, count: int) -> bytes:
        content = os.pread(self._file.fileno(), count, self._base + offset)
        if len(content) < count:
            raise OSError("the file of bursts is cut short")
        return content

    def _follow_chunks(self) -> Head:
        """Read and return the log's header, and add newly appended chunks to the list of chunks.

        A chunk is a full buffer of rows in the file. Raise `OSError` if the log is damaged.
        """
        head = Head(*_HEAD.unpack(self._bytes_at(self._offset, _HEAD.size)))
        found, chunk = [], head.last_chunk
        while head.offset == self._offset and chunk > max(self._chunks[-1:], default=0):
            owner, _, previous = _CHUNK.unpack(self._bytes_at(chunk, _CHUNK.size))
            if owner != self._offset or previous >= chunk:
                break
            found.append(chunk)
            chunk = previous
        self._chunks += reversed(found)
        is_intact = 0 <= head.rows <= (len(self._chunks) + 1) * head.buffer_rows
        if head.offset != self._offset or not is_intact or chunk not in (-1, *self._chunks):
            raise OSError("the file of bursts is damaged")
        return head

    def read(self, rows: range) -> NDArray[Any]:
        """Return a range of the log's rows as a structured array."""
        pieces, size, row = [], self.row_type.itemsize, rows.start
        while row < rows.stop:
            number, first = divmod(row, self.head.buffer_rows)
            count = min(rows.stop - row, self.head.buffer_rows - first)
            if number == len(self._chunks):
                piece = self._bytes_at(self._offset + _HEAD.size + first * size, count * size)
                # A thread that is still running may just have appended its buffer and reused it.
                self._follow_chunks()
            if number < len(self._chunks):
                start = self._chunks[number] + _CHUNK.size
                piece = self._bytes_at(start + first * size, count * size)
            pieces.append(piece)
            row += count
        return np.frombuffer(b"".join(pieces), self.row_type)
