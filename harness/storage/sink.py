"""The bytes of a new HDF5 file, on their way to the disk."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from solvemeter.harness.storage.seal import seal_of


class Sink(io.RawIOBase):
    """A file whose writes never fail, since HDF5 cannot close a file after one has, and crashes.

    It notes the first `failure`, and from then on keeps what is written in memory.
    """

    def __init__(self, path: Path) -> None:
        self.failure: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []
        self._descriptor: int | None = None
        self._place = self._size = 0
        with self.noting_failure():
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error

    def require_sound(self) -> None:
        """A long writer calls this now and then, to stop early."""
        if self.failure:
            raise self.failure

    def seal(self) -> None:
        """Once HDF5 has closed the file."""
        if self._descriptor is not None and not self.failure:
            self.seek(0, os.SEEK_END)
            self.write(seal_of(self._descriptor))
            with self.noting_failure():
                os.fsync(self._descriptor)  # A network file system may tell of a failure only now.
        self.require_sound()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def write(self, buffer: Any) -> int:
        content = rest = memoryview(buffer).cast("B")
        stop = self._place + len(content)
        with self.noting_failure():
            while rest and self._descriptor is not None and not self.failure:
                rest = rest[os.pwrite(self._descriptor, rest, stop - len(rest)) :]
        if rest:
            self._unwritten.append((stop - len(rest), bytes(rest)))
        self._place, self._size = stop, max(self._size, stop)
        return len(content)

    def readinto(self, buffer: Any) -> int:
        start, count, content = self._place, len(buffer), bytearray()
        with self.noting_failure():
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
        with self.noting_failure():
            if self._descriptor is not None and not self.failure:
                os.ftruncate(self._descriptor, self._size)
        return self._size

    def close(self) -> None:
        if self._descriptor is not None and not self.closed:
            with self.noting_failure():
                os.close(self._descriptor)
        super().close()
