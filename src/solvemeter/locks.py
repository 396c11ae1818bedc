"""Locks between processes. The system frees one when its holder dies."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

# The processes of a job that was just killed may need a moment to go.
_PATIENCE_SECONDS = 1.0
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def try_lock(file: IO[Any], operation: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def holding_lock(path: Path, refusal: Exception) -> Iterator[None]:
    """Raises `refusal` if another holds it. The file exists only while it is held."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (file := _locked(path)):
        if time.monotonic() > deadline:
            raise refusal
        time.sleep(0.05)
    with file:
        try:
            yield
        finally:
            with suppress(OSError):
                if _is_named(file, path):
                    path.unlink()


def _locked(path: Path) -> IO[bytes] | None:
    file = path.open("ab")
    try:
        # The holder before may have removed the file since it was opened.
        if try_lock(file) and _is_named(file, path):
            return file
    except OSError as error:
        if error.errno in _NO_LOCKS_HERE:  # As on Lustre that is mounted with noflock.
            return file
    file.close()
    return None


def _is_named(file: IO[bytes], path: Path) -> bool:
    return os.path.samestat(os.fstat(file.fileno()), path.stat())
