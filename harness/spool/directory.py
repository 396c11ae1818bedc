"""The directory of a run's spool, and one process's access to the files in it.

Each host appends to files of its own, so a job makes three files for each node however many ranks
it has, and no two hosts write into one file.
"""

import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from solvemeter import locks
from solvemeter.errors import HarnessError
from solvemeter.harness import machine
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.spool.events import AnyEvent, Described, Event, Origin, parse_event
from solvemeter.harness.spool.journal import Divert, Journal
from solvemeter.harness.spool.overflow import Overflow
from solvemeter.harness.storage.output import SPOOL_HEADER, Output, spool_of, spools_of
from solvemeter.harness.storage.run_file import kind_of

FORMAT_VERSION = 1
#: The suffixes of a node's three files.
EVENTS, SAMPLES, BURSTS = ".events", ".samples", ".bursts"
#: Writer names for journals. The owner is the process that created the spool. A guest is a solve or
#: a session that runs as the command of `measure`, and shares its spool. Other ranks write under
#: the name of their node.
OWNER, GUEST = "_owner", "_guest"
#: The prefix of the environment variable that marks a measured command's processes, and holds the
#: path of its spool. Open MPI forwards every variable that starts with OMPI_ to all of its ranks.
JOB_VARIABLE = "OMPI_SOLVEMETER_JOB_"
_ASSEMBLING, _BORROWER = "assembling", ".borrower"
# Lines that are not urgent are collected for this long, and then written together.
_BATCHING_SECONDS = 0.05
#: After this time, every living process has written the lines that it had queued.
SETTLING_SECONDS = 0.07
# The owner writes the samples of every node's agent, but may have only about 1,000 files open.
_MAX_OPEN_JOURNALS = 200


class Header(Struct, frozen=True):
    """The facts that are fixed when a spool is created, as stored in its header.json.

    The job's clock starts when the monotonic clock of `node` reads `origin_ns`, and the time of day
    is `origin_unix_ns`. `owner` names the process that created the spool. If `ranks_parent` is set,
    the ranks of a trace write below that directory instead of into the spool.
    """

    format_version: int
    output: Output
    owner: str
    node: str
    origin_ns: int
    origin_unix_ns: int
    ranks_parent: str | None = None

    @classmethod
    def starting_now(cls, output: Output, ranks_parent: str | None = None) -> "Header":
        """Return the header of a new spool that this process owns, with the job's clock at 0.

        `ranks_parent` is a directory below which a trace's ranks write, instead of into the spool.
        """
        owner = locks.name_of_this_process(), machine.node_name()
        clocks = time.monotonic_ns(), time.time_ns()
        return cls(FORMAT_VERSION, output, *owner, *clocks, ranks_parent)


