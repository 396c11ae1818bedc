"""How every result reaches its name: claimed before the work, drafted beside it, then renamed."""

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

from msgspec import Struct

from solvemeter.errors import HarnessError, StorageError
from solvemeter.harness.storage.input_files import (
    files_read_through,
    identity_of,
    is_inside,
    is_same_file,
    real_path,
)
from solvemeter.locks import holding_lock

_KEPT_NAME_LENGTH, _LONGEST_SPOOL_STEM_BYTES = 50, 230
SPOOL_HEADER = "header.json"


class Unwritten(OSError):
    """A run's file could not be written. `records` has what it would have said of the run."""

    records: dict[str, Any]


class Kept(Struct, frozen=True):
    """Where finished work is, if anywhere. `problems` say why that is not where it was meant to be.

    A run that is nowhere still has its `records`.
    """

    path: str | None
    problems: tuple[str, ...] = ()
    records: dict[str, Any] | None = None

    def require_in_place(self) -> None:
        if self.problems:
            raise StorageError("; ".join(self.problems))


class Output(Struct, frozen=True):
    """The name of a result. Any process that is given this may write it.

    `token` sets its files apart from other runs'. `refuges` are folders for when its own is full.
    """

    name: str
    target: str
    force: bool
    token: str
    refuges: tuple[str, ...]

    @classmethod
    def of(cls, path: Path, force: bool) -> "Output":
        target, folders = path.resolve(), list[str]()
        for find in (tempfile.gettempdir, Path.home, Path.cwd):
            with suppress(OSError, RuntimeError):
                folders.insert(0, str(find()))
        refuges = (folder for folder in dict.fromkeys(folders) if folder != str(target.parent))
        return cls(str(path), str(target), force, secrets.token_hex(4), tuple(refuges))

    @property
    def draft(self) -> Path:
        return Path(self.target).with_name(f".solvemeter-{self.token}.partial")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """For what can be made again: a draft that takes the name if the block succeeds."""
        try:
            with naming_failure(self.name):
                yield self.draft
                if not self.draft.exists():
                    return
                _flush(self.draft)
        except BaseException:
            _remove(self.draft)
            raise
        self._publish().require_in_place()

    def keep(self, write: Callable[[Path], object]) -> Kept:
        """Write finished work under its name, or else in the first fallback folder with room."""
        if not (failure := _write_whole(self.draft, write)):
            return self._publish()
        problem = _describe_failure(self.name, failure)
        for place in map(self._spare_name_in, self.refuges):
            with suppress(OSError):
                if not _write_whole(draft := place.with_name(self.draft.name), write):
                    return Kept(str(draft.replace(place)), (f"{problem}; it was saved as {place}",))
        problem += f"; nor could it be saved in {' or '.join(self.refuges)}" * bool(self.refuges)
        return Kept(None, (problem,), failure.records if isinstance(failure, Unwritten) else None)

    def _publish(self) -> Kept:
        """Give the draft its name, or one beside it if another file has taken that."""
        target, shown, problems = Path(self.target), self.name, list[str]()
        if os.path.lexists(target) and not self.force:
            shown = str(target := self._spare_name_in(str(target.parent)))
            problems += [f"{self.name} appeared meanwhile, and stays; this was saved as {shown}"]
        try:
            self.draft.replace(target)
        except OSError as error:
            problem = _describe_failure(self.name, error)
            if not self.draft.exists():
                return Kept(None, (problem,))
            return Kept(str(self.draft), (f"{problem}; it was saved as {self.draft}",))
        return Kept(shown, tuple(problems))

    def release(self) -> None:
        """For a process that ends the job, since the claimant may get no chance to."""
        _remove(lock_of(Path(self.target)))

    def _spare_name_in(self, folder: str) -> Path:
        path = Path(self.name)
        return Path(folder, f"{path.stem[:_KEPT_NAME_LENGTH]}-{self.token}{path.suffix[:10]}")


