"""Hardware counters through Linux's perf events, which also work on CPUs that PAPI does not know.

The system calls are in interception/native/instruments.c, which traced commands use too.
"""

import ctypes
import errno
import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from solvemeter.errors import Unavailable
from solvemeter.harness.counters.base import ActiveCounters
from solvemeter.harness.interception.library import interposer, perf_group_reader
from solvemeter.harness.machine import cpu_description

_HARDWARE, _SOFTWARE, _CACHE, _RAW = 0, 1, 3, 4
_WRITES, _MISSES = 1 << 8, 1 << 16

# The kernel's closest generic event for each name. docs/explanation/counters.md has the details.
_EVENTS = {
    "PAPI_TOT_CYC": (_HARDWARE, 0),
    "PAPI_TOT_INS": (_HARDWARE, 1),
    "PAPI_L3_TCM": (_HARDWARE, 3),
    "PAPI_BR_INS": (_HARDWARE, 4),
    "PAPI_BR_MSP": (_HARDWARE, 5),
    "PAPI_REF_CYC": (_HARDWARE, 9),
    "PAPI_LD_INS": (_CACHE, 0),
    "PAPI_SR_INS": (_CACHE, _WRITES),
    "PAPI_L1_DCM": (_CACHE, _MISSES),
    "PERF::CPU-CLOCK": (_SOFTWARE, 0),
    "PERF::TASK-CLOCK": (_SOFTWARE, 1),
    "PERF::PAGE-FAULTS": (_SOFTWARE, 2),
    "PERF::MINOR-FAULTS": (_SOFTWARE, 5),
    "PERF::MAJOR-FAULTS": (_SOFTWARE, 6),
}
# Names that are refused on a CPU family, with what the kernel's generic event counts there instead.
_MISLEADING = {
    "AMD": {"PAPI_L3_TCM": "L2 misses", "PAPI_LD_INS": "all L1 accesses"},
    "Arm": {
        "PAPI_L3_TCM": "L1 misses",
        "PAPI_LD_INS": "all L1 accesses",
        "PAPI_SR_INS": "all L1 accesses",
        "PAPI_BR_INS": "only taken branches, in some kernels",
    },
    "POWER": {"PAPI_L3_TCM": "L1 misses"},
}


class _Event(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint32), ("config", ctypes.c_uint64))


def start(events: Sequence[str]) -> ActiveCounters:
    """Start counting `events` on this thread through perf, or raise `Unavailable`."""
    return _open_group(events, list(map(encode, events)))


def encode(event: str) -> tuple[int, int]:
    """Return perf_event_open's `type` and `config` for an event name, or raise `Unavailable`.

    A name such as `r01c2` is a raw event in hexadecimal. A name is also refused if the kernel's
    event counts something else on this CPU family.
    """
    event = event.upper()
    if re.fullmatch("R[0-9A-F]{1,16}", event):
        return _RAW, int(event[1:], 16)
    if event not in _EVENTS:
        raise Unavailable("the kernel has no generic event of this name")
    if instead := _MISLEADING.get(family := _cpu_family(), {}).get(event):
        raise Unavailable(f"on {family} the kernel's generic event counts {instead}")
    return _EVENTS[event]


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

    ENOSPC stands for a group with more events than the CPU has free counters. `paranoid_level` is
    the highest value of kernel.perf_event_paranoid that permits the event.
    """
    if code in (errno.EACCES, errno.EPERM):
        remedy = f"set kernel.perf_event_paranoid to {paranoid_level} or less"
        return Unavailable("permission denied", remedy)
    if code in (errno.ENOENT, errno.EOPNOTSUPP, errno.ENODEV):
        remedy = "use bare metal, or a VM with a virtual PMU"
        return Unavailable("the kernel offers no such event here", remedy)
    if code == errno.ENOSPC:
        return Unavailable("the CPU has too few counters free")
    return Unavailable(os.strerror(code))


def _open_group(names: Sequence[str], encodings: Sequence[tuple[int, int]]) -> ActiveCounters:
    """Open perf events as one group that counts on this thread, in user mode, unmultiplexed."""
    count, library = len(encodings), interposer()
    descriptors = (ctypes.c_int * count)()
    events = (_Event * count)(*(_Event(*encoding) for encoding in encodings))
    group = library.solvemeter_open_perf_group(events, count, descriptors)
    close = partial(library.solvemeter_close_perf_group, descriptors, count)
    if min(descriptors) < 0:
        close()
        raise error_from_errno(-min(descriptors))
    return ActiveCounters(tuple(names), perf_group_reader(), group, close)


def _cpu_family() -> str:
    if "AuthenticAMD" in cpu_description("vendor_id"):
        return "AMD"
    return {"aarch64": "Arm", "ppc64le": "POWER"}.get(platform.machine(), "")
