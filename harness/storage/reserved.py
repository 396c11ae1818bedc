"""Room in an HDF5 file for the rows of a table, which many processes fill at once."""

import mmap
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np

from solvemeter.harness.storage.hdf5 import Table, label_units
from solvemeter.harness.storage.seal import Stretch
from solvemeter.harness.storage.sink import Sink

ColumnTypes = Mapping[str, np.dtype[Any]]


class Piece(NamedTuple):
    """Bytes of a column, and their place in the file."""

    column: str
    offset: int
    content: bytes

    def between(self, start: int, stop: int) -> "Piece":
        """The part of it that lies between two places in the file."""
        first, last = (max(place - self.offset, 0) for place in (start, stop))
        return Piece(self.column, self.offset + first, self.content[first:last])


@dataclass
class Filling:
    """What a process leaves to the file's creator, what it has written itself, and what failed."""

    pieces: list[Piece]
    written: list[Stretch] = field(default_factory=list)
    failure: OSError | None = None


@dataclass(frozen=True)
class ReservedTable:
    """Each column is one stretch of the file, so a row's place is known without HDF5."""

    path: str
    types: ColumnTypes
    offsets: dict[str, int]

    @classmethod
    def create(
        cls, sink: Sink, group: h5py.Group, types: ColumnTypes, rows: int
    ) -> "ReservedTable":
        offsets = {}
        for name, dtype in types.items():
            layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            layout.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            column = group.create_dataset(name, (rows,), dtype, dcpl=layout)
            label_units(column, name)
            offsets[name] = column.id.get_offset() or 0  # An empty one has no place.
        group.file.flush()
        return cls(str(sink.path), types, offsets)

    def fill(self, rows: range, blocks: Iterable[Table]) -> Iterator[Filling]:
        """Write the blocks into `rows`. Returns what is left for the file's creator to `complete`.

        That is all of them where the file cannot be seen. Elsewhere it is the two ends of each
        column, since hosts that write into one page of a network file can undo each other.
        """
        by_block = self._pieces(rows.start, blocks)
        if not os.access(self.path, os.W_OK):
            return map(Filling, by_block)
        filling, checksums = Filling([]), dict.fromkeys(self.types, 0)
        try:
            with self._opened() as file:
                for piece in (piece for block in by_block for piece in block):
                    start, stop = self._whole_pages(piece.column, rows)
                    _put(file, middle := piece.between(start, stop))
                    checksums[piece.column] = zlib.crc32(middle.content, checksums[piece.column])
                    ends = piece.between(0, start), piece.between(stop, stop + mmap.PAGESIZE)
                    filling.pieces += (end for end in ends if end.content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            filling.failure = error
        stretches = (Stretch(*self._whole_pages(c, rows), crc) for c, crc in checksums.items())
        filling.written = [stretch for stretch in stretches if stretch.start < stretch.stop]
        return iter([filling])

    def complete(self, sink: Sink, filling: Filling) -> None:
        sink.stretches += filling.written
        sink.failure = sink.failure or filling.failure
        with sink.noting_failure(), self._opened() as file:
            for piece in filling.pieces:
                _put(file, piece)

    def _pieces(self, row: int, blocks: Iterable[Table]) -> Iterator[list[Piece]]:
        """A column that a block lacks must be of floats, and reads NaN there."""
        for block in blocks:
            count = len(next(iter(block.values())))
            columns = {
                name: np.full(count, np.nan) for name in self.types if name not in block
            } | block
            yield [
                Piece(name, self._place(name, row), values.astype(self.types[name]).tobytes())
                for name, values in columns.items()
            ]
            row += count

    def _place(self, column: str, row: int) -> int:
        return self.offsets[column] + row * self.types[column].itemsize

    def _whole_pages(self, column: str, rows: range) -> tuple[int, int]:
        start, stop = self._place(column, rows.start), self._place(column, rows.stop)
        start += -start % mmap.PAGESIZE
        return start, max(start, stop - stop % mmap.PAGESIZE)

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        # Opened for reading too, NFS would read whole pages and write them back.
        with os.fdopen(os.open(self.path, os.O_WRONLY), "wb") as file:
            yield file


def _put(file: BinaryIO, piece: Piece) -> None:
    file.seek(piece.offset)
    file.write(piece.content)
