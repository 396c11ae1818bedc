"""Counters straight from the kernel, which knows every CPU that it runs on."""

import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import perf_event
from solvemeter.harness.counters.base import Counting
from solvemeter.harness.machine import cpu_description

_HARDWARE, _SOFTWARE, _CACHE, _RAW = 0, 1, 3, 4
_WRITES, _MISSES = 1 << 8, 1 << 16

# The kernel's nearest generic event for each name; docs/counters.md says where they differ.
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
# What the generic event counts instead, where it would stand under a wrong name.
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


def start(events: Sequence[str]) -> Counting:
    return perf_event.open_group(events, list(map(encode, events)))


@contextmanager
def kept_ready() -> Iterator[None]:
    """A node's first event takes the kernel some 15 ms to open. With this one, no rank's does."""
    with ExitStack() as stack:
        with suppress(Unavailable):
            stack.callback(start(["perf::PAGE-FAULTS"]).close)
        yield


def encode(event: str) -> tuple[int, int]:
    """The kernel's type and config for a name."""
    event = event.upper()
    if re.fullmatch("R[0-9A-F]{1,16}", event):
        return _RAW, int(event[1:], 16)
    if event not in _EVENTS:
        raise Unavailable("the kernel has no generic event of this name")
    if instead := _MISLEADING.get(family := _cpu_family(), {}).get(event):
        raise Unavailable(f"on {family} the kernel's generic event counts {instead}")
    return _EVENTS[event]


def _cpu_family() -> str:
    if "AuthenticAMD" in cpu_description("vendor_id"):
        return "AMD"
    return {"aarch64": "Arm", "ppc64le": "POWER"}.get(platform.machine(), "")
