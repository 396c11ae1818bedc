"""Derived figures, Paraver traces, and the training kernels."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from solvemeter import load
from solvemeter.analysis.formats.paraver import exporting as paraver_export
from solvemeter.analysis.formats.paraver.labels import trace_files
from solvemeter.analysis.traces.bursts import with_derived_columns
from solvemeter.benchmarks.run.training_kernels import BURSTS, KERNELS
from solvemeter.errors import InputError

from support.bursts import HEADER, trace
from support.commands import FIXTURES, SOLVEMETER, on_ranks, shared_data

TRACE = f"""{HEADER}\
1:1:1:1:1:0:1000:1
2:1:1:1:1:0:42000050:0:42000059:0
2:1:1:1:1:400:42000050:100:42000059:100
1:1:1:1:1:1000:2000:13
2:1:1:1:1:1000:50000002:10:42000050:500:42000059:200
1:1:1:1:1:2000:3000:1
2:1:1:1:1:2000:50000002:0:42000050:77:42000059:77
2:1:1:1:1:3000:42000050:1000000000000000000:42000059:5
"""


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), min_size=1, max_size=12))
def test_concurrency_is_the_mean_overlap(intervals):
    starts, lengths = np.array(intervals, float).T
    ends = starts + lengths
    overlaps = (np.minimum.outer(ends, ends) - np.maximum.outer(starts, starts)).clip(0)
    bursts = pl.DataFrame({"rank": 0, "start_seconds": starts, "end_seconds": ends})
    derived = with_derived_columns(bursts, pl.DataFrame({"rank": [0], "node": ["a"]}))
    np.testing.assert_allclose(derived["node_concurrency"], overlaps.sum(axis=1) / lengths)


def test_ratios_are_missing_where_a_counter_is_and_nodes_are_apart():
    counters = {"PAPI_TOT_INS": 100, "PAPI_LD_INS": 30, "PAPI_SR_INS": [10, None], "PAPI_L1_DCM": 4}
    bursts = pl.DataFrame({"rank": [0, 1], "start_seconds": 0.0, "end_seconds": 1.0, **counters})
    derived = with_derived_columns(bursts, pl.DataFrame({"rank": [0, 1], "node": ["a", "b"]}))
    columns = ("ipc", "load_ratio", "l1_misses_per_access", "node_concurrency")
    assert derived.select(columns).rows() == [(None, 0.3, 0.1, 1), (None, 0.3, None, 1)]


def test_readings_within_a_burst_add_up_and_absurd_ones_are_dropped():
    data = trace(TRACE)
    assert data.tables["bursts"].select("call", "PAPI_TOT_INS", "ipc").rows() == [
        ("MPI_Allreduce", 600, 2),
        ("(no MPI call)", None, None),
    ]
    assert data.attributes["result"]["notes"][0].endswith(": 1")
    with pytest.raises(InputError, match="line 10"):
        trace(TRACE + "2:1:1:1:1:3000:42000050\n")


def test_a_run_exported_as_a_trace_reads_back_the_same():
    paraver_export.write(FIXTURES / "run-v1.h5", trace_files(Path("run.prv")))
    ours, back = (
        d.tables["bursts"].sort("rank", "start_seconds")
        for d in (load(FIXTURES / "run-v1.h5"), trace(Path("run.prv")))
    )
    for column in ("rank", "start_seconds", "end_seconds", "perf::TASK-CLOCK"):
        np.testing.assert_allclose(back[column], ours[column], atol=1e-9)
    assert (back["call"] == ours["call"].replace("(phase end)", "(no MPI call)")).all()
    times = [int(line.split(":")[5]) for line in Path("run.prv").read_text().splitlines()[1:]]
    assert times == sorted(times)


@pytest.mark.fits
def test_real_traces():
    bursts = trace(shared_data("paraver/epoch/epoch_4proc.prv.gz")).tables["bursts"]
    assert (
        2.10e9
        < (bursts["PAPI_TOT_CYC"] / (bursts["end_seconds"] - bursts["start_seconds"])).median()
        < 2.15e9
    )
    assert bursts["ipc"].null_count() == 4
    magick = trace(shared_data("paraver/imagemagick/omp2.prv.gz"))
    for event in ("PAPI_BR_INS", "PAPI_L3_TCM"):
        assert magick.tables["bursts"].filter(pl.col(event) > pl.col("PAPI_TOT_INS")).is_empty()
        assert event in magick.attributes["result"]["notes"][-1]
    assert magick.tables["bursts"]["ipc"].count() > 55_000
    assert (
        trace(next(shared_data("paraver/lulesh").glob("*.prv"))).attributes["result"]["ranks"] == 8
    )


@pytest.mark.parametrize(
    ("more", "is_kept"),
    [
        ("42000055:500", True),
        ("42000055:501", False),
        ("42000008:200", True),
        ("42000008:201", False),
    ],
)
def test_a_burst_cannot_have_more_branches_than_instructions_or_misses_than_cycles(more, is_kept):
    lines = "1:1:1:1:1:0:1000:1\n2:1:1:1:1:0:42000050:0\n2:1:1:1:1:1000:42000050:500:42000059:200:"
    data = trace(HEADER + lines + more)
    assert data.tables["bursts"]["ipc"].to_list() == [2.5 if is_kept else None]
    assert any("no CPU" in note for note in data.attributes["result"]["notes"]) != is_kept


@pytest.mark.slow
def test_the_training_kernels():
    assert {len(list(kernel(size))) for kernel in KERNELS.values() for size in (1, 5000)} == {
        BURSTS + 1
    }
    assert (
        on_ranks(2, *SOLVEMETER, "kernel", "branch", "--size", 999, "-o", "run.h5").returncode == 0
    )
    assert (
        len(load("run.h5").tables["bursts"].filter(phase="branch", call="MPI_Barrier"))
        == 2 * BURSTS
    )
