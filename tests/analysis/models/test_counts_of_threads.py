"""What is derived from counts that cover several threads, on runs whose truth is known."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from solvemeter.analysis.formats.paraver import exporting
from solvemeter.analysis.models.ipc.bursts import CONCURRENCY, bursts_of, training_bursts
from solvemeter.analysis.models.ipc.model import IpcModel
from solvemeter.analysis.traces.studies import scaling_series
from solvemeter.analysis.traces.totals import part_totals
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import ProgramConfig
from solvemeter.harness.records.result import EventRow, ParallelResult, Provenance
from solvemeter.harness.storage.hdf5 import named_codes
from solvemeter.harness.storage.run_file import create_run_file, read_run

from support.bursts import trace

HERTZ, BURSTS, SECONDS = 2e9, 40, 0.01


def run(name, threads, cpus=("x",), overlaps=False):
    """Write a run with a rank on each CPU. With None for `threads`, only one thread is counted.

    With `overlaps`, the other threads compute as much again during the MPI calls.
    """
    starts, cycles = (
        2 * SECONDS * np.arange(BURSTS),
        np.full(BURSTS, HERTZ * SECONDS * (threads or 1)),
    )
    counts = {"PAPI_TOT_CYC": cycles, "PAPI_TOT_INS": 2 * cycles, "PAPI_BR_INS": cycles / 10}
    table = {"start_seconds": starts, "end_seconds": starts + SECONDS}
    calls = ["MPI_Barrier", "(other threads)"]
    table |= {"call": named_codes(np.zeros(BURSTS, int), calls), "thread": np.zeros(BURSTS, int)}
    table |= {"part": named_codes(np.zeros(BURSTS, int), ["update"])}
    table |= dict.fromkeys(("cpu_seconds", "call_seconds"), np.full(BURSTS, SECONDS))
    table |= {f"counters/{event}": values for event, values in counts.items()}
    if threads:
        table["counted_cpu_seconds"] = np.full(BURSTS, SECONDS * threads)
    others = {name: table[name] + SECONDS for name in ("start_seconds", "end_seconds")}
    others |= {"call": named_codes(np.ones(BURSTS, int), calls), "thread": np.ones(BURSTS, int)}
    others |= {"call_seconds": np.zeros(BURSTS)}
    with create_run_file(Path(name)) as writer:
        for rank, cpu in enumerate(cpus):
            for rows in [table, table | others][: 1 + overlaps]:
                writer.tables["bursts"].append({"rank": np.full(BURSTS, rank)} | rows)
            writer.tables["ranks"].append_rows([{"rank": rank, "node": f"n{rank}", "cpu": cpu}])
        writer.add_rows([EventRow(event, "perf", True, "") for event in counts])
        efficiencies = {
            "parallel_efficiency": 0.5,
            "load_balance": 1,
            "communication_efficiency": 0.5,
        }
        result = ParallelResult(status="completed", ranks=len(cpus), **efficiencies)
        writer.add_records(ProgramConfig(command=("app",), parameters={}), Provenance(), result)
    return Path(name)


def test_the_models_clock_is_one_threads_and_its_concurrency_counts_cores():
    bursts = training_bursts([run("four.h5", 4)], [])
    assert bursts[CONCURRENCY].to_numpy() == pytest.approx(4, rel=1e-3)
    model = IpcModel.train(bursts, ["PAPI_BR_INS"], "stack", 0)
    assert model.cycles_per_second == pytest.approx(HERTZ, rel=1e-3)
    without_cycles = bursts_of(run("two.h5", 2)).with_columns(PAPI_TOT_CYC=pl.lit(None, pl.Float64))
    seconds = model.predict(without_cycles)["predicted_seconds"].to_numpy()
    assert seconds == pytest.approx(SECONDS, rel=0.01)


def test_a_model_pools_counts_of_one_thread_only_with_those_of_unthreaded_ranks():
    assert len(training_bursts([run("old.h5", None), run("one.h5", 1)], [])) == 2 * BURSTS
    with pytest.raises(InputError, match=r"four\.h5 cover several threads.*old\.h5 cover only one"):
        training_bursts([Path("old.h5"), run("four.h5", 4)], [])


def test_a_model_does_not_take_a_job_on_two_kinds_of_cpu_for_one():
    with pytest.raises(InputError, match="from EPYC and Xeon"):
        training_bursts([run("mixed.h5", 1, ["Xeon", "EPYC"])], [])


@pytest.mark.parametrize(
    ("first", "second", "expected"), [(4, 2, 1), (None, 1, 1), (None, 2, np.nan)]
)
def test_more_threads_are_no_faster_clock(first, second, expected):
    (series,) = scaling_series([run("a.h5", first), run("b.h5", second, ["x", "x"])])
    metrics = series.metrics()
    for name in ("frequency_scalability", "ipc_scalability"):
        assert metrics[name][1] == pytest.approx(expected, rel=1e-3, nan_ok=True)


def test_what_other_threads_compute_during_calls_is_in_the_totals_of_counts_but_not_of_times():
    (series,) = scaling_series([run("a.h5", 2, overlaps=True), run("b.h5", 2, ["x", "x"])])
    for name in ("instruction_scalability", "frequency_scalability"):
        assert series.metrics()[name][1] == pytest.approx(1, rel=1e-3)
    assert series.metrics()["computation_scalability"][1] == pytest.approx(0.5)
    (part,) = part_totals(Path("a.h5"), ["PAPI_TOT_CYC"])
    assert (part.seconds, part.cpu_seconds) == pytest.approx([BURSTS * SECONDS] * 2)
    assert part.counters["PAPI_TOT_CYC"] == pytest.approx(4 * HERTZ * BURSTS * SECONDS)


def test_a_paraver_trace_says_that_its_counts_cover_all_threads_and_keeps_their_time():
    source = run("four.h5", 4, overlaps=True)
    exporting.write(source, [Path(f"out.{end}") for end in ("prv", "pcf", "row")])
    assert "42000059 PAPI_TOT_CYC [all threads of the rank]" in Path("out.pcf").read_text()
    trace(Path("out.prv"))
    bursts, imported = bursts_of(Path("trace.h5")), read_run(Path("trace.h5"), ["events"])
    assert bursts["counted_cpu_seconds"].to_numpy() == pytest.approx(4 * SECONDS)
    assert bursts["PAPI_TOT_CYC"].sum() == pytest.approx(8 * HERTZ * BURSTS * SECONDS)
    assert set(imported.counted_events()) == {"PAPI_TOT_CYC", "PAPI_TOT_INS", "PAPI_BR_INS"}
    assert (imported.result.ranks, imported.result.counter_scope) == (1, "threads")
