"""Opening Linux's perf events, which interception/native/instruments.c does for every command."""

import ctypes
import errno
import os
from collections.abc import Sequence
from functools import partial

from solvemeter.errors import Unavailable
from solvemeter.harness.counters.base import Counting
from solvemeter.harness.interception.library import interposer, perf_group_reader


class _Event(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint32), ("config", ctypes.c_uint64))


def open_group(names: Sequence[str], encodings: Sequence[tuple[int, int]]) -> Counting:
    """Count all of the events on this thread, in user mode and without multiplexing."""
    count, library = len(encodings), interposer()
    descriptors = (ctypes.c_int * count)()
    events = (_Event * count)(*(_Event(*encoding) for encoding in encodings))
    group = library.solvemeter_open_perf_group(events, count, descriptors)
    close = partial(library.solvemeter_close_perf_group, descriptors, count)
    if min(descriptors) < 0:
        close()
        raise refusal(-min(descriptors))
    return Counting(tuple(names), perf_group_reader(), group, close)


def open_for_cpu(kind: int, config: int, cpu: int) -> int:
    descriptor: int = interposer().solvemeter_open_cpu_event(kind, config, cpu)
    if descriptor < 0:
        raise refusal(-descriptor, paranoid_level=0)
    return descriptor


def refusal(code: int, paranoid_level: int = 2) -> Unavailable:
    """Explain an errno of perf_event_open. ENOSPC is for a group that the CPU cannot hold."""
    if code in (errno.EACCES, errno.EPERM):
        remedy = f"set kernel.perf_event_paranoid to {paranoid_level} or less"
        return Unavailable("permission denied", remedy)
    if code in (errno.ENOENT, errno.EOPNOTSUPP, errno.ENODEV):
        remedy = "use bare metal, or a VM with a virtual PMU"
        return Unavailable("the kernel offers no such event here", remedy)
    if code == errno.ENOSPC:
        return Unavailable("the CPU has too few counters free")
    return Unavailable(os.strerror(code))
