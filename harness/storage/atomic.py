"""Files that appear whole or not at all."""

import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from solvemeter.errors import HarnessError


def require_writable(path: Path, force: bool, force_spelling: str = "--force") -> None:
    """Fail now, not when the work is done."""
    try:
        if path.exists() and not path.is_file():
            raise HarnessError(f"{path} is not a plain file; name a file to write")
        if path.exists() and not force:
            remedy = f"choose another name, or pass {force_spelling} to replace it"
            raise HarnessError(f"{path} exists; {remedy}")
        probe = _temporary_beside(path)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise HarnessError(f"cannot write {path}: {error.strerror}") from None


def require_output(output: Path, force: bool, inputs: Iterable[Path]) -> None:
    require_not_input(output, inputs)
    require_writable(output, force)


def require_not_input(output: Path, inputs: Iterable[Path]) -> None:
    if output.resolve() in map(Path.resolve, inputs):
        raise HarnessError(f"{output} is named twice: it is also an input, or another output")


def try_lock(file: IO[str], operation: int = fcntl.LOCK_EX) -> bool:
    """The system frees the lock when its holder dies."""
    try:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HarnessError(f"cannot make the folder {path}: {error.strerror}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which becomes `path` if the block succeeds."""
    temporary = _temporary_beside(path)
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path.resolve())
    finally:
        temporary.unlink(missing_ok=True)


def _temporary_beside(path: Path) -> Path:
    return path.resolve().with_name(f".solvemeter-{secrets.token_hex(6)}.partial")
