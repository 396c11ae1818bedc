"""A run's spool, as one process sees it.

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
EVENTS, SAMPLES, BURSTS = ".events", ".samples", ".bursts"
#: The names under which the process that made the spool writes, and a solve or a session that has
#: joined it as its command. Other ranks write under the name of their node.
OWNER, GUEST = "_owner", "_guest"
#: Begins the name of the variable that marks a measured command's processes, and gives its spool.
#: Open MPI passes every variable with this prefix on to its ranks, on whatever host.
JOB_VARIABLE = "OMPI_SOLVEMETER_JOB_"
_ASSEMBLING, _BORROWER = "assembling", ".borrower"
# Lines that need not be written at once are gathered for this long.
_GATHERING_SECONDS = 0.05
#: Every process that lives has written what was waiting after this time.
SETTLING_SECONDS = 0.07
# The owner keeps the samples of every agent, and may have only about 1,000 files open.
_MOST_OPEN_JOURNALS = 200


class Header(Struct, frozen=True):
    """What is fixed when a spool is made. The job's clock starts at `origin_ns` on `node`.

    `owner` names the process that made it. A trace's ranks may write below `ranks_parent` instead.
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
        owner = locks.name_of_this_process(), machine.node_name()
        clocks = time.monotonic_ns(), time.time_ns()
        return cls(FORMAT_VERSION, output, *owner, *clocks, ranks_parent)


