"""Writing output files safely, so that a file appears complete or not at all.

An output's name is reserved with a lock before the work begins. The content is written to a
temporary file in the same directory, which is then renamed. See docs/reference/output-files.md.
"""

import glob
import hashlib
import os
import secrets
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from solvemeter.errors import HarnessError, StorageError
from solvemeter.harness.storage.input_files import (
    files_read_through,
    identity_of,
    is_inside,
    is_same_file,
    real_path,
)
from solvemeter.locks import holding_lock

_LONGEST_UNIQUE_STEM, _LONGEST_SPOOL_STEM_BYTES = 50, 230
SPOOL_HEADER = "header.json"


class RunNotWritten(OSError):
    """The error that a run's file could not be written.

    `records` has the run's configuration, provenance and result, so they can still be printed.
    """

    records: dict[str, Any]


class SavedResult(Struct, frozen=True):
    """The outcome of saving a result: where its file is, and what went wrong.

    `path` is None if no file was written. `problems` are messages that say why the file is not
    under its intended name. `records` has the configuration, provenance and result of a run that
    could not be saved anywhere.
    """

    path: str | None
    problems: tuple[str, ...] = ()
    records: dict[str, Any] | None = None

    def require_in_place(self) -> None:
        """Raise `StorageError` if the result could not be saved under its intended name."""
        if self.problems:
            raise StorageError("; ".join(self.problems))


