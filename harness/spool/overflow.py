"""Overflow directories, in which a process records if its spool is full or out of reach.

An overflow directory is hidden, and lies in one of the output's fallback directories. The assembler
reads those that it can see, so their content survives even if the job is killed.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from solvemeter.harness.storage.output import Output

_SUFFIX = ".overflow"


class Overflow:
    """The directories in which one run's processes record when they cannot write to its spool.

    Once `is_closed` is set, this process creates no more of them.
    """

    def __init__(self, output: Output) -> None:
        places = list(output.fallback_folders)
        with suppress(OSError):
            places.append(tempfile.gettempdir())
        # The home directory comes first, since it is the likeliest to be shared by all hosts.
        places.sort(key=lambda place: place != os.environ.get("HOME"))
        name = f".solvemeter-{output.token}{_SUFFIX}"
        self._candidates = [Path(place, name) for place in dict.fromkeys(places)]
        self.is_closed = False

    def places_for(self, name: str) -> Iterator[Path]:
        """Yield a path for the file `name` in each overflow directory, creating the directory.

        A directory that cannot be created, or that another user owns, is skipped. Nothing is
        yielded once `is_closed` is set.
        """
        for folder in self._candidates:
            if self.is_closed:
                return
            with suppress(OSError):
                folder.mkdir(0o700, exist_ok=True)
            if _is_own(folder):
                yield folder / name

    def folders(self) -> list[Path]:
        """Return the run's overflow directories that this host can see and that this user owns."""
        return list(filter(_is_own, self._candidates))


def is_overflow_file(path: Path) -> bool:
    return path.parent.suffix == _SUFFIX


def remove_overflow_file(path: Path) -> None:
    """Delete a file if it is in an overflow directory, and the directory too if then empty."""
    with suppress(OSError):
        if is_overflow_file(path):
            path.unlink()
            path.parent.rmdir()


def _is_own(folder: Path) -> bool:
    """Return whether this user owns the directory, since anyone can create one in /tmp."""
    with suppress(OSError):
        return folder.lstat().st_uid == os.getuid()
    return False
