"""The events of a spool. Each is one line of JSON: a list of its class's name and its fields.

`seconds` count from the zero of the job's clock, and `time_ns` is on the monotonic clock of the
process's node. interception/native/journal.c writes the events of traced processes. A spool is a
stored format, so a new field goes last and has a default.
"""

import json
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from solvemeter.harness.faults.injection import FaultLog
from solvemeter.harness.records.configuration import PowerLimits
from solvemeter.harness.records.result import Blas, EventRow, Provenance, SolveResult
from solvemeter.harness.storage.output import Kept

# Unlike msgspec's encoder, this one keeps NaN, and file names that are not UTF-8.
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class Event(Struct, array_like=True, tag=True):
    """Something that happened in a run."""

    def line(self) -> str:
        return _ENCODER.encode(msgspec.to_builtins(self, enc_hook=lambda number: number.item()))


AnyEvent = TypeVar("AnyEvent", bound=Event)


class Described(Event):
    """The run's kind and settings. A later description takes the place of an earlier one."""

    seconds: float
    kind: str
    configuration: dict[str, Any]
    provenance: Provenance


class Origin(Event):
    """What a node's clock read at the job's zero. One that is `by_mpi` is the more exact."""

    node: str
    origin_ns: int
    by_mpi: bool = False


class Spread(Event):
    """The nodes that have ranks. The first rank tells of them, as they may leave no record."""

    nodes: list[str]


class Noted(Event):
    """A remark for the result's notes."""

    text: str


class Idled(Event):
    """The span in which the nodes' idle power was measured."""

    start_seconds: float
    end_seconds: float


class LimitsAsked(Event):
    """The frequency and the power cap at which the nodes were to be held."""

    limits: PowerLimits


class EventsAsked(Event):
    """The counters that traced ranks try, and why each of the others was left out."""

    events: list[str]
    refused: dict[str, str]


class Launched(Event):
    """The measured command was started, or a monitor began."""

    seconds: float


class Exited(Event):
    """The measured command ended. All of its CPU time is known only if it stayed on this node."""

    seconds: float
    exit_code: int
    has_all_cpu_time: bool


class Signalled(Event):
    """The job got a signal that ends it."""

    name: str


class HostLost(Event):
    """A host of the job stopped answering."""

    host: str


class AttemptBegan(Event):
    """The supervisor started the ranks."""

    seconds: float


class Restarted(Event):
    """An attempt at a solve ended at that time, and another one follows."""

    seconds: float
    cause: str


class Planned(Event):
    """The part of a solve's result that is known before it begins."""

    attempt: int
    result: SolveResult


class Faulted(Event):
    """The account of a repetition's faults so far. It has only the steps' times that are new."""

    attempt: int
    seconds: float
    repetition: int
    log: FaultLog


class Solved(Event):
    """A repetition ended. `figures` are fields of the result, and are empty if x is unchecked."""

    seconds: float
    attempt: int
    repetition: int
    status: str
    error: str | None
    figures: dict[str, Any] = {}
    caveat: str | None = None


class Ended(Event):
    """The run ended, unless a restart follows this attempt. No signal changes a verdict."""

    seconds: float
    status: str
    error: str | None = None
    attempt: int = 0
    is_verdict: bool = False


class HandedIn(Event):
    """A file of bursts that the spool lacked now lies at `offset` in the file `into`."""

    file: str
    into: str
    offset: int


class Saved(Event):
    """A file with this inode and time of change was made from the spool, and may be replaced."""

    version: tuple[int, int] | None


class SavedElsewhere(Event):
    """A detached monitor could not write its file under its name, and has no other way to tell."""

    kept: Kept


class ProcessEvent(Event):
    """An event of one process, which `process` names."""

    process: str


class Clocked(ProcessEvent):
    """An event with the CPU time that its process had used until then."""

    time_ns: int
    cpu_ns: int


class Joined(Clocked):
    """A process began its record."""

    unix_ns: int
    pid: int
    node: str
    program: list[str]
    binding: str
    cpu: str
    attempt: int = 0


class Started(Clocked):
    """MPI's start returned in a traced process."""


class Mark(Clocked):
    """The bursts that begin from then on are of this phase."""

    phase: str
    repetition: int = 0


class Control(Clocked):
    """A traced process called MPI_Pcontrol."""

    level: int
    name: str


class Quit(Clocked):
    """A traced process exited of its own accord."""


class Usage(Clocked):
    """A process's use of CPU time and memory so far."""

    peak_memory_bytes: int | None = None


class Left(Usage):
    """The process's record is complete."""

    mean_memory_bytes: float | None = None


class Seated(ProcessEvent):
    """A process took that rank, in a job of that many `ranks`."""

    time_ns: int
    rank: int
    ranks: int
    role: str = "compute"


class Leads(ProcessEvent):
    """The job's phases are those of this process from that time on."""

    time_ns: int


class Software(ProcessEvent):
    """The MPI and the BLAS that a process has loaded."""

    mpi: str
    blas: Blas = Blas()


class LogOpened(ProcessEvent):
    """A thread's bursts begin at `offset` in that file of the spool, or of a trace around it."""

    thread: int
    file: str
    offset: int


class PartNamed(ProcessEvent):
    """The name of the next code with which this process labels its bursts."""

    name: str


class EventOpened(ProcessEvent):
    """A traced process tried the next of its counters. `error` is an errno, or 0."""

    error: int


class Counting(ProcessEvent):
    """The counters of the next repetition. None stands for a column that is not counted."""

    events: list[str | None]


class Counted(ProcessEvent):
    """Which of the counters that were asked for this process has counted so far, or why not."""

    rows: list[EventRow]
    source: str


class Gap(ProcessEvent):
    """Why a process's time outside MPI is not fully known."""

    text: str


class Untraced(ProcessEvent):
    """Why a process of a traced command has no bursts at all."""

    text: str


_KINDS = {
    name: kind for name, kind in vars().items() if isinstance(kind, type) and Event in kind.__mro__
}


def parse_event(line: str) -> Event | None:
    """Return the event of a line, or None if the line was cut short or is damaged."""
    try:
        fields = json.loads(line)
        return msgspec.convert(fields, _KINDS[fields[0]], str_keys=True)
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        return None
