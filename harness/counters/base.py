"""The interface of a source of hardware counters, such as PAPI or perf."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from solvemeter.errors import Unavailable


class PerfEvent(NamedTuple):
    """The fields of perf_event_open's attributes that select an event.

    Bits 0 to 2 of `excluded` leave out user, kernel and hypervisor mode.
    """

    type: int
    config: int
    config1: int = 0
    config2: int = 0
    excluded: int = 0b110


class Definition(NamedTuple):
    """What a named event counts: a weighted sum of perf events, which `text` describes."""

    weights: Mapping[PerfEvent, int]
    text: str


class OnlySimilar(Unavailable):
    """The CPU cannot count an event, but has a related one, whose name is `similar`."""

    def __init__(self, similar: str) -> None:
        super().__init__(f"the closest event on this CPU is {similar}")
        self.similar = similar


class Malfunction(Unavailable):
    """Counters that the machine may well have cannot be used, which the result says in a note."""


@dataclass(frozen=True)
class ActiveCounters:
    """A set of hardware counters that is running for all threads of this process.

    `reader` is the address of a C function, which the interposer calls as `reader(handle, values)`.
    It stores one value more than there are events. The default instance counts nothing. `failure`
    says why the counters could not be started.
    """

    events: tuple[str, ...] = ()
    reader: int = 0
    handle: int = 0
    close: Callable[[], None] = lambda: None
    failure: str = ""


class CounterSource(Protocol):
    """A table of hardware events. The modules `papi` and `perf` implement this."""

    def define(self, event: str) -> Definition:
        """Return what an event is on this CPU, or raise `Unavailable`."""

    def start(self, events: Sequence[str]) -> ActiveCounters:
        """Start counting all `events` together, without multiplexing, or raise `Unavailable`."""

    def version(self) -> str:
        """Return the name and version of the software that defines the events."""
