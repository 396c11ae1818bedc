"""Where a process continues a file of its spool, if that is full or out of its host's reach.

It uses a hidden folder in one of the places where the result itself would be saved. The assembler
reads those that it sees, so even a job that is killed keeps what is there.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from solvemeter.harness.storage.output import Output

_SUFFIX = ".overflow"


class Overflow:
    """The overflow folders of one run. Once it `is_closed`, this process makes no more of them."""

    def __init__(self, output: Output) -> None:
        places = list(output.refuges)
        with suppress(OSError):
            places.append(tempfile.gettempdir())
        # Of these places, the home folder is the likeliest to be shared by all hosts.
        places.sort(key=lambda place: place != os.environ.get("HOME"))
        name = f".solvemeter-{output.token}{_SUFFIX}"
        self._candidates = [Path(place, name) for place in dict.fromkeys(places)]
        self.is_closed = False

    def places_for(self, name: str) -> Iterator[Path]:
        """Yield each path at which a file of that name may be tried, after making its folder."""
        for folder in self._candidates:
            if self.is_closed:
                return
            with suppress(OSError):
                folder.mkdir(0o700, exist_ok=True)
            if _is_own(folder):
                yield folder / name

    def folders(self) -> list[Path]:
        """Return the folders that the run's processes have made, as far as this host sees them."""
        return list(filter(_is_own, self._candidates))


def is_overflow_file(path: Path) -> bool:
    return path.parent.suffix == _SUFFIX


def remove_overflow_file(path: Path) -> None:
    """Delete a file that has been handed in, with its folder if that is then empty."""
    with suppress(OSError):
        if is_overflow_file(path):
            path.unlink()
            path.parent.rmdir()


def _is_own(folder: Path) -> bool:
    """Return whether this user has made the folder. A temporary folder is open to everyone."""
    with suppress(OSError):
        return folder.lstat().st_uid == os.getuid()
    return False