class Spool:
    """A process's handle on a spool, the directory in which a run records its measurements.

    `writer` names the journal that takes this process's events. `divert` receives the lines that
    cannot be written there; without it, they go to an overflow directory.
    """

    def __init__(
        self,
        header: Header,
        writer: str = OWNER,
        folder: Path | None = None,
        divert: Divert | None = None,
    ) -> None:
        self.header, self.overflow, self._divert = header, Overflow(header.output), divert
        self.folder = folder or spool_of(Path(header.output.target), header.output.token)
        self.header_path = self.folder / SPOOL_HEADER
        self.ranks_folder = Path(header.ranks_parent or self.folder.parent, self.folder.name)
        self.journals: dict[str, Journal] = {}
        self._events = self.journal(writer, EVENTS)
        self._has_lines, self._is_closed = threading.Event(), False
        #: Whether this process keeps touching the header, to show that the run is alive.
        self.gives_heartbeat = writer == OWNER
        #: Whether an enclosing `measure` owns the spool, and will write the output file.
        self.is_guest = writer == GUEST
        #: The best known reading of this node's monotonic clock at the job's time zero.
        self.origin_ns = header.origin_ns

    @classmethod
    def of_rank(cls, header: Header, is_guest: bool, divert: Divert | None = None) -> "Spool":
        """Return a handle on a spool that another process created, for use by a rank.

        The rank writes to its node's journal. `is_guest` says that an enclosing `measure` owns the
        spool. `divert` is called with a journal's file name and each line that cannot be written.
        """
        spool = cls(header, machine.node_name(), divert=divert)
        spool.is_guest = is_guest
        return spool

    def create(self) -> None:
        """Create the spool's directories and write its header."""
        self.folder.mkdir(0o700)
        self.ranks_folder.mkdir(0o700, exist_ok=True)
        self.header_path.write_text(json.dumps(msgspec.to_builtins(self.header)))

    @classmethod
    def read(cls, folder: Path, writer: str = OWNER) -> "Spool | None":
        """Open an existing spool, or return None if it is only partly created or removed.

        Raise `HarnessError` if its header is unreadable, damaged or from a newer solvemeter.
        `writer` names the journal that takes this process's events.
        """
        try:
            text = (folder / SPOOL_HEADER).read_text(errors="replace")
            if not text and not any(folder.glob(f"*{EVENTS}")):
                return None
            if (fields := json.loads(text))["format_version"] > FORMAT_VERSION:
                raise HarnessError(f"{folder} is from a newer solvemeter; upgrade to read it")
            return cls(msgspec.convert(fields, Header), writer, folder)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise HarnessError(f"cannot read {folder}: {error.strerror}") from None
        except (json.JSONDecodeError, LookupError, TypeError, msgspec.ValidationError):
            raise HarnessError(f"{folder / SPOOL_HEADER} is damaged; remove the spool") from None

    def record(self, event: Event, at_once: bool = True) -> None:
        """Append an event to this process's journal.

        If `at_once` is false, the event is queued, and the thread of `start_ticking` writes it a
        moment later.
        """
        self._events.waiting.append(event.line())
        if at_once:
            self._events.flush()
        elif not self._has_lines.is_set():
            self._has_lines.set()

    def describe(self, config: MeasurementOptions) -> None:
        """Record the run's kind, settings and provenance as an event."""
        settings = msgspec.to_builtins(config)
        self.record(Described(self.now_seconds(), kind_of(config), settings, machine.provenance()))

    def now_seconds(self) -> float:
        """Return the current time on the job's clock."""
        return (time.monotonic_ns() - self.origin_ns) / 1e9

    def find_origin(self) -> None:
        """Set `origin_ns` to this node's clock reading at the job's time zero.

        On the node that created the spool, it is left unchanged.
        """
        header, node = self.header, machine.node_name()
        if node != header.node:
            self.origin_ns = time.monotonic_ns() - (time.time_ns() - header.origin_unix_ns)
            # The offset that was measured for a node's agent is more exact than the time of day.
            for origin in self.recorded(Origin):
                self.origin_ns = origin.origin_ns if origin.node == node else self.origin_ns

    def recorded(self, kind: type[AnyEvent]) -> list[AnyEvent]:
        """Return the events of one class, as recorded by the process that created the spool."""
        start = f'["{kind.__name__}"'
        lines = (line for line in self.journal(OWNER, EVENTS).lines() if line.startswith(start))
        return [event for event in map(parse_event, lines) if isinstance(event, kind)]

    def journal(self, writer: str, suffix: str) -> Journal:
        """Return the journal in which `writer` keeps its events or samples, chosen by `suffix`."""
        return self.journal_named(file_name(writer, suffix))

    def journal_named(self, name: str) -> Journal:
        if name in self.journals:
            return self.journals[name]
        journal = Journal(self.folder / name, self.overflow, self._divert)
        return self.journals.setdefault(name, journal)

    def read_journals(self, suffix: str) -> dict[str, Journal]:
        """Return all of the run's journals that have this suffix, by the name of their writer.

        The journals include the lines in overflow directories, and those queued in this process.
        """
        pattern = f"*{suffix}"
        continued = (path for folder in self.overflow.folders() for path in folder.glob(pattern))
        paths = [self.folder / path.name for path in continued]
        paths += [*self.ranks_folder.glob(pattern), *self.folder.glob(pattern)]
        journals = {path.name: Journal(path, self.overflow) for path in paths} | self.journals
        return {
            unquote(name.removesuffix(suffix), errors="surrogateescape"): journals[name]
            for name in sorted(journals)
            if name.endswith(suffix)
        }

    def places_for(self, name: str) -> Iterator[Path]:
        """Yield the paths to try for a new file: in the spool, then in overflow directories."""
        yield self.folder / name
        yield from self.overflow.places_for(name)

    def name_of(self, bursts: Path) -> str:
        """Return the name under which events refer to a file of bursts.

        A file in the spool is named without its directory, so that `open_bursts` still finds it
        after the spool has moved.
        """
        return bursts.name if bursts.parent == self.folder else str(bursts)

    def open_bursts(self, name: str) -> BinaryIO:
        """Open for reading the file of bursts that an event names.

        A full path names a file outside the spool. If that file is gone, look for the copy that an
        enclosing trace leaves in this spool.
        """
        try:
            return (self.ranks_folder / name).open("rb", 0)
        except OSError:
            return (self.folder / Path(name).name).open("rb", 0)

    def take_lines(self, lines: Mapping[str, list[str]]) -> None:
        """Queue lines that other processes could not write, given by their journal's file name."""
        for name, missing in lines.items():
            self.journal_named(name).waiting += missing
            self._has_lines.set()

    def discard_samples(self) -> None:
        """Delete the files of samples that this process has opened, with any queued samples."""
        for name in [name for name in self.journals if name.endswith(SAMPLES)]:
            self.journals.pop(name).close()
            (self.folder / name).unlink(missing_ok=True)

    def start_ticking(self, on_tick: Callable[[], None] = lambda: None) -> None:
        """Start a background thread that writes queued lines until the spool is closed.

        At each heartbeat interval the thread also calls `on_tick`, and touches the header if this
        process `gives_heartbeat`.
        """

        def tick() -> None:
            ticked_at = time.monotonic()
            while not self._is_closed:
                if self._has_lines.wait(ticked_at + locks.TOUCH_SECONDS - time.monotonic()):
                    time.sleep(_BATCHING_SECONDS)
                    self._has_lines.clear()
                if not self._is_closed and time.monotonic() - ticked_at >= locks.TOUCH_SECONDS:
                    ticked_at = time.monotonic()
                    on_tick()
                    if self.gives_heartbeat:
                        with suppress(OSError):
                            os.utime(self.header_path)
                self.flush()

        threading.Thread(target=tick, daemon=True).start()

    def flush(self) -> None:
        for number, journal in enumerate(list(self.journals.values())):
            journal.flush() if number < _MAX_OPEN_JOURNALS else journal.close()

    def is_alive(self) -> bool:
        """Return whether the spool's run is still running. This may block for a few seconds."""
        is_owned = locks.living_process(self.header.owner) is not None
        return is_owned or locks.has_heartbeat(self.header_path)

    def awaits_assembly(self) -> bool:
        """Return whether the spool exists, and no process has begun to write its output file."""
        return self.exists() and not (self.folder / _ASSEMBLING).exists()

    def reserve_assembly(self) -> bool:
        """Try to become the one process that writes the output file, and return whether it did.

        If the marker file cannot be created, the process that gives the heartbeat is chosen.
        """
        try:
            (self.folder / _ASSEMBLING).touch(exist_ok=False)
        except OSError as error:
            return self.gives_heartbeat and self.exists() and not isinstance(error, FileExistsError)
        return True

    def exists(self) -> bool:
        return os.path.exists(self.header_path)  # noqa: PTH110, as Path.exists may raise.

    def borrow_bursts(self, trace_folder: Path) -> None:
        """Ask the enclosing trace to copy its files of bursts here before it deletes its spool.

        A run inside a trace has its bursts in the trace's files, and the trace may be saved first.
        """
        with suppress(OSError):
            (trace_folder / f"{self.header.output.token}{_BORROWER}").symlink_to(self.folder)

    def close(self) -> None:
        self._is_closed = True
        for journal in list(self.journals.values()):
            journal.close()

    def remove(self) -> None:
        """Close the spool, and delete its directory and the run's overflow and rank directories.

        The header goes first, so that a remnant is never assembled. Before the files of bursts are
        deleted, they are linked or copied into the spool of each run that has called
        `borrow_bursts`.
        """
        self.overflow.is_closed = True
        self.close()
        with suppress(OSError):
            self.header_path.unlink()
        for borrower in self.ranks_folder.glob(f"*{_BORROWER}"):
            for bursts in self.ranks_folder.glob(f"*{BURSTS}"):
                _lend(bursts, borrower / bursts.name)
        for folder in (*self.overflow.folders(), self.ranks_folder, self.folder):
            shutil.rmtree(folder, ignore_errors=True)


def _lend(bursts: Path, copy: Path) -> None:
    """Link or copy a trace's file of bursts into an enclosed run's spool, if that still exists."""
    with suppress(OSError):
        try:
            copy.hardlink_to(bursts)
        except OSError:
            shutil.copyfile(bursts, copy)


def file_name(writer: str, suffix: str) -> str:
    """Return the name of a writer's file in a spool, with unsafe characters escaped."""
    return quote(writer, "", errors="surrogateescape") + suffix


def read_spools(output: Path) -> list[Spool]:
    """Open the spools of all runs, alive or killed, whose output file is `output`.

    A spool that is only partly created or removed is skipped. A damaged one raises `HarnessError`.
    """
    return [spool for spool in map(Spool.read, spools_of(output)) if spool]


def enclosing_spools() -> Iterator[Path]:
    """Yield the spool directory of each `measure` or `trace` under which this process runs."""
    return (Path(value) for name, value in os.environ.items() if name.startswith(JOB_VARIABLE))