class Output(Struct, frozen=True):
    """The destination of a result, which can be sent to whichever process is to write it.

    `name` is the path as the user gave it, and `target` is that path resolved. `force` allows an
    existing file to be replaced. The random `token` distinguishes this run's temporary files from
    other runs'. `fallback_folders` are tried if the target's directory cannot be written.
    """

    name: str
    target: str
    force: bool
    token: str
    fallback_folders: tuple[str, ...] = field(name="refuges")  # Its key in a spool's header.

    @classmethod
    def of(cls, path: Path, force: bool) -> "Output":
        """Return the output for `path`, with a new token, without reserving its name.

        The fallback directories are the working, home and temporary directories, in that order.
        """
        target, folders = path.resolve(), list[str]()
        for find in (tempfile.gettempdir, Path.home, Path.cwd):
            with suppress(OSError, RuntimeError):
                folders.insert(0, str(find()))
        fallbacks = (folder for folder in dict.fromkeys(folders) if folder != str(target.parent))
        return cls(str(path), str(target), force, secrets.token_hex(4), tuple(fallbacks))

    @property
    def temporary(self) -> Path:
        """The hidden temporary file that is written first, and then renamed to the target."""
        return Path(self.target).with_name(f".solvemeter-{self.token}.partial")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a temporary path to write, and rename it to the target if the block succeeds.

        No fallback directory is tried, so use this for a file that can be made again. A failure
        raises `StorageError`. If the block creates no file, the target is left as it is.
        """
        try:
            with naming_failure(self.name):
                yield self.temporary
                if not self.temporary.exists():
                    return
                _flush(self.temporary)
        except BaseException:
            _remove(self.temporary)
            raise
        self._publish().require_in_place()

    def save(self, write: Callable[[Path], object]) -> SavedResult:
        """Save a result by calling `write` with a temporary path, and return where it ended up.

        If the target's directory cannot be written, each fallback directory is tried in turn.
        Without `force`, a file that has appeared at the target is kept, and the result gets a
        unique name beside it. An I/O error is not raised, but reported in the return value.
        """
        if not (failure := _try_writing(self.temporary, write)):
            return self._publish()
        problem = _describe_failure(self.name, failure)
        for place in map(self._unique_name_in, self.fallback_folders):
            with suppress(OSError):
                if not _try_writing(temporary := place.with_name(self.temporary.name), write):
                    temporary.replace(place)
                    return SavedResult(str(place), (f"{problem}; it was saved as {place}",))
        if self.fallback_folders:
            problem += f"; nor could it be saved in {' or '.join(self.fallback_folders)}"
        return SavedResult(
            None, (problem,), failure.records if isinstance(failure, RunNotWritten) else None
        )

    def _publish(self) -> SavedResult:
        """Rename the temporary file to the target, or to a unique name if the target is taken.

        With `force`, an existing target is replaced. A failure is reported in the return value.
        """
        target, shown, problems = Path(self.target), self.name, list[str]()
        if os.path.lexists(target) and not self.force:
            shown = str(target := self._unique_name_in(str(target.parent)))
            problems += [f"{self.name} appeared during the run, so the result was saved as {shown}"]
        try:
            self.temporary.replace(target)
        except OSError as error:
            problem = _describe_failure(self.name, error)
            if not self.temporary.exists():
                return SavedResult(None, (problem,))
            return SavedResult(
                str(self.temporary), (f"{problem}; it was saved as {self.temporary}",)
            )
        return SavedResult(shown, tuple(problems))

    def release(self) -> None:
        """Delete the lock file that reserves the output's name.

        A process that is about to end the job calls this, since the lock's holder may be killed
        before it can delete the file.
        """
        _remove(lock_of(Path(self.target)))

    def _unique_name_in(self, folder: str) -> Path:
        path = Path(self.name)
        return Path(folder, f"{path.stem[:_LONGEST_UNIQUE_STEM]}-{self.token}{path.suffix[:10]}")


@contextmanager
def reserving(
    path: Path, force: bool, min_bytes: int = 1, force_option: str = "--force"
) -> Iterator[Output]:
    """Reserve an output's name within the block, so that no other run can write that file.

    Raise `HarnessError` before any work is done if the file exists without `force`, if another run
    has reserved it, or if `min_bytes` cannot be written there. `force_option` is how the message
    tells the user to allow replacing.
    """
    with ExitStack() as stack:
        try:
            require_free(path, force, force_option)
            busy = HarnessError(f"another run is writing {path}; choose another name")
            stack.enter_context(holding_lock(lock_of(path), busy))
            require_free(path, force, force_option)
            output = Output.of(path, force)
            _require_space(output.temporary, min_bytes)
        except OSError as error:
            raise HarnessError(_describe_failure(path, error)) from None
        yield output


@contextmanager
def creating(paths: Sequence[Path], force: bool) -> Iterator[list[Path]]:
    """Reserve several output files, and yield a temporary path to write for each.

    The files get their names when the block succeeds. If it raises, none of them appears.
    """
    with ExitStack() as stack:
        outputs = [stack.enter_context(reserving(path, force)) for path in paths]
        # The first output is entered last, so that an error message names it.
        yield [stack.enter_context(output.writing()) for output in reversed(outputs)][::-1]


@contextmanager
def naming_failure(path: Path | str) -> Iterator[None]:
    """Turn an `OSError` within the block into a `StorageError` that names `path`.

    The operating system's error for a failed write does not name the file.
    """
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(_describe_failure(path, error)) from None


@contextmanager
def through_memory(path: Path) -> Iterator[BytesIO]:
    """Yield an in-memory buffer, and write its content to `path` if the block succeeds.

    Use this with a library that hides the cause of a failed write, as the writers of NumPy, Parquet
    and PDF files do.
    """
    yield (content := BytesIO())
    path.write_bytes(content.getbuffer())


def lock_of(path: Path) -> Path:
    """Return the path of the hidden lock file that reserves the output `path`."""
    target = path.resolve()
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    return target.with_name(f".solvemeter-{digest}.lock")


def spool_of(path: Path, token: str) -> Path:
    """Return the path of the spool directory for the run with this output path and token."""
    target = path.resolve()
    name = os.fsencode(target.name)
    if len(name) > _LONGEST_SPOOL_STEM_BYTES:
        name = hashlib.sha256(name).hexdigest().encode()
    return target.with_name(f"{os.fsdecode(name)}.spool-{token}")


def spools_of(path: Path) -> list[Path]:
    """Return the spool directories of all runs, alive or killed, whose output file is `path`."""
    with suppress(OSError, ValueError, RuntimeError):
        start = spool_of(path, "")
        return sorted(start.parent.glob(glob.escape(start.name) + "[0-9a-f]" * 8))
    return []


def spools_in(folder: Path) -> Iterator[Path]:
    """Yield the spool directories in a directory, whatever output they belong to."""
    return (header.parent for header in folder.glob(f"*.spool-*/{SPOOL_HEADER}"))


def file_version(path: Path) -> tuple[int, int] | None:
    """Return a file's inode and modification time, or None if there is no such file.

    The pair distinguishes the file from an earlier one of the same name, and survives renaming.
    """
    with suppress(OSError):
        return path.stat().st_ino, path.stat().st_mtime_ns
    return None


def require_free(path: Path, force: bool, force_option: str = "--force") -> None:
    """Raise `HarnessError` if `path` exists, unless it is a plain file and `force` is set."""
    if path.exists() and not path.is_file():
        raise HarnessError(f"{path} is not a plain file; name a file to write")
    if path.exists() and not force:
        remedy = f"choose another name, or pass {force_option} to replace it"
        raise HarnessError(f"{path} exists; {remedy}")


def require_not_input(output: Path, inputs: Iterable[Path]) -> None:
    """Raise `HarnessError` if writing `output` would replace one of the inputs, under any name.

    `inputs` may include the command's other outputs. A directory among them protects the files that
    it holds now, so a new file may be written there. An HDF5 file also protects the files that it
    links to.
    """
    inputs = list(inputs)
    if any(is_same_file(output, path) for path in inputs):
        raise HarnessError(f"{output} is named twice: it is also an input, or another output")
    if not os.path.isfile(real_path(output)):  # noqa: PTH113, as Path.is_file may raise.
        return
    identity = identity_of(output)
    for path in inputs:
        if is_inside(output, path) or identity in map(identity_of, files_read_through(path)):
            raise HarnessError(f"{output} is part of the input {path}; choose another name")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HarnessError(f"cannot create the directory {path}: {error.strerror}") from None


def _require_space(probe: Path, min_bytes: int) -> None:
    """Raise `OSError` unless a file of that many bytes can be written at `probe`.

    The file is really written, and then removed, since a quota does not show in the free space. Its
    content is random, since zeros might take no space.
    """
    try:
        probe.write_bytes(os.urandom(min_bytes))
    finally:
        _remove(probe)


def _try_writing(temporary: Path, write: Callable[[Path], object]) -> OSError | None:
    """Write a temporary file and flush it. If that fails, remove it and return the error."""
    try:
        write(temporary)
        _flush(temporary)
    except BaseException as error:
        _remove(temporary)
        if not isinstance(error, OSError):
            raise
        return error
    return None


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _describe_failure(path: Path | str, error: OSError) -> str:
    cause = error.strerror or str(error).partition(" (os error")[0]  # Polars sets no strerror.
    return f"cannot write {path}: {cause}"
