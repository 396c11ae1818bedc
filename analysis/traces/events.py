"""Classifying hardware events by name, and detecting counts that no CPU can produce."""

import re
from collections.abc import Mapping

import numpy as np

INSTRUCTIONS, CYCLES = "PAPI_TOT_INS", "PAPI_TOT_CYC"
#: No CPU completes more instructions per cycle than this.
MAX_IPC = 16

_MEASURES_TIME = re.compile(
    r"CYC|CLK|CLOCK|TIME|STAL|SLOTS|TOPDOWN|ENERGY|MSR_(TSC|[AMP]PERF)|^PAPI_.*_(.CY|STL|IDL)$",
    re.I,
)
_CACHE_MISS = re.compile(r"^PAPI_L\d_([DIT]CM|LDM|STM)$|(CACHE|LLC|L\d).*(MISS|REFILL)", re.I)
_AT_MOST_ONE_A_CYCLE = re.compile(r"PAPI_(L\d_([DIT]CM|LDM|STM)|TLB_..|RES_STL)|RESOURCE_STALLS")
_AT_MOST_ONE_AN_INSTRUCTION = re.compile(r"PAPI_BR_\w+")


def describes_work(event: str) -> bool:
    """Return whether an event characterises a burst's work, as cache misses and branches do.

    Clocks and stalls do not, because they measure how long the work took. The instruction count is
    excluded too.

    >>> events = ("PAPI_REF_CYC", "PAPI_MEM_WCY", "perf::TASK-CLOCK", "PAPI_L1_STM")
    >>> [describes_work(event) for event in events]
    [False, False, False, True]
    """
    return event != INSTRUCTIONS and not _MEASURES_TIME.search(event)


def is_cache_miss(event: str) -> bool:
    return bool(_CACHE_MISS.search(event))


def are_impossible(counts: Mapping[str, np.ndarray], bursts: int) -> np.ndarray:
    """Return a mask of the bursts whose counts are negative or contradict each other.

    `counts` maps each event to an array of length `bursts`. NaN contradicts nothing. Cache misses
    are limited by the cycles and not by the instructions, because one `rep movs` can miss many
    times.
    """
    instructions, cycles = (counts.get(event, np.nan) for event in (INSTRUCTIONS, CYCLES))
    impossible = np.zeros(bursts, bool) | (instructions > MAX_IPC * cycles)
    for event, values in counts.items():
        impossible |= values < 0
        if _AT_MOST_ONE_A_CYCLE.fullmatch(event):
            impossible |= values > cycles
        if _AT_MOST_ONE_AN_INSTRUCTION.fullmatch(event):
            impossible |= values > instructions
    return impossible
