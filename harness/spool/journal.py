"""The file that a sample log is appended to, so that it outlives its sampler."""

import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import BinaryIO


class SampleFile:
    """What a full disk does not take waits in memory, until there is room again."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock, self._waiting = path, Lock(), bytearray()
        self._file: BinaryIO | None = None

    def append(self, text: str) -> None:
        with self._lock, suppress(OSError):
            self._waiting += text.encode(errors="replace")
            self._file = self._file or self.path.open("ab", buffering=0)
            del self._waiting[: self._file.write(self._waiting)]

    def lines(self) -> Iterator[str]:
        """All so far, an earlier writer's included. Appending may go on meanwhile."""
        with self._lock:
            waiting, torn = bytes(self._waiting), b""
            unread_bytes = self._file.tell() if self._file and waiting else float("inf")
        with suppress(OSError), self.path.open("rb") as file:
            for line in file:
                if len(line) > unread_bytes or not line.endswith(b"\n"):
                    torn = line[: int(min(unread_bytes, len(line)))]
                    break
                unread_bytes -= len(line)
                yield line.decode(errors="replace")
        yield from io.StringIO((torn + waiting).decode(errors="replace"))

    def close(self) -> None:
        with self._lock, suppress(OSError):
            if self._file:
                self._file.close()
        self._file = None
