"""A file of lines that outlives its writers. Any process of one host may append to it."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from threading import Lock

from solvemeter.harness.spool.overflow import Overflow, remove_overflow_file

_LINES_PER_WRITE = 1000

#: Takes the name of a journal, and a line that could not be written to it.
Divert = Callable[[str, str], None]


class Journal:
    """One process's handle on such a file.

    If the file does not take a line, that and all later lines go to `divert`, or else into the
    `overflow`. They never return to the file, which keeps them in order. Lines that no disk takes
    wait in memory. Each line is written after its newline, so a cut line never damages the next.
    """

    def __init__(
        self, path: Path, overflow: Overflow | None = None, divert: Divert | None = None
    ) -> None:
        self.path = self._writing_to = path
        self._overflow, self._divert, self._is_diverted = overflow, divert, False
        self._other_places = overflow.places_for(path.name) if overflow and not divert else iter(())
        self._opened: tuple[int, os.stat_result] | None = None
        self._lock = Lock()
        #: The lines that have not been written yet. A signal handler may append to this list.
        self.waiting: list[str] = []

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
            while not self._is_diverted and not self._write_waiting():
                self._is_diverted = self._divert is not None
                if (place := next(self._other_places, None)) is None:
                    break
                self._close_file()
                self._writing_to = place
            while self._is_diverted and self._divert and self.waiting:
                self._divert(self.path.name, self.waiting.pop(0))

    def lines(self) -> Iterator[str]:
        """Return every line so far, other writers' included, even if the file has been deleted."""
        with self._lock:
            is_open = self._descriptor is not None and self._writing_to == self.path
            path = Path(f"/proc/self/fd/{self._descriptor}") if is_open else self.path
            return chain(*map(_lines_so_far, [path, *self._overflow_files()]), self.waiting[:])

    def has_lines_elsewhere(self) -> bool:
        """Return whether this process has written to an overflow folder, or to a deleted file."""
        is_deleted = self._descriptor is not None and not os.access(self.path, os.F_OK)
        return is_deleted or self._writing_to != self.path

    def take_missing(self, of_all_writers: bool) -> list[str]:
        """Close the file, and return the lines that it lacks. They are then the caller's to keep.

        Of the processes that have lines elsewhere, only one may take those `of_all_writers`.
        """
        self.flush()
        lines = self.waiting[:]
        if of_all_writers:
            files = self._overflow_files()
            is_there = os.access(self.path, os.F_OK)
            lines = list(chain(*map(_lines_so_far, files), lines) if is_there else self.lines())
            for file in files:
                remove_overflow_file(file)
        self.waiting.clear()
        self.close()
        return lines

    def close(self) -> None:
        """Flush and close the file, so that other hosts see all of it. A write opens it again."""
        self.flush()
        with self._lock:
            self._close_file()

    def _write_waiting(self) -> bool:
        """Return whether the disk took all of the lines."""
        with suppress(OSError):
            while lines := self.waiting[:_LINES_PER_WRITE]:
                if (descriptor := self._descriptor) is None:
                    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
                    descriptor = os.open(self._writing_to, flags, 0o600)
                    self._opened = descriptor, os.fstat(descriptor)
                content = "\n".join(["", *lines]).encode(errors="replace")
                written = os.write(descriptor, content)
                del self.waiting[: (content + b"\n").count(b"\n", 1, written + 1)]
                if written < len(content):
                    return False
            return True
        return False

    def _overflow_files(self) -> list[Path]:
        folders = self._overflow.folders() if self._overflow else []
        return [folder / self.path.name for folder in folders]

    def _close_file(self) -> None:
        descriptor, self._opened = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)


def _lines_so_far(path: Path) -> Iterator[str]:
    """Return the lines that a file has at this moment. They are read when they are used."""
    with suppress(OSError):
        return _read_lines(path, path.stat().st_size)
    return iter(())


def _read_lines(path: Path, unread_bytes: int) -> Iterator[str]:
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            if unread_bytes <= 0:
                break
            text = line[:unread_bytes].decode(errors="surrogateescape").rstrip("\r\n")
            if not text.startswith("[") or text.endswith("]"):  # A full disk has cut any other.
                yield text
            unread_bytes -= len(line)
