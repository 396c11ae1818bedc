"""A folder for what a run has measured so far, which outlives the processes that measured it."""

import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.spool.journal import SampleFile

Progress = TypeVar("Progress")


@dataclass(frozen=True)
class Logbook:
    """It has each node's samples, and the run's progress. Nothing depends on its being written."""

    folder: str

    @classmethod
    def within(cls, parent: Path | None = None) -> "Logbook":
        """A new one. By default it lies among each node's temporary files."""
        name = f".solvemeter-{secrets.token_hex(8)}"
        return cls(str(Path(parent or tempfile.gettempdir(), name).absolute()))

    def made_here(self) -> "Logbook":
        """A node that does not see the others' files keeps its own."""
        with suppress(OSError):
            Path(self.folder).mkdir(0o700, exist_ok=True)
            return self
        own = Path(tempfile.gettempdir(), Path(self.folder).name)
        with suppress(OSError):
            own.mkdir(0o700, exist_ok=True)
        return Logbook(str(own))

    def sample_file(self, node: str) -> SampleFile:
        return SampleFile(self._samples_path(node))

    def samples(self, node: str) -> NodeSamples:
        return NodeSamples(self.sample_file(node).lines())

    def save_progress(self, progress: object) -> None:
        with suppress(OSError):
            temporary = Path(self.folder, secrets.token_hex(8))
            temporary.write_bytes(msgspec.json.encode(progress))
            temporary.replace(Path(self.folder, "progress.json"))

    def load_progress(self, kind: type[Progress]) -> Progress | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(Path(self.folder, "progress.json").read_bytes(), type=kind)
        return None

    def discard_samples(self, node: str) -> None:
        """And the folder, if nothing else is in it."""
        with suppress(OSError):
            self._samples_path(node).unlink()
            Path(self.folder).rmdir()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _samples_path(self, node: str) -> Path:
        return Path(self.folder, f"{node.replace(os.sep, '_')}.samples")
