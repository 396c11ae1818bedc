"""The events that a run records in its spool.

Each event is one line of JSON: a list of its class's name and its fields. A spool is a stored
format, so classes keep their names, and a new field goes last and has a default.
interception/native/journal.c writes the events of traced processes.

A field `seconds` is on the job's clock, and `time_ns` is on the monotonic clock of the process's
node.
"""

import json
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from solvemeter.harness.faults.injection import FaultLog
from solvemeter.harness.records.configuration import PowerLimits
from solvemeter.harness.records.result import Blas, EventRow, Provenance, SolveResult
from solvemeter.harness.storage.output import SavedResult

# Unlike msgspec's encoder, this one keeps NaN, and file names that are not UTF-8.
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class Event(Struct, array_like=True, tag=True):
    """The base class of all events in a spool."""

    def line(self) -> str:
        """Return the event as one line of JSON."""
        return _ENCODER.encode(msgspec.to_builtins(self, enc_hook=lambda number: number.item()))


AnyEvent = TypeVar("AnyEvent", bound=Event)


class Described(Event):
    """An event with the run's kind, settings and provenance. The latest such event applies."""

    seconds: float
    kind: str
    configuration: dict[str, Any]
    provenance: Provenance


class Origin(Event):
    """An event with the reading of a node's monotonic clock at the job's time zero.

    A reading that was synchronised over MPI has `by_mpi` set, and is the more exact.
    """

    node: str
    origin_ns: int
    by_mpi: bool = False


class Spread(Event):
    """An event that lists the nodes on which ranks run, in case some nodes leave no record."""

    nodes: list[str]


class Noted(Event):
    """An event with a remark for the result's notes."""

    text: str


class Idled(Event):
    """An event with the interval in which the nodes' idle power was measured."""

    start_seconds: float
    end_seconds: float


class LimitsAsked(Event):
    """An event with the CPU frequency and the power cap that were requested for the nodes."""

    limits: PowerLimits


class EventsAsked(Event):
    """An event with the counters that traced ranks try to open, and why others were refused."""

    events: list[str]
    refused: dict[str, str]


class Launched(Event):
    """The event that the measured command was started, or that a monitor began to sample."""

    seconds: float


class Exited(Event):
    """The event that the measured command exited.

    `has_all_cpu_time` is false if the command ran on other nodes or through srun, where its CPU
    time can only be sampled.
    """

    seconds: float
    exit_code: int
    has_all_cpu_time: bool


class Signalled(Event):
    """The event that the job received a terminating signal, such as SIGTERM."""

    name: str


class HostLost(Event):
    """The event that a host of the job stopped responding."""

    host: str


class RanOutside(Event):
    """An event with the CPU time that a command used on its own node, which was not metered."""

    node: str
    cpu_seconds: float


class ReachedOutside(Event):
    """The event that a command started a launcher which can use hosts that are not metered.

    `hosts` names those hosts, and is empty if they are unknown.
    """

    launcher: str
    hosts: list[str]


class AttemptBegan(Event):
    """The event that the supervisor launched the ranks for an attempt at a solve."""

    seconds: float


class Restarted(Event):
    """The event that an attempt at a solve ended early, and that another attempt follows."""

    seconds: float
    cause: str


class Planned(Event):
    """An event with the fields of a solve's result that are known before the solve begins."""

    attempt: int
    result: SolveResult


class MatrixHashed(Event):
    """An event with the hash of the stored matrix that a run solved."""

    matrix_hash: str


class Faulted(Event):
    """An event with the log of a repetition's faults so far.

    The log has only those step times that no earlier event holds.
    """

    attempt: int
    seconds: float
    repetition: int
    log: FaultLog


class Solved(Event):
    """The event that one repetition of a solve ended.

    `figures` holds values for the result's fields, such as the residual. It is empty if the
    solution was not verified. `caveat` becomes a note of the result.
    """

    seconds: float
    attempt: int
    repetition: int
    status: str
    error: str | None
    figures: dict[str, Any] = {}
    caveat: str | None = None


