"""The interface of a source of hardware counters, such as PAPI or perf."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class ActiveCounters:
    """A set of hardware counters that is running for the calling thread.

    `reader` is the address of a C function, which the interposer calls as `reader(handle, values)`.
    The default instance counts nothing.
    """

    events: tuple[str, ...] = ()
    reader: int = 0
    handle: int = 0
    close: Callable[[], None] = lambda: None


class CounterSource(Protocol):
    """A library that can count hardware events. The modules `papi` and `perf` implement this."""

    def start(self, events: Sequence[str]) -> ActiveCounters:
        """Start counting all `events` together, without multiplexing, or raise `Unavailable`."""
