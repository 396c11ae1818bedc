"""Journals: append-only files of lines that survive the death of the processes that write them.

Any number of processes may append to a journal, as long as they are on one host.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from threading import Lock

from solvemeter.harness.spool.overflow import Overflow, remove_overflow_file

_LINES_PER_WRITE = 1000

#: A callback that receives a journal's file name, and a line that could not be written to it.
Divert = Callable[[str, str], None]


class Journal:
    """A process's handle on an append-only file of lines, which others on its host may share.

    If a line cannot be written, it and all later lines go to `divert`, or else to an `overflow`
    directory. Writing never returns to the original file, so the lines stay in order. Lines that
    cannot be written anywhere wait in memory. The newline is written before each line, so a
    truncated line never damages the next.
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
        """The open file's descriptor, or None if the user's program has closed or reused it."""
        with suppress(OSError):
            if (opened := self._opened) and os.path.samestat(os.fstat(opened[0]), opened[1]):
                return opened[0]
        return None

    def write(self, line: str) -> None:
        self.waiting.append(line)
        self.flush()

    def flush(self) -> None:
        """Write the queued lines, falling back to `divert` or an overflow directory on failure."""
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
        """Return the lines of all writers so far, including queued lines and overflow files.

        A file that has been deleted is still read if this process has it open.
        """
        with self._lock:
            is_open = self._descriptor is not None and self._writing_to == self.path
            path = Path(f"/proc/self/fd/{self._descriptor}") if is_open else self.path
            return chain(*map(_lines_so_far, [path, *self._overflow_files()]), self.waiting[:])

    def has_lines_elsewhere(self) -> bool:
        """Return whether this process wrote lines to an overflow directory or a deleted file."""
        is_deleted = self._descriptor is not None and not os.access(self.path, os.F_OK)
        return is_deleted or self._writing_to != self.path

    def take_missing(self, of_all_writers: bool) -> list[str]:
        """Close the journal, and return the lines that are missing from its file in the spool.

        The journal forgets these lines, so the caller must store them. They are the lines queued in
        this process. With `of_all_writers` they also include all lines in overflow files or in a
        deleted file, so only one of the processes that share the journal may set it.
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
        """Write the queued lines to the current file, and return whether all were written."""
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
    """Return a lazy iterator over the lines that a file has now, ignoring later additions.

    A file that is missing or unreadable has no lines.
    """
    with suppress(OSError):
        return _read_lines(path, path.stat().st_size)
    return iter(())


def _read_lines(path: Path, unread_bytes: int) -> Iterator[str]:
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            if unread_bytes <= 0:
                break
            text = line[:unread_bytes].decode(errors="surrogateescape").rstrip("\r\n")
            if not text.startswith("[") or text.endswith("]"):  # Skip lines cut by a full disk.
                yield text
            unread_bytes -= len(line)
