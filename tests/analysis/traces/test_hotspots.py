from pathlib import Path

import numpy as np
import pytest

from solvemeter.analysis.traces.calls import Calls
from solvemeter.analysis.traces.hotspots import Hotspot, computation_samples, find_hotspots
from solvemeter.analysis.traces.span import EVERYTHING
from solvemeter.harness.records.configuration import TracedCommandConfig
from solvemeter.harness.records.result import PhaseRow, Provenance, SiteRow, TracedResult
from solvemeter.harness.storage.hdf5 import named_codes
from solvemeter.harness.storage.run_file import create_run_file

RUN = Path("t.h5")
SITES = {
    "unknown": SiteRow(),
    "force": SiteRow("force", "a.c", 5, "/app"),
    "force's loop": SiteRow("force", "a.c", 7, "/app"),
    "another force": SiteRow("force", "b.c", 5, "/app"),
    "memcpy": SiteRow("memcpy", library="/lib/libc.so.6"),
    "kernel": SiteRow("(kernel)"),
    "openmp": SiteRow(library="/numpy.libs/libgomp-6a29c32d.so.1"),
    "blas pool": SiteRow("blas_thread_server", library="/lib/libopenblas.so.0"),
    "blas": SiteRow("dgemm_kernel", library="/lib/libopenblas.so.0"),
    "mpi": SiteRow(library="/lib/libopen-pal.so.80"),
    "interposer": SiteRow(library="/libsolvemeter_interposer.so"),
}


def write_run(samples):
    """Each sample is a thread, a time and a site on rank 1, and stands for a second.

    There, thread 0 is in a call from 2 s to 3 s, polls from 4 s to 5 s, and enters a call that
    never returns at 8 s. Thread 1 is in a call from 6 s to 7 s. Rank 0 is always in a call.
    """
    threads, times, sites = zip(*samples, strict=True)
    with create_run_file(RUN) as writer:
        calls = {"rank": [0, 1, 1, 1, 1], "thread": [0, 0, 0, 0, 1], "calls": [1, 1, 99, 1, 1]}
        calls |= {"end_seconds": [0.0, 2, 4, 8, 6], "call_seconds": [10, 1, 1, np.nan, 1]}
        calls |= {"start_seconds": [0.0, 0, 3, 5, 0], "phase": named_codes(np.zeros(5), ["main"])}
        calls |= {"call": named_codes(np.zeros(5), ["MPI_Test"]), "site": [1] * 5}
        writer.append("bursts", calls)
        writer.add_rows([PhaseRow("main", 0, 0, 10, None, False, False)])
        rows = {"rank": [1] * len(times), "thread": threads, "time_seconds": np.array(times, float)}
        rows |= {"seconds": np.ones(len(times)), "site": [list(SITES).index(s) for s in sites]}
        writer.append("code_samples", rows)
        writer.add_rows(list(SITES.values()))
        result = TracedResult(status="completed", exit_code=0)
        writer.add_records(TracedCommandConfig(command=("app",)), Provenance(), result)
    return Calls(RUN, EVERYTHING)


@pytest.mark.parametrize(
    ("samples", "kept_times"),
    [
        ([(0, 1, "force"), (0, 2.5, "memcpy"), (0, 3.5, "memcpy"), (0, 9, "force")], [1, 3.5]),
        ([(1, 2.5, "force"), (1, 6.5, "memcpy"), (2, 6.6, "force")], [2.5, 6.6]),
        ([(0, 4.1, "force"), (0, 4.2, "memcpy"), (0, 4.3, "kernel")], [4.1]),
        ([(0, 1, "interposer"), (2, 2, "openmp"), (2, 3, "blas pool"), (2, 4, "blas")], [4]),
        ([(2, 1, "openmp"), (0, 1.5, "force"), (2, 2, "kernel"), (2, 3, "force")], [1.5, 3]),
        ([(0, 1, "kernel"), (0, 2.5, "mpi"), (2, 3, "kernel"), (2, 4, "mpi")], [1]),
        ([(0, 1, "openmp"), (0, 1.2, "kernel"), (0, 1.4, "force")], [1.2, 1.4]),
    ],
    ids=["calls", "threads", "polls", "pools", "idle kernel", "MPI's kernel", "I/O"],
)
def test_only_computation_is_kept(samples, kept_times):
    assert computation_samples(write_run(samples))["time_seconds"].tolist() == kept_times


def test_a_hotspot_sums_its_function_and_names_its_hottest_line():
    sites = ["force", "force's loop", "force's loop", "another force", "another force", "unknown"]
    calls = write_run([(2, time, site) for time, site in enumerate(sites)] + [(2, 11, "memcpy")])
    assert find_hotspots(calls, computation_samples(calls)) == [
        Hotspot("force", 3, "a.c", 7, "/app"),
        Hotspot("force", 2, "b.c", 5, "/app"),
        Hotspot("(unknown code)", 1),
    ]
