"""A file of lines that outlives its writers. Any process of one host may append to it."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from threading import Lock

_LINES_PER_WRITE = 1000

#: Takes the name of a journal, and a line that could not be written to it.
Divert = Callable[[str, str], None]


class Journal:
    """One process's handle on such a file. Lines that the disk does not take wait in memory.

    With `divert`, those and all later lines go there instead, which keeps them in order.
    Each line is written after its newline, so a line that was cut short never damages the next.
    """

    def __init__(self, path: Path, divert: Divert | None = None) -> None:
        self._divert, self._is_diverted = divert, False
        self.path, self._lock = path, Lock()
        self._opened: tuple[int, os.stat_result] | None = None
        #: The lines that have not been written yet. A signal handler may append to this list.
        self.waiting: list[str] = []
        #: The files in which other processes have continued this one.
        self.overflow: list[Path] = []

    @property
    def _descriptor(self) -> int | None:
        """The file's descriptor, unless a session's program has closed it or reused it."""
        with suppress(OSError):
            if (opened := self._opened) and os.path.samestat(os.fstat(opened[0]), opened[1]):
                return opened[0]
        return None

    def write(self, line: str) -> None:
        self.waiting.append(line)
        self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._is_diverted or not self._write_waiting():
                self._is_diverted = self._divert is not None
                while self._divert and self.waiting:
                    self._divert(self.path.name, self.waiting.pop(0))

    def _write_waiting(self) -> bool:
        """Return whether the disk took all of the lines."""
        with suppress(OSError):
            while lines := self.waiting[:_LINES_PER_WRITE]:
                if (descriptor := self._descriptor) is None:
                    descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
                    self._opened = descriptor, os.fstat(descriptor)
                content = "\n".join(["", *lines]).encode(errors="replace")
                written = os.write(descriptor, content)
                del self.waiting[: (content + b"\n").count(b"\n", 1, written + 1)]
                if written < len(content):
                    return False
            return True
        return False

    def lines(self) -> Iterator[str]:
        """Yield every line so far, other writers' included, even if the file has been deleted."""
        with self._lock:
            is_open = self._descriptor is not None
            path = Path(f"/proc/self/fd/{self._descriptor}") if is_open else self.path
            waiting, unread_bytes = self.waiting[:], 0
            with suppress(OSError):
                unread_bytes = path.stat().st_size
        with suppress(OSError), path.open("rb") as file:
            for line in file:
                if unread_bytes <= 0:
                    break
                text = line[:unread_bytes].decode(errors="surrogateescape").rstrip("\r\n")
                if not text.startswith("[") or text.endswith("]"):  # A full disk has cut any other.
                    yield text
                unread_bytes -= len(line)
        for continuation in self.overflow:
            yield from Journal(continuation).lines()
        yield from waiting

    def take_waiting(self) -> list[str]:
        """Return the lines that the disk does not take. They are then the caller's to keep."""
        self.flush()
        with self._lock:
            lines = self.waiting[:]
            del self.waiting[: len(lines)]
        return lines

    def is_deleted(self) -> bool:
        return self._descriptor is not None and not self.path.exists()

    def close(self) -> None:
        """Flush and close the file, so that other hosts see all of it. A write opens it again."""
        self.flush()
        with self._lock, suppress(OSError):
            descriptor, self._opened = self._descriptor, None
            if descriptor is not None:
                os.close(descriptor)
