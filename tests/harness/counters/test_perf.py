import os
import platform
import struct
from pathlib import Path

import pytest

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import perf
from solvemeter.harness.interception.library import interposer, perf_group_reader
from solvemeter.harness.interception.logs import ThreadLog


@pytest.mark.parametrize("machine", ["aarch64", "ppc64le"])
def test_generic_cache_misses_do_not_pass_for_l3_misses(monkeypatch, machine):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(perf, "cpu_description", lambda _: "")
    with pytest.raises(Unavailable, match="counts L1 misses"):
        perf.start(["PAPI_L3_TCM"])


def test_a_burst_that_ran_partly_on_another_kind_of_core_has_no_count():
    reading, writing = os.pipe()
    # The time enabled, the time running and the count, at the start and end of three bursts.
    bursts = [(0, 0, 0), (10, 10, 50), (11, 11, 51), (30, 20, 90), (31, 21, 91), (40, 30, 98)]
    library = interposer()
    assert library.solvemeter_start(b"log", 1, False) == 0
    library.solvemeter_pause(0)
    library.solvemeter_count(perf_group_reader(), reading, 1)
    for number, values in enumerate(bursts):
        os.write(writing, struct.pack("4Q", 1, *values))
        library.solvemeter_pause(0) if number % 2 else library.solvemeter_resume(0, 0)
    with Path("log").open("rb") as file:
        (rows,) = ThreadLog(file, library.solvemeter_log(0)).blocks()
    library.solvemeter_count(None, 0, 0)
    library.solvemeter_resume(0, 0)
    library.solvemeter_stop()
    assert rows["counts"][1:, 0].tolist() == [50, -1, 7]
