"""Where a rank that is being ended leaves the lines that it could not write to its spool.

The spool's disk may be full, or out of its host's reach, and it is too late to send them by MPI. So
they go into a hidden folder in one of the places where the result itself would be saved.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from solvemeter.harness.spool.journal import Journal
from solvemeter.harness.storage.output import Output


def spill(journal: Journal, output: Output) -> None:
    """Move a journal's waiting lines to the first of the fallback folders that takes them."""
    lines = journal.take_waiting()
    for folder in _candidates(output):
        if not lines:
            return
        with suppress(OSError):
            folder.mkdir(0o700, exist_ok=True)
            if _is_own(folder):
                overflow = Journal(folder / journal.path.name)
                overflow.waiting = lines  # It takes from this list the lines that it has written.
                overflow.close()
    journal.waiting[:0] = lines


def overflow_folders(output: Output) -> list[Path]:
    """Return the folders into which a run's ranks have spilled, as far as this host sees them."""
    return list(filter(_is_own, _candidates(output)))


def _candidates(output: Output) -> Iterator[Path]:
    return (Path(place, f".solvemeter-{output.token}.overflow") for place in output.refuges)


def _is_own(folder: Path) -> bool:
    """Return whether this user has made the folder. A temporary folder is open to everyone."""
    with suppress(OSError):
        return folder.lstat().st_uid == os.getuid()
    return False