class Spool:
    """The folder to which a run appends. `writer` names the journal of this process's events."""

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
        #: Whether this process shows others that the run is alive.
        self.gives_heartbeat = writer == OWNER
        #: Whether `measure` owns the spool, and will write the file.
        self.is_guest = writer == GUEST
        #: What this node's clock read at the job's zero, as well as that is known.
        self.origin_ns = header.origin_ns

    @classmethod
    def of_rank(cls, header: Header, is_guest: bool, divert: Divert | None = None) -> "Spool":
        """Open a spool in a rank that did not make it."""
        spool = cls(header, machine.node_name(), divert=divert)
        spool.is_guest = is_guest
        return spool

    def create(self) -> None:
        self.folder.mkdir(0o700)
        self.ranks_folder.mkdir(0o700, exist_ok=True)
        self.header_path.write_text(json.dumps(msgspec.to_builtins(self.header)))

    @classmethod
    def read(cls, folder: Path, writer: str = OWNER) -> "Spool | None":
        """Open a spool. Return None if it was cut off while it was being made or removed."""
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
            raise HarnessError(f"{folder / SPOOL_HEADER} is damaged; remove that folder") from None

    def record(self, event: Event, at_once: bool = True) -> None:
        """Append an event. Unless it is written `at_once`, a thread writes it a moment later."""
        self._events.waiting.append(event.line())
        if at_once:
            self._events.flush()
        elif not self._has_lines.is_set():
            self._has_lines.set()

    def describe(self, config: MeasurementOptions) -> None:
        settings = msgspec.to_builtins(config)
        self.record(Described(self.now_seconds(), kind_of(config), settings, machine.provenance()))

    def now_seconds(self) -> float:
        return (time.monotonic_ns() - self.origin_ns) / 1e9

    def find_origin(self) -> None:
        """Set `origin_ns` on a node that may not be the owner's."""
        header, node = self.header, machine.node_name()
        if node != header.node:
            self.origin_ns = time.monotonic_ns() - (time.time_ns() - header.origin_unix_ns)
            # An agent's clock is known better than by the time of day.
            for origin in self.recorded(Origin):
                self.origin_ns = origin.origin_ns if origin.node == node else self.origin_ns

    def recorded(self, kind: type[AnyEvent]) -> list[AnyEvent]:
        """Return the owner's events of one class."""
        start = f'["{kind.__name__}"'
        lines = (line for line in self.journal(OWNER, EVENTS).lines() if line.startswith(start))
        return [event for event in map(parse_event, lines) if isinstance(event, kind)]

    def journal(self, writer: str, suffix: str) -> Journal:
        return self.journal_named(file_name(writer, suffix))

    def journal_named(self, name: str) -> Journal:
        if name in self.journals:
            return self.journals[name]
        journal = Journal(self.folder / name, self.overflow, self._divert)
        return self.journals.setdefault(name, journal)

    def read_journals(self, suffix: str) -> dict[str, Journal]:
        """Return every journal of that kind by its writer, with what waits in this process."""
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
        """Yield the paths at which to try a new file: in the spool, and then in the overflow."""
        yield self.folder / name
        yield from self.overflow.places_for(name)

    def name_of(self, bursts: Path) -> str:
        """Return the name by which `open_bursts` finds a file, also after the spool has moved."""
        return bursts.name if bursts.parent == self.folder else str(bursts)

    def open_bursts(self, name: str) -> BinaryIO:
        """Open a file of bursts. A whole path names one elsewhere, which a trace may move here."""
        try:
            return (self.ranks_folder / name).open("rb", 0)
        except OSError:
            return (self.folder / Path(name).name).open("rb", 0)

    def take_lines(self, lines: Mapping[str, list[str]]) -> None:
        """Append lines that other processes could not, to the journals of those names."""
        for name, missing in lines.items():
            self.journal_named(name).waiting += missing
            self._has_lines.set()

    def discard_samples(self) -> None:
        for name in [name for name in self.journals if name.endswith(SAMPLES)]:
            self.journals.pop(name).close()
            (self.folder / name).unlink(missing_ok=True)

    def start_ticking(self, on_tick: Callable[[], None] = lambda: None) -> None:
        """Start the thread that writes what is waiting, and gives the heartbeat, until `close`."""

        def tick() -> None:
            ticked_at = time.monotonic()
            while not self._is_closed:
                if self._has_lines.wait(ticked_at + locks.TOUCH_SECONDS - time.monotonic()):
                    time.sleep(_GATHERING_SECONDS)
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
            journal.flush() if number < _MOST_OPEN_JOURNALS else journal.close()

    def is_alive(self) -> bool:
        """Return whether the run goes on. It may watch the spool for a few seconds."""
        is_owned = locks.living_process(self.header.owner) is not None
        return is_owned or locks.is_kept_touched(self.header_path)

    def is_unclaimed(self) -> bool:
        return self.exists() and not (self.folder / _ASSEMBLING).exists()

    def claim_assembly(self) -> bool:
        """Return True in only one of the ranks that would write the file of a run cut short."""
        try:
            (self.folder / _ASSEMBLING).touch(exist_ok=False)
        except OSError as error:
            return self.gives_heartbeat and self.exists() and not isinstance(error, FileExistsError)
        return True

    def exists(self) -> bool:
        return os.path.exists(self.header_path)  # noqa: PTH110, as Path.exists may raise.

    def borrow_bursts(self, trace_folder: Path) -> None:
        """Ask the trace that holds this run's bursts to leave them here, if it is saved first."""
        with suppress(OSError):
            (trace_folder / f"{self.header.output.token}{_BORROWER}").symlink_to(self.folder)

    def close(self) -> None:
        self._is_closed = True
        for journal in list(self.journals.values()):
            journal.close()

    def remove(self) -> None:
        """Delete the spool. The header goes first, so that a remainder is never assembled."""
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
    """Put a trace's file of bursts into a session's spool, if that spool is still there."""
    with suppress(OSError):
        try:
            copy.hardlink_to(bursts)
        except OSError:
            shutil.copyfile(bursts, copy)


def file_name(writer: str, suffix: str) -> str:
    return quote(writer, "", errors="surrogateescape") + suffix


def read_spools(output: Path) -> list[Spool]:
    """Return the spools of the runs that were to write that file, or are still to."""
    return [spool for spool in map(Spool.read, spools_of(output)) if spool]


def enclosing_spools() -> Iterator[Path]:
    """Yield the spool of each `measure` or `trace` whose command this process belongs to."""
    return (Path(value) for name, value in os.environ.items() if name.startswith(JOB_VARIABLE))
