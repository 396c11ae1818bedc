"""Room in an HDF5 file for the rows of a table, which many processes fill at once."""

import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np

from solvemeter.harness.storage.hdf5 import Table, label_units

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


@dataclass(frozen=True)
class ReservedTable:
    """Each column is one stretch of the file, so a row's place is known without HDF5."""

    path: str
    types: ColumnTypes
    offsets: dict[str, int]

    @classmethod
    def create(cls, group: h5py.Group, types: ColumnTypes, rows: int) -> "ReservedTable":
        offsets = {}
        for name, dtype in types.items():
            layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            layout.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            column = group.create_dataset(name, (rows,), dtype, dcpl=layout)
            label_units(column, name)
            offsets[name] = column.id.get_offset()
        group.file.flush()
        return cls(group.file.filename, types, offsets)

    def fill(self, rows: range, blocks: Iterable[Table]) -> Iterator[list[Piece]]:
        """Write the blocks into `rows`. Returns what is left for the file's creator to `write`.

        That is all of them where the file cannot be seen. Elsewhere it is the two ends of each
        column, since hosts that write into one page of a network file can undo each other.
        """
        pieces = self._pieces(rows.start, blocks)
        if not os.access(self.path, os.W_OK):
            return pieces
        ends: list[Piece] = []
        with self._opened() as file:
            for piece in (piece for block in pieces for piece in block):
                start, stop = self._whole_pages(piece.column, rows)
                _put(file, piece.between(start, stop))
                parts = piece.between(0, start), piece.between(stop, stop + mmap.PAGESIZE)
                ends += (part for part in parts if part.content)
            file.flush()
            os.fsync(file.fileno())
        return iter([ends])

    def write(self, pieces: Iterable[Piece]) -> None:
        with self._opened() as file:
            for piece in pieces:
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
