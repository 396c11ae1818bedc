"""Checkpoints on disk, from which a solve resumes after its whole job was killed.

docs/reference/formats.md describes the format.
"""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Reals
from solvemeter.locks import holding_lock
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import strips
from solvemeter.solvers.distribution.plan import Checkpointing, Plan
from solvemeter.solvers.distribution.shapes import Shape
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.systems.base import System

FORMAT_VERSION = 4
_CHECKPOINTS_KEPT = 2
_MANIFEST = "manifest.json"
_STATE_FILE = "ledger.bin"
#: The subdirectory for the checkpoints of a mixed solve's fallback.
_FALLBACK = "double"
_LOCK = ".lock"


def checkpoints_in(directory: Path) -> list[Path]:
    """Return the paths of the completed checkpoints in a directory, newest first."""
    return sorted(directory.glob("step-" + "[0-9]" * 9), reverse=True)


def every_checkpoint_in(directory: Path) -> list[Path]:
    """Return a directory's completed checkpoints, including those of a mixed solve's fallback."""
    return checkpoints_in(directory) + checkpoints_in(directory / _FALLBACK)


@contextmanager
def locking_checkpoints(directory: str | Path | None) -> Iterator[None]:
    """Create and lock a checkpoint directory, or raise `InputError` if another solve is using it.

    Two solves would delete each other's files. One process of a solve holds the lock, and the
    others pass None, which does nothing.
    """
    with ExitStack() as lock:
        if directory is not None:
            busy = InputError(f"another run is using {directory}; give each its own directory")
            try:
                Path(directory).mkdir(parents=True, exist_ok=True)
                lock.enter_context(holding_lock(Path(directory, _LOCK), busy))
            except OSError as error:
                raise InputError(f"cannot write in {directory}: {error.strerror}") from None
        yield


def saved_shape(checkpointing: Checkpointing | None) -> Shape | None:
    """Return the grid and block size of the checkpoints that a solve will find, if it keeps any.

    They resume only with that shape, whatever the default of this release is.
    """
    if not checkpointing or checkpointing.directory is None:
        return None
    if checkpointing.force and not checkpointing.resume:
        return None
    for path in every_checkpoint_in(Path(checkpointing.directory)):
        if (manifest := _read_manifest(path)) and manifest["format_version"] <= FORMAT_VERSION:
            problem = manifest["checkpoint"]["problem"]
            rows, columns = map(int, problem["grid"].split("x"))
            return Shape((rows, columns), problem["block"])
    return None


def has_fallback(plan: Plan, grid: Grid) -> bool:
    """Return whether a mixed-precision solve has checkpoints from starting over in double.

    Collective.
    """
    directory = Path(plan.checkpointing.directory or "") / _FALLBACK
    return bool(grid.comm.bcast(None if grid.comm.rank else checkpoints_in(directory)))


class Content(Protocol):
    """The part of a solver's state that a checkpoint on disk holds."""

    def progress(self) -> dict[str, Any]:
        """Return the numbers for the manifest, of which `step` counts the finished steps."""

    def adopt(self, progress: dict[str, Any], version: int) -> None:
        """Take over the progress of a checkpoint in this format version, before it is read."""

    def shared_blocks(self, version: int) -> list[NDArray[Any]]:
        """Return views of the arrays that are the same on every rank, each with two dimensions."""

    def own_blocks(self) -> list[Reals]:
        """Return views of this rank's own arrays, each with two dimensions."""


