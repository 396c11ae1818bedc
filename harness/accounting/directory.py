"""The accounting directory, in which nodes publish their shares and the collector archives them.

docs/reference/formats.md describes its files. Everyone may read them, and only the directory's
owner may write them.
"""

import ctypes
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import msgspec

from solvemeter.errors import InputError
from solvemeter.harness.accounting.shares import Share

#: The environment variable that names the site's accounting directory for `history`.
DIRECTORY_VARIABLE = "SOLVEMETER_ACCOUNTING"
INCOMING, RUNNING_SUFFIX, FINAL_SUFFIX = "incoming", ".running", ".final"
FORMAT_VERSION = 1
#: A node with jobs publishes their shares at least this often. A crash loses no more than that.
LONGEST_PUBLISHING_SECONDS = 60


class _SharesFile(msgspec.Struct):
    format_version: int
    shares: Sequence[Share]


def require_protected(path: Path) -> None:
    """Raise `InputError` unless `path` is a directory that only root and its owner can change.

    That also holds for every directory above it, since whoever can rename one could put a link in
    its place. A directory above it may be writable by all if it is sticky, as /tmp is.
    """
    try:
        owners = {0, path.lstat().st_uid}
        for folder in (path, *path.parents):
            status = folder.lstat()
            is_sticky = folder != path and status.st_mode & stat.S_ISVTX
            if not stat.S_ISDIR(status.st_mode):
                problem = "is a file or a link, not a directory"
            elif status.st_uid not in owners:
                problem = f"belongs to neither root nor the owner of {path}"
            elif status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_sticky:
                problem = "can be written by users other than its owner"
            else:
                continue
            raise InputError(f"{folder} {problem}, so records in {path} would not be safe")
    except OSError as error:
        raise InputError(f"cannot use the directory {path}: {error.strerror}") from None


@contextmanager
def writing_into(directory: Path) -> Iterator[None]:
    """Check the accounting directory, and access files as its owner in this thread and block.

    Root then needs no rights of its own there, which a file system with root squashing denies. A
    process that is not root's keeps its own rights.
    """
    require_protected(directory)
    status, libc = directory.stat(), ctypes.CDLL(None)
    group, user = libc.setfsgid(status.st_gid), libc.setfsuid(status.st_uid)
    try:
        yield
    finally:
        libc.setfsuid(user)
        libc.setfsgid(group)


def publish_final(directory: Path, node: str, shares: Sequence[Share]) -> None:
    """Publish shares that will not change again, in a new file."""
    _write(_final_file(directory, node), shares)


def publish_running(directory: Path, node: str, shares: Sequence[Share]) -> None:
    """Publish the shares so far of a node's running jobs, in place of the previous ones."""
    _write(_running_file(directory, node), shares)


def keep_abandoned(directory: Path, node: str) -> None:
    """Make final what a node's previous service last published, as before a reboot."""
    if (abandoned := _running_file(directory, node)).exists():
        abandoned.rename(_final_file(directory, node))


def incoming_files(directory: Path) -> list[Path]:
    """Return the published files that are not yet archived, with the running ones first.

    A node publishes a job's final share before it drops the running one. Reading in this order
    therefore finds at least one of the two.
    """
    folder = directory / INCOMING
    return [*folder.glob(f"*{RUNNING_SUFFIX}"), *folder.glob(f"*{FINAL_SUFFIX}")]


def read_shares(path: Path) -> Sequence[Share]:
    """Read a published file. Raise `InputError` if it is damaged or of a newer format."""
    try:
        content = msgspec.json.decode(path.read_bytes(), type=_SharesFile)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged: {error}; move it away") from None
    if content.format_version > FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer solvemeter; upgrade this one")
    return content.shares


def _running_file(directory: Path, node: str) -> Path:
    return directory / INCOMING / f"{quote(node, safe='')}{RUNNING_SUFFIX}"


def _final_file(directory: Path, node: str) -> Path:
    return directory / INCOMING / f"{quote(node, safe='')}.{secrets.token_hex(8)}{FINAL_SUFFIX}"


def _write(path: Path, shares: Sequence[Share]) -> None:
    """Write a file of shares so that readers see either all of it or none, even after a crash."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    try:
        with draft.open("wb") as file:
            file.write(msgspec.json.encode(_SharesFile(FORMAT_VERSION, shares)))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
