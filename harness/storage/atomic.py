"""Files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from solvemeter.harness.errors import HarnessError


def require_writable(path: Path, force: bool) -> None:
    """Fail now, not when the work is done."""
    try:
        if path.exists() and not path.is_file():
            raise HarnessError(f"{path} is not a plain file; name a file to write")
        if path.exists() and not force:
            raise HarnessError(f"{path} exists; choose another name, or pass --force to replace it")
        probe = _temporary_beside(path)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise HarnessError(f"cannot write {path}: {error.strerror}") from None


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
