"""The interface of a counter source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Counting:
    """Events being counted for the calling thread. C reads them as `reader(handle, values)`."""

    events: tuple[str, ...] = ()
    reader: int = 0
    handle: int = 0
    close: Callable[[], None] = lambda: None


class CounterSource(Protocol):
    def start(self, events: Sequence[str]) -> Counting:
        """Count all of `events` at once, without multiplexing, or raise `Unavailable`."""
