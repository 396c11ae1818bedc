"""Handling of the signals that terminate a job, so that its result can still be saved."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

#: The signals with which terminals and batch systems terminate a job.
TERMINATING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU)
# The signals with which batch systems warn a job. A program may handle them and continue.
_WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.02


class Signals:
    """A record of the signals received so far. The signal handler calls `listener` with each."""

    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        self.listener: Callable[[signal.Signals], None] = lambda _: None

    def handle(self, number: int, _: object) -> None:
        self.received.append(signal.Signals(number))
        self.listener(self.received[-1])

    def sleep(self, seconds: float) -> bool:
        """Sleep for `seconds` or until a signal has been received, and return whether one has.

        A signal that was received before the call counts too.
        """
        deadline = time.monotonic() + seconds
        while not self.received and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
        return bool(self.received)


# The records of all `catching_signals` blocks that are open in this process.
_open_records: list[Signals] = []


def is_terminating() -> bool:
    """Return whether an open `catching_signals` block has received a terminating signal."""
    return any(number in TERMINATING_SIGNALS for each in _open_records for number in each.received)


@contextmanager
def catching_signals(
    numbers: Sequence[signal.Signals] = (*TERMINATING_SIGNALS, *_WARNING_SIGNALS),
) -> Iterator[Signals]:
    """Record the given signals during the block instead of letting them terminate the process.

    A signal that is being ignored, as under nohup, stays ignored.
    """
    signals = Signals()
    handled = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, signals.handle) for number in handled}
    _open_records.append(signals)
    try:
        yield signals
    finally:
        _open_records.remove(signals)
        for number, handler in earlier.items():
            signal.signal(number, handler)
