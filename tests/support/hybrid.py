"""A made-up trace of one rank with two OpenMP threads."""

import numpy as np

from solvemeter.harness.records.configuration import TracedCommandConfig
from solvemeter.harness.records.result import Provenance, RankRow, SiteRow, TracedResult
from solvemeter.harness.storage.hdf5 import named_codes
from solvemeter.harness.storage.run_file import create_run_file


def write_hybrid(path, sampled=(2,) * 6, binding="0-1", on_cpu=1.0, cpu_seconds=1.0):
    """One rank has two threads. It computes alone for 0.6 s, and then in a region for 0.4 s.

    `sampled` has the sites of six samples. Site 1 is the region, site 2 is the line before it, and
    sites 3 and 4 are in the C library.
    """
    sites = [SiteRow(), SiteRow("main", "g.c", 9), SiteRow("main", "g.c", 8)]
    sites += [SiteRow(name, "", None, "/lib/libm.so.6") for name in ("sin", "exp")]
    rank = RankRow(0, "compute", "n", 1, binding, "", "", "", cpu_seconds, None, None, threads=2)
    with create_run_file(path) as writer:
        writer.add_rows(sites)
        writer.add_rows([rank])
        first = np.zeros(1, int)
        burst = {"rank": [0], "thread": [0], "start_seconds": [0.0], "end_seconds": [1.0]}
        burst |= {
            "phase": named_codes(first, ["main"]),
            "call": named_codes(first, ["MPI_Barrier"]),
        }
        writer.append("bursts", burst | {"call_seconds": [0.0], "cpu_seconds": [on_cpu]})
        region = {"rank": [0], "start_seconds": [0.6], "end_seconds": [1.0], "site": [1]}
        writer.append("parallel_regions", region | {"threads": [2], "level": [1]})
        for thread in 0, 1:
            locks = {"lock_seconds": [0.0], "lock_site": [0]}
            writer.append("thread_work", region | locks | {"thread": [thread]})
        samples = {"rank": [0] * 6, "thread": [0] * 6, "seconds": [0.1] * 6, "site": [*sampled]}
        writer.append("code_samples", samples | {"time_seconds": np.arange(6) / 10 + 0.05})
        result = TracedResult(status="completed", exit_code=0, ranks=1, threads=2, seconds=1.0)
        writer.add_records(TracedCommandConfig(command=("g",)), Provenance(), result)
    return path
