import ctypes
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from solvemeter.harness.counters import perf, selection
from solvemeter.harness.counters.base import Definition
from solvemeter.harness.interception.library import first_log_of_bursts, interposer
from solvemeter.harness.machine import field_of

READER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_longlong))
FAULTS = "perf::PAGE-FAULTS"
needs_perf = pytest.mark.skipif(
    bool(selection.counting_error(perf, [FAULTS])), reason="the kernel forbids perf"
)


def read(counters):
    values = (ctypes.c_longlong * (len(counters.events) + 1))()
    assert READER(counters.reader)(counters.handle, values) == 0
    return values[:-1]


def touch(pages):
    with mmap.mmap(-1, pages * mmap.PAGESIZE) as memory:
        memory[:: mmap.PAGESIZE] = bytes(pages)


@needs_perf
def test_sleeping_threads_cost_no_system_call_and_count_as_soon_as_they_wake():
    all_started = threading.Barrier(20)
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda _: all_started.wait(60), range(20)))
        with closing(perf.start([FAULTS])) as counters:
            reads = int(field_of("/proc/thread-self/io", "syscr") or pytest.skip("no I/O counts"))
            for _ in range(200):
                (before,) = read(counters)
            assert int(field_of("/proc/thread-self/io", "syscr")) - reads < 200 * 5
            pool.submit(touch, 1000).result()
            assert read(counters)[0] - before == pytest.approx(1000, abs=100)


@needs_perf
def test_solvemeters_own_threads_are_not_counted():
    with ThreadPoolExecutor(1) as pool:
        with perf.uncounted_threads():
            pool.submit(int).result()
        with closing(perf.start([FAULTS])) as counters:
            pool.submit(touch, 1000).result()
            assert read(counters)[0] < 100


@needs_perf
def test_a_value_is_the_weighted_sum_of_its_events():
    (faults,), (minor,) = (perf.define(e).weights for e in (FAULTS, "perf::MINOR-FAULTS"))
    definitions = Definition({faults: 4, minor: -1}, ""), Definition({minor: 1}, "")
    with closing(perf.start_defined(["triple", "single"], definitions)) as counters:
        touch(1000)
        assert read(counters) == pytest.approx([3000, 1000], rel=0.1)


def test_a_burst_that_ran_partly_on_another_kind_of_core_has_no_count():
    # The count and the time that was not counted, at the start and end of three bursts.
    readings = iter([(0, 0), (50, 0), (51, 0), (90, 10), (91, 10), (98, 10)])

    @READER
    def reader(_, values):
        values[0], values[1] = next(readings)
        return 0

    library = interposer()
    assert library.solvemeter_start(b"log", 1, False) == 0
    library.solvemeter_pause(0)
    library.solvemeter_count(reader, 0, 1)
    for _ in range(3):
        library.solvemeter_resume(0, 0)
        library.solvemeter_pause(0)
        Path("log").stat()  # A call shorter than 0.25 µs would not be followed by a reading.
    with Path("log").open("rb") as file:
        (rows,) = first_log_of_bursts(file).blocks()
    library.solvemeter_count(None, 0, 0)
    library.solvemeter_resume(0, 0)
    library.solvemeter_stop()
    assert rows["counts"][1:, 0].tolist() == [50, -1, 7]
