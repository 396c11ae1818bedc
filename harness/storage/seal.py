"""Checksums of every byte of an HDF5 file, which follow its end. See docs/formats.md.

HDF5's own leave out text and the index of each column's chunks, and Fletcher-32 cannot tell zeros
from ones. Damage to text can hang or crash the library, so these checksums are checked before it
reads anything. An edit through HDF5 cuts them off.
"""

import os
import struct
import zlib
from functools import lru_cache
from pathlib import Path

_MARK = b"solvemeter crc32"
_ENTRY = struct.Struct("<QI")
# A superblock of version 2, with addresses of 8 bytes, and its address of the end of the file.
_SUPERBLOCK_START, _END_ADDRESS = b"\x89HDF\r\n\x1a\n\x02\x08", struct.Struct("<28xQ")
_READ_BYTES = 2**20


def seal_of(descriptor: int) -> bytes:
    """Return the seal for a file that HDF5 has closed."""
    size = os.fstat(descriptor).st_size
    return _MARK + _ENTRY.pack(size, _crc32(descriptor, 0, size))


def is_broken(path: Path) -> bool:
    """Return whether the file fails its checksums. A file that has none passes."""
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
