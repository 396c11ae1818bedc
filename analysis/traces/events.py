"""Classifying hardware events by name, and detecting counts that no CPU can produce."""

import re
from collections.abc import Mapping

import numpy as np

from solvemeter.harness.records.result import COUNTED_CPU

INSTRUCTIONS, CYCLES = "PAPI_TOT_INS", "PAPI_TOT_CYC"
#: No CPU completes more instructions per cycle than this.
MAX_IPC = 16
#: The counter that carries the column `counted_cpu_seconds` in a Paraver trace, in nanoseconds.
THREADS_CPU_NS = "THREADS_CPU_TIME_NS"
#: If more threads than this are busy on average, their counts are not those of a single thread.
SEVERAL_THREADS = 1.05
# The counted CPU time of a burst includes up to this much for reading the counters.
_READING_SECONDS = 5e-6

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


def busy_threads(columns: Mapping[str, np.ndarray], seconds: np.ndarray) -> np.ndarray:
    """Return the mean number of threads that added to each burst's counts, which is at least 1.

    `seconds` has the bursts' durations. The result is 1 where `columns` has no counted CPU time,
    since the counts are then those of the burst's own thread.

    >>> busy_threads({COUNTED_CPU: np.array([8, 1, np.nan])}, np.full(3, 2.0)).round(3).tolist()
    [4.0, 1.0, 1.0]
    """
    cpu_seconds = columns.get(COUNTED_CPU, np.nan)
    return np.fmax(1, (cpu_seconds - _READING_SECONDS) / np.where(seconds > 0, seconds, np.nan))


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
