"""Linux's perf_event_open system call."""

import ctypes
import errno
import fcntl
import os
import platform
import struct
import sys

from solvemeter.errors import Unavailable

_SYSTEM_CALLS = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "ppc64le": 319}
_ATTRIBUTES = struct.Struct("=IIQ16xQQ16x")  # type, size, config, read_format, flags
_CLOSE_ON_EXEC = 8
_ENABLE = 0x2400
_READ_GROUP_AND_TIMES = 8 | 1 | 2
_DISABLED, _PINNED, _USER_MODE_ONLY = 1, 4, 32 | 64


def open_for_thread(kind: int, config: int, leader: int | None) -> int:
    """A user-mode counter. A group is pinned, so it is never multiplexed."""
    flags = _USER_MODE_ONLY | (_DISABLED | _PINNED if leader is None else 0)
    group = -1 if leader is None else leader
    return _open(kind, config, _READ_GROUP_AND_TIMES, flags, 0, -1, group, 2)


def enable(descriptor: int) -> None:
    """POWER marks a request that has no argument; the others leave its direction at 0."""
    direction = 1 << 29 if platform.machine() == "ppc64le" else 0
    fcntl.ioctl(descriptor, direction | _ENABLE, 0)


def open_for_cpu(kind: int, config: int, cpu: int) -> int:
    return _open(kind, config, 0, 0, -1, cpu, -1, 0)


def _open(
    kind: int, config: int, read_format: int, flags: int, pid: int, cpu: int, group: int, level: int
) -> int:
    number = _SYSTEM_CALLS.get(platform.machine())
    if number is None or sys.platform != "linux":
        raise Unavailable("perf_event_open is not supported on this platform")
    attributes = _ATTRIBUTES.pack(kind, _ATTRIBUTES.size, config, read_format, flags)
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(
        ctypes.c_long(number),
        ctypes.create_string_buffer(attributes),
        *map(ctypes.c_long, (pid, cpu, group, _CLOSE_ON_EXEC)),
    )
    if descriptor >= 0:
        return descriptor
    raise refusal(ctypes.get_errno(), level)


def refusal(code: int, paranoid_level: int = 2) -> Unavailable:
    """What an errno of the system call means. ENOSPC is for a group that the CPU cannot hold."""
    if code in (errno.EACCES, errno.EPERM):
        remedy = f"set kernel.perf_event_paranoid to {paranoid_level} or less"
        return Unavailable("permission denied", remedy)
    if code in (errno.ENOENT, errno.EOPNOTSUPP, errno.ENODEV):
        remedy = "use bare metal, or a VM with a virtual PMU"
        return Unavailable("the kernel offers no such event here", remedy)
    if code == errno.ENOSPC:
        return Unavailable("the CPU has too few counters free")
    return Unavailable(os.strerror(code))
