"""Catching the signals that end a job, so that its result can still be saved."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

#: Terminals and batch systems end a job with these.
ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)
#: Batch systems warn with these. A program may handle them, and go on.
WARNING = (signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.02


class Signals:
    """The signals that have arrived. `listener` is called with each, in the signal handler."""

    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        self.listener: Callable[[signal.Signals], None] = lambda _: None

    def handle(self, number: int, _: object) -> None:
        self.received.append(signal.Signals(number))
        self.listener(self.received[-1])

    def sleep(self, seconds: float) -> bool:
        """Sleep for that long, or until a signal has come. Return whether one has."""
        deadline = time.monotonic() + seconds
        while not self.received and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
        return bool(self.received)


@contextmanager
def catching(numbers: Sequence[signal.Signals] = (*ENDING, *WARNING)) -> Iterator[Signals]:
    """Collect these signals. One that is being ignored, as under nohup, stays ignored."""
    signals = Signals()
    handled = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, signals.handle) for number in handled}
    try:
        yield signals
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
