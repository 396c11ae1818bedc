"""Checksums of every byte of an HDF5 file, which follow its end. See docs/formats.md.

HDF5's own leave out text and contiguous columns, and damage to text can hang or crash the library.
So these are checked before it reads anything. An edit through HDF5 cuts them off.
"""

import os
import struct
import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

_MARK = b"solvemeter crc32"
_ENTRY = struct.Struct("<QI")
# A superblock of version 2, with addresses of 8 bytes, and its address of the end of the file.
_SUPERBLOCK_START, _END_ADDRESS = b"\x89HDF\r\n\x1a\n\x02\x08", struct.Struct("<28xQ")
_READ_BYTES = 2**20


class Stretch(NamedTuple):
    """Bytes of a file."""

    start: int
    stop: int
    crc32: int


def seal_of(descriptor: int, known: Iterable[Stretch]) -> bytes:
    """For a file that is complete. What is `known` is not read again."""
    size, stretches, place = os.fstat(descriptor).st_size, [], 0
    for stretch in [*sorted(known), Stretch(size, size, 0)]:
        stretches += [Stretch(place, stretch.start, _crc32(descriptor, place, stretch.start))]
        stretches += [stretch]
        place = stretch.stop
    entries = (_ENTRY.pack(stop, crc32) for start, stop, crc32 in stretches if start < stop)
    return _MARK + b"".join(entries)


def is_broken(path: Path) -> bool:
    """A file without a seal is not."""
    status = path.stat()
    return _is_broken(path, status.st_size, (status.st_ino, status.st_ctime_ns))


@lru_cache(maxsize=64)  # One command opens a file many times.
def _is_broken(path: Path, size: int, version: tuple[int, int]) -> bool:
    with path.open("rb") as file:
        head = file.read(_END_ADDRESS.size)
        if len(head) < _END_ADDRESS.size or not head.startswith(_SUPERBLOCK_START):
            return False
        (end,), start = _END_ADDRESS.unpack(head), 0
        if end >= size:
            return end > size
        file.seek(end)
        if file.read(len(_MARK)) != _MARK or (size - file.tell()) % _ENTRY.size:
            return True
        for stop, crc32 in _ENTRY.iter_unpack(file.read()):
            if not start < stop <= end or _crc32(file.fileno(), start, stop) != crc32:
                return True
            start = stop
    return start != end


def _crc32(descriptor: int, start: int, stop: int) -> int:
    checksum = 0
    for place in range(start, stop, _READ_BYTES):
        checksum = zlib.crc32(os.pread(descriptor, min(_READ_BYTES, stop - place), place), checksum)
    return checksum
