"""The check of each counter source against kernels whose counts are known."""

import ctypes
import mmap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from solvemeter.benchmarks.doctor.checks import Check
from solvemeter.errors import Unavailable
from solvemeter.harness.counters.selection import CounterPlan, plan_counters
from solvemeter.kernels import _known

#: These are always checked, as they need no performance monitoring unit.
SOFTWARE_EVENTS = ("perf::PAGE-FAULTS", "perf::TASK-CLOCK")
_ROUNDS, _LONG_FACTOR = 20, 3
_Reader = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_longlong))


@dataclass(frozen=True)
class Kernel:
    """A kernel for which `run(length)` causes `length` times `events_per_unit` events.

    `events_per_unit` is 0 if it is not known on this architecture.
    """

    run: Callable[[int], None]
    length: int
    events_per_unit: int
    tolerance: float


def _touch_pages(count: int) -> None:
    """Write to `count` new pages, each of which faults once."""
    with mmap.mmap(-1, count * mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):  # A kernel without huge pages refuses this advice.
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(count)


def _spin(nanoseconds: int) -> None:
    """Use this much CPU time, according to the scheduler's clock for this thread."""
    end_ns = time.thread_time_ns() + nanoseconds
    while time.thread_time_ns() < end_ns:
        _known.chain(200)


def _mix(events_per_iteration: int) -> Kernel:
    return Kernel(_known.mix, 10**6, events_per_iteration, 0.02)


#: The kernel for each event, by the event's name in capitals.
KERNELS = {
    "PAPI_TOT_INS": _mix(_known.INSTRUCTIONS_PER_MIX),
    "PAPI_LD_INS": _mix(_known.LOADS_PER_MIX),
    "PAPI_SR_INS": _mix(_known.STORES_PER_MIX),
    "PAPI_BR_INS": _mix(_known.BRANCHES_PER_MIX),
    # These count speculative accesses too, of which a predictable loop makes almost none.
    **dict.fromkeys(("ZEN::LOADS_DISPATCHED", "ARM::LD_SPEC"), _mix(_known.LOADS_PER_MIX)),
    **dict.fromkeys(("ZEN::STORES_DISPATCHED", "ARM::ST_SPEC"), _mix(_known.STORES_PER_MIX)),
    "PAPI_TOT_CYC": Kernel(_known.chain, 20_000, _known.CYCLES_PER_CHAIN, 0.05),
    "PERF::PAGE-FAULTS": Kernel(_touch_pages, 200, 1, 0.02),
    "PERF::TASK-CLOCK": Kernel(_spin, 10**6, 1, 0.1),
}


def check_counters(source: str, events: Sequence[str]) -> Iterator[Check]:
    """Yield a check of each of `events`, and of the software events, as `source` counts them.

    The events are counted in the same sets as in a run. No other thread of this process may be busy
    meanwhile, since its events may be counted too.
    """
    software = [event for event in SOFTWARE_EVENTS if event.upper() not in map(str.upper, events)]
    for group in (events, software):
        plan = plan_counters(group, source)
        # A set may hold a similar event in place of one that the CPU lacks.
        for event in dict.fromkeys(chain(group, *plan.sets)):
            try:
                yield _check_event(source, plan, event)
            except Unavailable as error:
                yield Check(source, event, "not checked", str(error).removeprefix(f"{source}: "))


def _check_event(source: str, plan: CounterPlan, event: str) -> Check:
    """Compare an event's count with the known count, or raise `Unavailable` if either is lacking.

    The kernel runs at two lengths, and the difference cancels the cost of calling and reading.
    Interrupts and other work only add to a count, so the lower quartile of the rounds is taken.
    """
    if event in plan.refused:
        raise Unavailable(plan.refused[event])
    kernel = KERNELS.get(event.upper())
    if not kernel or not kernel.events_per_unit:
        raise Unavailable("it can be counted, but no kernel has a known count of it")
    lengths = kernel.length, _LONG_FACTOR * kernel.length
    with _counting(plan, event) as read:

        def count(length: int) -> int:
            before = read()
            kernel.run(length)
            return read() - before

        counts = [[count(length) for length in lengths] for _ in range(_ROUNDS)]
    short, long = np.quantile(counts, 0.25, axis=0, method="lower").tolist()
    known = kernel.events_per_unit * (lengths[1] - lengths[0])
    name = "the dependent chain's cycles" if kernel.run is _known.chain else "the known count"
    return Check.of_agreement(
        source, event, long - short, known, "", tolerance=kernel.tolerance, reference_name=name
    )


@contextmanager
def _counting(plan: CounterPlan, event: str) -> Iterator[Callable[[], int]]:
    """Start the plan's first set that has `event`, and yield a function that reads its count."""
    counters = plan.start(next(index for index, each in enumerate(plan.sets) if event in each))
    # After the counts, a reader may write the time for which the set was not counting.
    values = (ctypes.c_longlong * (len(counters.events) + 1))()

    def read() -> int:
        if event not in counters.events or _Reader(counters.reader)(counters.handle, values):
            raise Unavailable("it could not be read, as if another program had taken the counters")
        return int(values[counters.events.index(event)])

    try:
        yield read
    finally:
        counters.close()
