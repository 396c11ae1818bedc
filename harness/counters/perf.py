"""Hardware counters through Linux's perf events, named by the table in cpus.py.

The events that PAPI defines are started here too. The system calls are in the interposer library.
"""

import ctypes
import errno
import os
import platform
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from weakref import WeakSet

from solvemeter.errors import Unavailable
from solvemeter.harness.counters.base import (
    ActiveCounters,
    Definition,
    Malfunction,
    OnlySimilar,
    PerfEvent,
)
from solvemeter.harness.counters.cpus import CACHE, HARDWARE, RAW, SOFTWARE, Cpu, this_cpu
from solvemeter.harness.interception.library import address_of, interposer

_TYPE_NAMES = {HARDWARE: "generic", SOFTWARE: "software", CACHE: "generic cache", RAW: "raw"}
_FORBIDDEN, _ABSENT = (errno.EACCES, errno.EPERM), (errno.ENOENT, errno.EOPNOTSUPP, errno.ENODEV)
#: The errors by which the kernel says that it offers an event to none of the user's processes.
NOT_OFFERED = (*_FORBIDDEN, *_ABSENT, errno.ENOSYS)
_CAUSES = {
    errno.ENOSPC: "the CPU has too few counters free",
    errno.EINVAL: "the kernel does not accept this event's code",
}
_MALFUNCTIONS = {
    errno.EMFILE: "the process has too few file descriptors for one per event and thread; raise "
    "their hard limit (ulimit -Hn), or count fewer events",
    errno.ESRCH: "/proc does not list the threads of the process",
    errno.EAGAIN: "the process kept creating threads while its counters were opened",
    errno.ENOMEM: "there was no memory for the counters",
}
_uncounted_threads = WeakSet[threading.Thread]()


def start(events: Sequence[str]) -> ActiveCounters:
    """Start counting `events` on all threads of this process, or raise `Unavailable`."""
    return start_defined(events, map(define, events))


def define(event: str, cpu: Cpu | None = None) -> Definition:
    """Return what an event is on `cpu`, which by default is this node's, or raise `Unavailable`.

    A name such as `r01c2` is a raw event in hexadecimal.
    """
    cpu, name = cpu or this_cpu(), event.upper()
    if re.fullmatch("R[0-9A-F]{1,16}", name):
        found = PerfEvent(RAW, int(name[1:], 16))
    elif name in cpu.similar:
        raise OnlySimilar(cpu.similar[name])
    elif matches := [each for known, each in cpu.events.items() if known.upper() == name]:
        found = matches[0]
    else:
        raise Unavailable(f"no such event is known for {cpu.name}", "load a module of PAPI")
    return Definition({found: 1}, f"{_TYPE_NAMES[found.type]} event {found.config:#x}")


def version() -> str:
    """Return the version of the kernel."""
    return f"Linux {platform.release()}"


def start_defined(events: Sequence[str], definitions: Iterable[Definition]) -> ActiveCounters:
    """Start counting events, given the definition of each, or raise `Unavailable`."""
    library = interposer()
    left_out = [each.native_id for each in _uncounted_threads if each.is_alive() and each.native_id]
    threads = (ctypes.c_int * (len(left_out) + 1))(*left_out)
    handle = library.solvemeter_open_counters(terms_text(definitions).encode(), threads)
    if handle < 0:
        raise error_from_errno(-handle)
    closing = ExitStack()  # This makes a second call of `close` harmless.
    closing.callback(library.solvemeter_close_counters, handle)
    return ActiveCounters(tuple(events), address_of("read_counters"), handle, closing.close)


def terms_text(definitions: Iterable[Definition]) -> str:
    """Return definitions in the form that the interposer's `solvemeter_open_counters` takes."""
    return "".join(
        ",".join(map(str, (place, weight, *event))) + ";"
        for place, definition in enumerate(definitions)
        for event, weight in definition.weights.items()
    )


def scope() -> str:
    """Return what the counts cover on this kernel, as a result's `counter_scope` says it."""
    return "threads and child processes" if interposer().solvemeter_counts_children() else "threads"


@contextmanager
def uncounted_threads() -> Iterator[None]:
    """Leave the threads that start in this block out of all counters that are started later.

    solvemeter starts its own threads in such a block, since their work is not the program's.
    """
    earlier = set(threading.enumerate())
    try:
        yield
    finally:
        _uncounted_threads.update(set(threading.enumerate()) - earlier)


def open_for_cpu(kind: int, config: int, cpu: int) -> int:
    """Open a perf event that counts all work on one CPU, and return its file descriptor.

    `kind` and `config` are perf_event_open's `type` and `config`. Raise `Unavailable` on failure.
    """
    descriptor: int = interposer().solvemeter_open_cpu_event(kind, config, cpu)
    if descriptor < 0:
        raise error_from_errno(-descriptor, paranoid_level=0)
    return descriptor


@contextmanager
def warmed_up() -> Iterator[None]:
    """Keep a dummy perf event open during the block, so that ranks open their events quickly.

    The kernel takes about 15 ms to open the first event on a node.
    """
    with ExitStack() as stack:
        with suppress(Unavailable):
            stack.callback(start(["perf::PAGE-FAULTS"]).close)
        yield


def error_from_errno(code: int, paranoid_level: int = 2) -> Unavailable:
    """Convert an errno of perf_event_open into an `Unavailable` error with a cause and a remedy.

    The interposer gives ENOSPC for more events than the CPU has free counters. `paranoid_level` is
    the highest value of kernel.perf_event_paranoid that permits the event.
    """
    if code in _FORBIDDEN:
        remedy = f"set kernel.perf_event_paranoid to {paranoid_level} or less"
        return Unavailable("permission denied", remedy)
    if code in _ABSENT:
        remedy = "use bare metal, or a VM with a virtual PMU"
        return Unavailable("the kernel offers no such event here", remedy)
    if code in _MALFUNCTIONS:
        return Malfunction(_MALFUNCTIONS[code])
    return Unavailable(_CAUSES.get(code) or os.strerror(code))
