"""The IPC model's form, and how it treats another concurrency or another CPU."""

import gzip
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from solvemeter.analysis.models.ipc import bursts as ipc_bursts
from solvemeter.analysis.models.ipc.bursts import CONCURRENCY, choose_features, training_bursts
from solvemeter.analysis.models.ipc.evaluation import Trial, errors_percent
from solvemeter.analysis.models.ipc.model import IpcModel
from solvemeter.analysis.models.ipc.prediction import predict_file
from solvemeter.analysis.report.ipc_chapter import saved_model_chapter
from solvemeter.errors import InputError
from solvemeter.harness.records.result import Provenance

from support.bursts import branchy_trace, stacked_rows, table, trace
from support.commands import FIXTURES, refusal


def bursts_on(concurrencies, cycles):
    """Make a file of one application for each concurrency. `cycles` gives those of a burst."""
    paths = []
    for ranks in concurrencies:
        rows = stacked_rows(1, 60, seed=ranks).with_columns(concurrency=pl.lit(ranks))
        noise = pl.Series(np.random.default_rng(ranks).lognormal(0, 0.02, len(rows)))
        rows = rows.with_columns(PAPI_TOT_CYC=(cycles * noise).round())
        rows = rows.with_columns(seconds=pl.col("PAPI_TOT_CYC") / 2e9)
        paths.append(table(rows, f"{ranks}.h5"))
    return training_bursts(paths, [])


def trained_on(bursts):
    Trial(bursts, choose_features(bursts, [])).train().save(Path("model.json"))
    return IpcModel.load(Path("model.json"))


def widths(model, bursts, concurrencies):
    moved = (bursts[:1].with_columns(pl.lit(each).alias(CONCURRENCY)) for each in concurrencies)
    return [
        model.predict(each).select(pl.col("high_ipc") / pl.col("low_ipc")).item() for each in moved
    ]


def test_intervals_widen_with_the_distance_and_hold_where_contention_begins_beyond_the_data():
    saturating = 5e5 * (pl.col("concurrency") / 4).clip(1) ** 0.45
    model = trained_on(bursts := bursts_on([2, 4], saturating))
    below, least, most, twice, four_times = widths(model, bursts, [1.0, 2.0, 4.0, 8.0, 16.0])
    assert below > least == pytest.approx(most)
    assert (twice, four_times) == pytest.approx((2 * most, 4 * most))
    assert errors_percent(model.predict(bursts_on([16], saturating)))["coverage"] > 90


def test_intervals_widen_faster_where_held_out_traces_ask_for_it():
    model = trained_on(bursts_on([1, 2], 5e5 * pl.col("concurrency") ** 0.9))
    assert model.reach.growth_above == pytest.approx(0.9, abs=0.1)


@pytest.mark.parametrize("version", [2, 3])
def test_the_intervals_of_a_stored_model_widen_too(version):
    trace(branchy_trace())
    bursts = training_bursts([Path("trace.h5")], [])
    near, far = widths(IpcModel.load(FIXTURES / f"model-v{version}-ipc.json"), bursts, [1.0, 4.0])
    assert far == pytest.approx(4 * near)


@pytest.mark.slow
def test_held_out_traces_choose_between_the_stack_and_trees_alone():
    additive = 3e5 + 15 * pl.col("PAPI_BR_MSP") + 600 * pl.col("PAPI_L3_TCM")
    assert trained_on(bursts_on([1, 2, 3], additive)).known.plain_share == 0

    # No stack has an event that saves cycles, and the trees of its remainder blur a sharp step.
    stepped = pl.when(pl.col("PAPI_L3_TCM") < 750).then(2e6).otherwise(4e5)
    model = trained_on(bursts_on([1, 2, 3], stepped))
    assert (model.known.plain_share, model.unseen.plain_share) == (1, 0)
    assert errors_percent(model.predict(bursts_on([4], stepped)))["per_burst"] < 10


def test_bursts_of_another_cpu_need_the_model_to_be_named(monkeypatch):
    def run_on(cpu):
        def read(*arguments, read_run=ipc_bursts.read_run):
            run = read_run(*arguments)
            return replace(run, provenance=Provenance(cpu=cpu))

        monkeypatch.setattr(ipc_bursts, "read_run", read)

    trace(branchy_trace())
    run_on("Old CPU")
    model, source = trained_on(training_bursts([Path("trace.h5")], [])), Path("trace.h5")
    assert predict_file(model, source, Path("same.csv"), False, None, None)[-1] == []
    run_on("New CPU")
    for output in ("other.csv", "other.prv"):
        with pytest.raises(InputError, match=r"ran on New CPU.*--stand-in 'Old CPU'"):
            predict_file(model, source, Path(output), False, None, None)
    with pytest.raises(InputError, match="ran on New CPU"):
        saved_model_chapter([source], Path("model.json"))
    notes = predict_file(model, source, Path("other.csv"), False, None, "Old CPU")[-1]
    assert notes[0].startswith("stand-in")


def test_no_output_replaces_a_file_that_is_read():
    Path("given.prv").write_text(branchy_trace())
    Path("given.pcf").write_text("")
    model = shutil.copy(FIXTURES / "model-v3-ipc.json", "model.row")
    for output in ("given", "model.prv"):  # These would write given.prv and model.row.
        assert "input" in refusal("predict ipc", model, "given.prv", "--force", "-o", output)
    Path("runs").mkdir()
    trace(Path("given.prv"), "runs/run.h5")
    assert "input" in refusal("train ipc runs --force -o runs/run.h5")


def perf_intervals(percent):
    """Make up 30 intervals of perf stat, whose counters ran for this share of the time."""
    counts = {"instructions": 9000, "cycles": 6000, "branch-misses": 20}
    return "".join(
        f"{second}.000000000,{count + second},,{event},1000,{percent}.00,,\n"
        for second in range(1, 31)
        for event, count in counts.items()
    )


def test_a_file_that_was_not_imported_is_told_its_importer():
    Path("run.prv.gz").write_bytes(gzip.compress(branchy_trace().encode()))
    Path("perf.txt").write_text(perf_intervals(100))
    stacked_rows().write_csv("rows.csv")
    importers = {"run.prv.gz": "paraver", "perf.txt": "counters", "rows.csv": "counters"}
    for name, importer in importers.items():
        with pytest.raises(InputError, match=f"import it first with solvemeter import {importer}"):
            training_bursts([Path(name)], [])
    model = IpcModel.load(FIXTURES / "model-v3-ipc.json")
    with pytest.raises(InputError, match="solvemeter import counters"):
        predict_file(model, Path("rows.csv"), Path("out.csv"), False, None, None)
    Path("broken.h5").write_bytes(bytes(range(256)))
    assert "is not an HDF5 file" in refusal("train ipc broken.h5")


@pytest.mark.parametrize("is_sampled", [False, True])
def test_multiplexed_counts_are_noted_in_training(monkeypatch, is_sampled):
    monkeypatch.setattr(ipc_bursts, "MAX_HELD_BURSTS", 25)
    paths = [table(perf_intervals(percent), f"{percent}.h5") for percent in (50, 100)]
    notes = []
    training_bursts([*paths, table(stacked_rows(1))], notes, 27 if is_sampled else 1000)
    assert [note for note in notes if "multiplexed" in note] == [
        "50.h5: some counts are estimates, since perf multiplexed the counters"
    ]


def test_multiplexed_counts_are_noted_in_a_prediction():
    path = table(perf_intervals(50))
    model = trained_on(training_bursts([path], []))
    *_, notes = predict_file(model, path, Path("out.csv"), False, None, None)
    assert "multiplexed" in notes[0]
