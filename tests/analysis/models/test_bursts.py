"""Derived figures, Paraver traces, and the model of IPC."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from solvemeter import load
from solvemeter.analysis.bursts import mean_concurrency, with_derived_columns
from solvemeter.analysis.formats.paraver import exporting as paraver_export
from solvemeter.analysis.formats.paraver.importing import import_trace
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.models.ipc import IpcModel, training_bursts
from solvemeter.analysis.models.ipc_evaluation import errors_percent
from solvemeter.benchmarks.run.training_kernels import BURSTS, KERNELS
from solvemeter.errors import InputError

from support.commands import FIXTURES, SOLVEMETER, on_ranks, refusal, result_of, shared_data

HEADER = "#Paraver (25/12/2026 at 10:00):9000000_ns:1(2):1:1(1:1),0\n"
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


def trace(source, output="trace.h5"):
    if isinstance(source, str):
        Path("given.prv").write_text(source)
    import_trace(Path("given.prv") if isinstance(source, str) else source, Path(output), Reading())
    return load(output)


def branchy_trace():
    """A trace whose IPC is 3 less ten times its share of branches."""
    lines = [HEADER]
    for burst, branches in enumerate(np.random.default_rng(0).integers(0, 2000, 300)):
        begin, cycles = 20_000 * burst, int(10_000 / (3 - branches / 1000))
        lines.append(f"1:1:1:1:1:{begin}:{begin + cycles}:1\n2:1:1:1:1:{begin}:42000050:0\n")
        lines.append(f"1:1:1:1:1:{begin + cycles}:{begin + 20_000}:13\n")
        lines.append(
            f"2:1:1:1:1:{begin + cycles}:42000050:10000:42000059:{cycles}:42000055:{branches}\n"
        )
    return "".join(lines)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), min_size=1, max_size=12))
def test_concurrency_is_the_mean_overlap(intervals):
    starts, lengths = np.array(intervals, float).T
    ends = starts + lengths
    overlaps = (np.minimum.outer(ends, ends) - np.maximum.outer(starts, starts)).clip(0)
    np.testing.assert_allclose(mean_concurrency(starts, ends), overlaps.sum(axis=1) / lengths)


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
    paraver_export.write(FIXTURES / "run-v1.h5", Path("run.prv"), force=False)
    ours, back = (
        d.tables["bursts"].sort("rank", "start_seconds")
        for d in (load(FIXTURES / "run-v1.h5"), trace(Path("run.prv")))
    )
    for column in ("rank", "start_seconds", "end_seconds", "perf::TASK-CLOCK"):
        np.testing.assert_allclose(back[column], ours[column], atol=1e-9)
    assert (back["call"] == ours["call"].replace("(phase end)", "(no MPI call)")).all()
    times = [int(line.split(":")[5]) for line in Path("run.prv").read_text().splitlines()[1:]]
    assert times == sorted(times)


def test_real_traces():
    bursts = trace(shared_data("paraver/epoch/epoch_4proc.prv.gz")).tables["bursts"]
    assert (
        2.10e9
        < (bursts["PAPI_TOT_CYC"] / (bursts["end_seconds"] - bursts["start_seconds"])).median()
        < 2.15e9
    )
    assert (
        trace(shared_data("paraver/imagemagick/omp2.prv.gz")).tables["bursts"]["PAPI_BR_INS"].max()
        < 1e10
    )
    assert (
        trace(next(shared_data("paraver/lulesh").glob("*.prv"))).attributes["result"]["ranks"] == 8
    )


def test_on_eight_ranks_the_model_halves_the_constants_error():
    for ranks in (1, 2, 4, 8):
        trace(shared_data(f"paraver/epoch/epoch_{ranks}proc.prv.gz"), f"{ranks}.h5")
    train, test = (training_bursts([Path(f"{n}.h5") for n in names], []) for names in ("124", "8"))
    model, constant = (
        IpcModel.fit(train).predict(test),
        np.average(train["ipc"], weights=train["seconds"]),
    )
    assert (
        errors_percent(test, model)["time_weighted"]
        <= errors_percent(test, constant)["time_weighted"] / 2
    )


def test_training_and_predicting_into_a_trace():
    trace(branchy_trace())
    rows = result_of("train ipc trace.h5 -o model.json")
    errors = {
        row["model"]: row["per_burst"] for row in rows if row["evaluation"] == "cross-validation"
    }
    assert errors["xgboost"] < 3 < 20 < errors["constant"]
    for model in ("model.json", FIXTURES / "model-v1-ipc.json"):
        assert (
            result_of("predict ipc", model, "given.prv", "-o", "out.prv", "--force")[
                "time_weighted"
            ]
            < 3
        )
    state, events = Path("out.prv").read_text().splitlines()[1:3]
    assert int(events.split(":")[9]) == pytest.approx(int(state.split(":")[6]), rel=0.05)
    assert "Predicted IPC" in Path("out.pcf").read_text()
    assert (
        trace(Path("out.prv"), "again.h5")
        .tables["bursts"]["ipc"]
        .equals(load("trace.h5").tables["bursts"]["ipc"])
    )


def test_a_file_without_counters_is_told_so():
    assert "has no hardware counters" in refusal("train ipc", FIXTURES / "run-v1.h5")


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