@contextmanager
def claiming(
    path: Path, force: bool, least_bytes: int = 1, force_spelling: str = "--force"
) -> Iterator[Output]:
    """Fail now, not when the work is done. Within the block, no other run can claim the name."""
    with ExitStack() as stack:
        try:
            require_free(path, force, force_spelling)
            busy = HarnessError(f"another run is writing {path}; choose another name")
            stack.enter_context(holding_lock(lock_of(path), busy))
            require_free(path, force, force_spelling)
            output = Output.of(path, force)
            _require_room(output.draft, least_bytes)
        except OSError as error:
            raise HarnessError(_describe_failure(path, error)) from None
        yield output


@contextmanager
def creating(paths: Sequence[Path], force: bool) -> Iterator[list[Path]]:
    """Claims files that belong together, and gives their drafts. All appear, or none does."""
    with ExitStack() as stack:
        outputs = [stack.enter_context(claiming(path, force)) for path in paths]
        # The first is entered last, so that it is the one that a failure names.
        yield [stack.enter_context(output.writing()) for output in reversed(outputs)][::-1]


@contextmanager
def naming_failure(path: Path | str) -> Iterator[None]:
    """The system does not say which file a failed write was to."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(_describe_failure(path, error)) from None


@contextmanager
def through_memory(path: Path) -> Iterator[BytesIO]:
    """For a library that hides the cause of a failed write, as NumPy and Parquet's and PDF's do."""
    yield (content := BytesIO())
    path.write_bytes(content.getbuffer())


def lock_of(path: Path) -> Path:
    target = path.resolve()
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    return target.with_name(f".solvemeter-{digest}.lock")


def spool_of(path: Path, token: str) -> Path:
    """Return the folder in which a run records until it writes `path`."""
    target = path.resolve()
    name = os.fsencode(target.name)
    if len(name) > _LONGEST_SPOOL_STEM_BYTES:
        name = hashlib.sha256(name).hexdigest().encode()
    return target.with_name(f"{os.fsdecode(name)}.spool-{token}")


def spools_of(path: Path) -> list[Path]:
    """Return the spools of the runs that were to write `path`, or are still to."""
    with suppress(OSError, ValueError, RuntimeError):
        start = spool_of(path, "")
        return sorted(start.parent.glob(glob.escape(start.name) + "[0-9a-f]" * 8))
    return []


def spools_in(folder: Path) -> Iterator[Path]:
    """Yield the spools that lie in a folder, whatever file they are for."""
    return (header.parent for header in folder.glob(f"*.spool-*/{SPOOL_HEADER}"))


def file_version(path: Path) -> tuple[int, int] | None:
    """Return what tells a file from an earlier one of its name. Renaming does not change it."""
    with suppress(OSError):
        return path.stat().st_ino, path.stat().st_mtime_ns
    return None


def require_free(path: Path, force: bool, force_spelling: str = "--force") -> None:
    if path.exists() and not path.is_file():
        raise HarnessError(f"{path} is not a plain file; name a file to write")
    if path.exists() and not force:
        remedy = f"choose another name, or pass {force_spelling} to replace it"
        raise HarnessError(f"{path} exists; {remedy}")


def require_not_input(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that would replace one of the inputs, under any name.

    `inputs` may include the command's other outputs. A folder among them stands for the files that
    it holds now, so a new file may be written there. An HDF5 file stands for those it links to too.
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
        raise HarnessError(f"cannot make the folder {path}: {error.strerror}") from None


def _require_room(probe: Path, least_bytes: int) -> None:
    """By writing, since a quota does not show in the free space. Zeros might take no room."""
    try:
        probe.write_bytes(os.urandom(least_bytes))
    finally:
        _remove(probe)


def _write_whole(draft: Path, write: Callable[[Path], object]) -> OSError | None:
    """Write a draft and flush it. If that fails, remove it and return the error."""
    try:
        write(draft)
        _flush(draft)
    except BaseException as error:
        _remove(draft)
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
    cause = error.strerror or str(error).partition(" (os error")[0]  # As Polars words it.
    return f"cannot write {path}: {cause}"