class Ended(Event):
    """The event that the run ended, or only this attempt if a restart follows.

    `is_verdict` marks the outcome of a finished solve, which a later signal does not change.
    """

    seconds: float
    status: str
    error: str | None = None
    attempt: int = 0
    is_verdict: bool = False


class HandedIn(Event):
    """The event that rank 0 received a file of bursts that was missing from the spool.

    The content of `file` now starts at `offset` in the file `into`.
    """

    file: str
    into: str
    offset: int


class Saved(Event):
    """The event that an output file was written from this spool, so a later save may replace it.

    `version` has the file's inode and modification time.
    """

    version: tuple[int, int] | None


class SavedElsewhere(Event):
    """The event that a detached monitor had to save its file under another name.

    Such a monitor has no other way to report where the file is.
    """

    kept: SavedResult


class ProcessEvent(Event):
    """The base class of events that concern one process, whose unique name is `process`."""

    process: str


class Clocked(ProcessEvent):
    """The base class of events that carry their time and their process's CPU time so far."""

    time_ns: int
    cpu_ns: int


class Joined(Clocked):
    """The event that a process began to record, with where and what it runs."""

    unix_ns: int
    pid: int
    node: str
    program: list[str]
    binding: str
    cpu: str
    attempt: int = 0


class Started(Clocked):
    """The event that MPI's initialisation returned in a traced process."""


class Mark(Clocked):
    """The event that a process entered a phase, to which its later bursts belong."""

    phase: str
    repetition: int = 0


class Control(Clocked):
    """The event that a traced process called MPI_Pcontrol."""

    level: int
    name: str


class Quit(Clocked):
    """The event that a traced process exited by itself, and was not killed."""


class Usage(Clocked):
    """An event with a process's CPU time and peak memory so far."""

    peak_memory_bytes: int | None = None


class Left(Usage):
    """The event that a process finished recording, so its record is complete."""

    mean_memory_bytes: float | None = None


class Seated(ProcessEvent):
    """The event that a process was assigned `rank` in a job of `ranks` processes."""

    time_ns: int
    rank: int
    ranks: int
    role: str = "compute"


class Leads(ProcessEvent):
    """The event that this process's phases define the whole job's phases from `time_ns` on."""

    time_ns: int


class Software(ProcessEvent):
    """An event with the MPI and BLAS libraries that a process has loaded."""

    mpi: str
    blas: Blas = Blas()


class LogOpened(ProcessEvent):
    """The event that a thread opened a log, at `offset` in `file`.

    The file is in this spool, or in that of an enclosing trace. `content` says what the log holds,
    and so determines the layout of its rows.
    """

    thread: int
    file: str
    offset: int
    content: str = "bursts"


class PartNamed(ProcessEvent):
    """An event with the name of a new part, with which a process labels its bursts.

    The bursts store a numeric code, which is n for the process's nth such event.
    """

    name: str


class EventOpened(ProcessEvent):
    """The event that a traced process tried to open its next counter. `error` is an errno, or 0."""

    error: int


class Counting(ProcessEvent):
    """An event that names the counter columns of a process's bursts in its next repetition.

    None marks a column that is not counted.
    """

    events: list[str | None]


class Counted(ProcessEvent):
    """An event that says of each requested counter whether a process counted it, or why not.

    `problems` are the failures of the counters that the result reports in notes.
    """

    rows: list[EventRow]
    source: str
    problems: tuple[str, ...] = ()


class Gap(ProcessEvent):
    """An event with the reason why a process's time outside MPI is not fully known."""

    text: str


class Untraced(ProcessEvent):
    """An event with the reason why a process of a traced command recorded no bursts."""

    text: str


_KINDS = {
    name: kind for name, kind in vars().items() if isinstance(kind, type) and Event in kind.__mro__
}


def parse_event(line: str) -> Event | None:
    """Parse one line of a journal into an event, or return None if it is truncated or damaged."""
    try:
        fields = json.loads(line)
        return msgspec.convert(fields, _KINDS[fields[0]], str_keys=True)
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        return None