class DiskCheckpoints:
    """The writer and reader of one solve's checkpoints on disk.

    Each compute rank writes its own file. Rank 0 then adds the manifest, and renames the directory
    to complete the checkpoint. A `fingerprint` is the text that identifies the system.
    """

    def __init__(self, plan: Plan, content: Content, is_fallback: bool = False) -> None:
        self._plan, self._content = plan, content
        self._directory = Path(plan.checkpointing.directory or "")
        if is_fallback:
            self._directory /= _FALLBACK

    def open(
        self, system: System, fingerprint: str, grid: Grid, observer: Observer, resumes: bool
    ) -> bool:
        """Check the existing checkpoints, and with `resumes` load the newest intact one.

        Returns whether one was loaded. If not, a damaged checkpoint may have overwritten some of
        the content. Raises `InputError` if a checkpoint belongs to another problem, unless the plan
        has `force` and the solve does not resume. Collective.
        """
        comm, options = grid.comm, self._plan.checkpointing
        if options.force and not resumes:
            return False
        found = comm.bcast(
            collectively(comm, lambda: None if comm.rank else self._manifests(system, fingerprint))
        )
        for path, manifest in found.items() if resumes else ():
            if manifest and comm.allreduce(not self._read(path, manifest, grid)) == 0:
                return True
            observer.note(f"the checkpoint {path} is damaged, and was skipped")
        if resumes and options.resume:
            observer.note(
                f"an attempt found no usable checkpoint in {self._directory}, and began at step 0"
            )
        return False

    def clear(self, grid: Grid) -> None:
        """Delete all completed checkpoints, including those of a mixed solve's fallback.

        Only rank 0 deletes, and the other ranks do not wait for it.
        """
        for directory in (self._directory / _FALLBACK, self._directory):
            for path in checkpoints_in(directory) if grid.comm.rank == 0 else ():
                shutil.rmtree(path)

    def write(self, fingerprint: str, grid: Grid, halfway: Callable[[], None]) -> str | None:
        """Write a checkpoint of the content, and return None or the reason why that failed.

        On success, only this checkpoint and the one before it are kept. A failure leaves the
        earlier checkpoints as they are. `halfway` is called once this rank has written its file.
        Collective.
        """
        comm, partial = grid.comm, self._directory / "step-partial"
        outcome: int | OSError | None = None
        try:
            if not grid.is_spare:
                partial.mkdir(parents=True, exist_ok=True)
                outcome = _write(partial / _rank_file(comm.rank), self._content.own_blocks())
        except OSError as error:
            outcome = error
        halfway()
        failure = None
        if outcomes := comm.gather(outcome):
            try:
                if errors := [each for each in outcomes if isinstance(each, OSError)]:
                    raise errors[0]
                self._complete(partial, fingerprint, outcomes)
            except OSError as error:
                shutil.rmtree(partial, ignore_errors=True)
                failure = f"cannot write in {self._directory}: {error.strerror}"
        return comm.bcast(failure)

    def _complete(self, partial: Path, fingerprint: str, checksums: list[int]) -> None:
        """Add the state and the manifest to a partial checkpoint, rename it, and prune old ones.

        `checksums` has the CRC-32 of each rank's file. Any existing checkpoint of this step or a
        later one is deleted first.
        """
        progress, shared = self._content.progress(), self._content.shared_blocks(FORMAT_VERSION)
        final = self._directory / f"step-{progress['step']:09d}"
        body = {
            "problem": _describe_problem(self._plan, fingerprint),
            **progress,
            "ledger_crc32": _write(partial / _STATE_FILE, shared),
            "rank_crc32": checksums[: self._plan.compute_ranks],
        }
        manifest = {"format_version": FORMAT_VERSION, "crc32": _checksum(body), "checkpoint": body}
        _write(partial / _MANIFEST, [np.frombuffer(json.dumps(manifest).encode(), np.uint8)[None]])
        # A checkpoint at this step or later is damaged, or was written before a rollback.
        earlier = [path for path in checkpoints_in(self._directory) if path < final]
        for path in set(checkpoints_in(self._directory)) - set(earlier):
            shutil.rmtree(path)
        partial.rename(final)
        _flush_directory(final)
        _flush_directory(self._directory)
        for path in earlier[_CHECKPOINTS_KEPT - 1 :]:
            shutil.rmtree(path)

    def _manifests(self, system: System, fingerprint: str) -> dict[Path, dict[str, Any] | None]:
        """Return each checkpoint's manifest, newest first, with None for a damaged manifest.

        Raises `InputError` if a checkpoint belongs to another problem.
        """
        found = {path: _read_manifest(path) for path in checkpoints_in(self._directory)}
        for path, manifest in found.items():
            if manifest:
                # Format version 1 stores `identity()`, which one rank computes alone.
                known_as = system.identity() if manifest["format_version"] == 1 else fingerprint
                _require_match(path, manifest, _describe_problem(self._plan, known_as))
        return found

    def _read(self, path: Path, manifest: dict[str, Any], grid: Grid) -> bool:
        """Load this rank's part of a checkpoint, and return whether its checksums match.

        The content may be overwritten even if they do not.
        """
        saved, version, rank = manifest["checkpoint"], manifest["format_version"], grid.comm.rank
        self._content.adopt(saved, version)
        shared, own = self._content.shared_blocks(version), self._content.own_blocks()
        return _read(path / _STATE_FILE, shared) == saved["ledger_crc32"] and (
            grid.is_spare or _read(path / _rank_file(rank), own) == saved["rank_crc32"][rank]
        )


def _describe_problem(plan: Plan, system: str) -> dict[str, Any]:
    facts, names = plan.facts(), ("size", "nrhs", "precision", "grid", "block")
    shape = {name: facts.get(name) for name in names}
    return {"solver": plan.workload.name, **shape, "system": system}


def _require_match(path: Path, manifest: dict[str, Any], problem: dict[str, Any]) -> None:
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(f"the checkpoint {path} is from a newer solvemeter; upgrade to use it")
    saved = manifest["checkpoint"]["problem"]
    for key, value in problem.items():
        if saved[key] != value:
            raise InputError(
                f"the checkpoint {path} is from another problem: its {key} is {saved[key]}, "
                f"not {value}; repeat the options of that run, or use another checkpoint directory"
            )


def _rank_file(rank: int) -> str:
    return f"rank-{rank:06d}.bin"


def _checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def _read_manifest(path: Path) -> dict[str, Any] | None:
    try:
        manifest: dict[str, Any] = json.loads((path / _MANIFEST).read_bytes())
        is_newer = manifest["format_version"] > FORMAT_VERSION
        return (
            manifest if is_newer or manifest["crc32"] == _checksum(manifest["checkpoint"]) else None
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _in_strips(blocks: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    return (block[strip] for block in blocks if block.size for strip in strips(*block.shape))


def _write(path: Path, blocks: Iterable[NDArray[Any]]) -> int:
    """Write the blocks to a file in little-endian order, sync it, and return its CRC-32."""
    checksum = 0
    with path.open("wb") as file:
        for strip in _in_strips(blocks):
            data = np.ascontiguousarray(strip, strip.dtype.newbyteorder("<")).data
            checksum = zlib.crc32(data, checksum)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return checksum


def _read(path: Path, blocks: Iterable[NDArray[Any]]) -> int | None:
    """Fill the blocks from a file and return its CRC-32.

    Returns None if the file cannot be read or has the wrong length.
    """
    checksum = 0
    try:
        with path.open("rb") as file:
            for strip in _in_strips(blocks):
                data = file.read(strip.nbytes)
                if len(data) < strip.nbytes:
                    return None
                checksum = zlib.crc32(data, checksum)
                strip[:] = np.frombuffer(data, strip.dtype.newbyteorder("<")).reshape(strip.shape)
            return None if file.read(1) else checksum
    except OSError:
        return None


def _flush_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
