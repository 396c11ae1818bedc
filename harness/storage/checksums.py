"""The checksum trailer of solvemeter's HDF5 files, and the file object that writes it.

The trailer follows the end of the HDF5 data, and covers every byte; see docs/reference/formats.md.
HDF5's own checksums leave out text and the index of each column's chunks, and its Fletcher-32
cannot tell bytes of 0x00 from 0xff. Damaged text can hang or crash the library, so the trailer is
checked before HDF5 reads anything. Editing a file through HDF5 removes the trailer.
"""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

_MARK = b"solvemeter crc32"
# The end offset and the CRC-32 of one segment of the file.
_ENTRY = struct.Struct("<QI")
# How a superblock of version 2 with 8-byte addresses starts, and where it has the end-of-file
# address.
_SUPERBLOCK_START, _END_ADDRESS = b"\x89HDF\r\n\x1a\n\x02\x08", struct.Struct("<28xQ")
_READ_BYTES = 2**20
# A large file has several segments, so that threads can check them side by side.
_SEGMENT_BYTES, _MAX_THREADS = 2**26, 4


def is_broken(path: Path) -> bool:
    """Return whether the file fails its checksums or is truncated.

    A complete HDF5 file that has no checksums passes, and so does a file in any other format.
    """
    status = path.stat()
    return _is_broken(path, status.st_size, (status.st_ino, status.st_ctime_ns))


@lru_cache(maxsize=64)  # One command opens a file many times.
def _is_broken(path: Path, size: int, version: tuple[int, int]) -> bool:
    """Return whether the file fails its checksums. `version` serves only as a key of the cache."""
    with path.open("rb") as file:
        head = file.read(_END_ADDRESS.size)
        if len(head) < _END_ADDRESS.size or not head.startswith(_SUPERBLOCK_START):
            return False
        (end,) = _END_ADDRESS.unpack(head)
        if end >= size:
            return end > size
        file.seek(end)
        if file.read(len(_MARK)) != _MARK or (size - file.tell()) % _ENTRY.size:
            return True
        entries = list(_ENTRY.iter_unpack(file.read()))
        edges = [0, *(stop for stop, _ in entries)]
        if edges[-1] != end or any(start >= stop for start, stop in pairwise(edges)):
            return True
        with ThreadPoolExecutor(_MAX_THREADS) as pool:
            compute = pool.map if len(entries) > 1 else map
            found = compute(partial(_crc32, file.fileno()), edges, edges[1:])
            return list(found) != [crc32 for _, crc32 in entries]


def _checksum_trailer(descriptor: int) -> bytes:
    """Return the checksum trailer to append to a file that HDF5 has closed."""
    size = os.fstat(descriptor).st_size
    segments = pairwise([*range(0, size, _SEGMENT_BYTES), size])
    entries = (_ENTRY.pack(stop, _crc32(descriptor, start, stop)) for start, stop in segments)
    return _MARK + b"".join(entries)


def _crc32(descriptor: int, start: int, stop: int) -> int:
    checksum = 0
    for place in range(start, stop, _READ_BYTES):
        checksum = zlib.crc32(os.pread(descriptor, min(_READ_BYTES, stop - place), place), checksum)
    return checksum


class Sink(io.RawIOBase):
    """A file object for HDF5 to write to, which hides I/O errors from the library.

    After a failed write, HDF5 cannot close its file and crashes. So the first error is stored in
    `failure`, and all that is written from then on is kept in memory.
    """

    def __init__(self, path: Path) -> None:
        self.failure: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []
        self._descriptor: int | None = None
        self._place = self._size = 0
        with self._noting_failure():
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error

    def raise_if_failed(self) -> None:
        """Raise the first I/O error, if any. Call this during a long write to stop early."""
        if self.failure:
            raise self.failure

    def append_checksums(self) -> None:
        """Append the checksum trailer, flush the file to disk, and raise the first I/O error.

        Call this after HDF5 has closed the file.
        """
        if self._descriptor is not None and not self.failure:
            self.seek(0, os.SEEK_END)
            self.write(_checksum_trailer(self._descriptor))
            with self._noting_failure():
                os.fsync(self._descriptor)  # A network file system may report a failure only now.
        self.raise_if_failed()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def write(self, buffer: Any) -> int:
        content = rest = memoryview(buffer).cast("B")
        stop = self._place + len(content)
        with self._noting_failure():
            while rest and self._descriptor is not None and not self.failure:
                rest = rest[os.pwrite(self._descriptor, rest, stop - len(rest)) :]
        if rest:
            self._unwritten.append((stop - len(rest), bytes(rest)))
        self._place, self._size = stop, max(self._size, stop)
        return len(content)

    def readinto(self, buffer: Any) -> int:
        start, count, content = self._place, len(buffer), bytearray()
        with self._noting_failure():
            content += b"" if self._descriptor is None else os.pread(self._descriptor, count, start)
        content = content.ljust(count, b"\0")
        for offset, piece in self._unwritten:
            part = piece[max(start - offset, 0) : max(start + count - offset, 0)]
            first = max(offset - start, 0)
            content[first : first + len(part)] = part
        memoryview(buffer).cast("B")[:] = content
        self._place += count
        return count

    def truncate(self, size: int | None = None) -> int:
        self._size = self._place if size is None else size
        with self._noting_failure():
            if self._descriptor is not None and not self.failure:
                os.ftruncate(self._descriptor, self._size)
        return self._size

    def close(self) -> None:
        if self._descriptor is not None and not self.closed:
            with self._noting_failure():
                os.close(self._descriptor)
        super().close()
