"""The model of a burst's IPC."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from solvemeter import load
from solvemeter.analysis.models.fitting import fit_costs
from solvemeter.analysis.models.ipc import calibration
from solvemeter.analysis.models.ipc.bursts import TIME, choose_features, training_bursts
from solvemeter.analysis.models.ipc.evaluation import Trial, errors_percent
from solvemeter.analysis.models.ipc.model import IpcModel
from solvemeter.analysis.report.model_figures import errors_by_application

from support.bursts import COSTS, branchy_trace, stacked_rows, table, trace
from support.commands import FIXTURES, refusal, result_of, shared_data, solvemeter
from support.jobs import reported


def trial_of(*paths, kind="default"):
    bursts = training_bursts([*map(Path, paths)], [])
    return Trial(bursts, choose_features(bursts, []), kind)


def errors_of(rows, evaluation, model="default", figure="time_weighted"):
    own = (row for row in rows if (row["evaluation"], row["model"]) == (evaluation, model))
    return {row["case"]: row[figure] for row in own}


def events_by_burst(path):
    records = (line.split(":") for line in Path(path).read_text().splitlines())
    pairs = (map(int, fields[6:]) for fields in records if "92000001" in fields[6:7])
    return [events for each in pairs if (events := dict(zip(each, each, strict=True)))[92000001]]


@given(st.integers(0, 1000))
def test_costs_are_nearly_those_of_a_linear_program(seed):
    random = np.random.default_rng(seed)
    terms = random.random((40, 3)) * [1, 1e-3, 1e6]
    values = terms @ [1, 1e3, 1e-6] * random.lognormal(0, 0.2, 40)
    relative, slack = terms / values[:, None] * [1, 1e3, 1e-6], np.eye(40)
    least = linprog([0] * 3 + [1] * 80, A_eq=np.hstack([relative, slack, -slack]), b_eq=[1] * 40)
    assert abs(terms @ fit_costs(terms, values) / values - 1).sum() <= 1.03 * least.fun


def test_the_stack_finds_the_true_costs_and_never_looks_at_time():
    rows = stacked_rows().with_columns(
        PAPI_REF_CYC="PAPI_TOT_CYC", PAPI_RES_STL=pl.col("PAPI_TOT_CYC") // 2
    )
    costs = trial_of(table(rows), kind="stack").train().fit.stack.costs
    assert list(costs) == ["base", "PAPI_BR_MSP", "PAPI_L3_TCM", "PAPI_L3_TCM contended"]
    assert list(costs.values()) == pytest.approx(list(COSTS.values()), rel=0.05)


@pytest.mark.slow
def test_each_application_is_left_out_and_only_the_stack_reaches_the_furthest():
    rows = result_of("train ipc --plot ipc.png", table(stacked_rows(3)))
    default, trees = (errors_of(rows, "held-out application", m) for m in ("default", "xgboost"))
    assert list(default) == ["app0", "app1", "app2"]
    assert max(default.values()) < 3 < 20 < trees["app2"]
    assert errors_of(rows, "median over applications") == {
        "3 left out in turn": np.median([*default.values()])
    }
    assert Path("ipc.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_intervals_hold_nine_in_ten_and_trees_that_only_learn_noise_are_dropped():
    model = trial_of(table(stacked_rows(rows=100, noise=0.1))).train()
    fresh = training_bursts([table(stacked_rows(rows=500, noise=0.1, seed=1))], [])
    assert 86 < errors_percent(model.predict(fresh))["coverage"] < 94
    assert model.known.tree_share == 0


@pytest.mark.parametrize("kind", ["default", "xgboost"])
def test_the_order_of_the_rows_and_of_the_files_changes_nothing(kind):
    rows, saved = stacked_rows(2, 20, noise=0.1), set()
    for seed, names in enumerate((["a.h5", "b.h5"], ["b.h5", "a.h5"])):
        table(rows[:25].sample(fraction=1, shuffle=True, seed=seed), "a.h5")
        table(rows[25:].sample(fraction=1, shuffle=True, seed=seed), "b.h5")
        trial_of(*names, kind=kind).train().save(Path("model.json"))
        saved.add(Path("model.json").read_text())
    assert len(saved) == 1


def test_another_seed_draws_other_trees_on_the_same_stack():
    trial = trial_of(table(stacked_rows(2, 20, noise=0.1)))
    first, second = (replace(trial, seed=seed).train().fit for seed in (0, 1))
    assert first.stack == second.stack
    assert first.trees.get_dump() != second.trees.get_dump()


def test_folds_hold_out_whole_traces_or_unbroken_stretches():
    traces = ["a"] * 3 + ["b"] * 5 + ["c"] * 8
    bursts = pl.DataFrame({"application": ["x"] * 8 + ["y"] * 8, "trace": traces})
    folds = calibration.folds_within_applications(bursts).tolist()
    assert folds == [2] * 3 + [3] * 5 + [2, 2, 3, 3, 0, 0, 1, 1]


def test_a_sample_keeps_the_long_bursts_and_the_total_time():
    rows = stacked_rows(1, 5000).with_row_index()
    rows = rows.with_columns(seconds=pl.when(pl.col("index") < 3).then(1000.0).otherwise(1.0))
    sample = training_bursts([table(rows)], [], max_bursts=500)
    assert (len(sample) < 550, len(sample.filter(seconds=1000))) == (True, 3)
    assert sample.select(TIME.sum()).item() == pytest.approx(7997, rel=0.1)


@pytest.mark.slow
def test_bursts_without_the_counters_are_refused_and_those_out_of_range_are_marked():
    rows = stacked_rows(3)
    trial_of(table(rows.filter(pl.col("application") != "app2"))).train().save(Path("m.json"))
    lacking = pl.when(pl.int_range(pl.len()) > 0).then("PAPI_BR_MSP")
    result = result_of(
        "predict ipc m.json -o out.csv --plot p.png", table(rows.with_columns(lacking))
    )
    assert (result["bursts"], result["refused_bursts"]) == (119, 1)
    written = pl.read_csv("out.csv").with_columns(width=pl.col("high_ipc") / pl.col("low_ipc"))
    marks = written.group_by("application").agg(pl.mean("outside_range")).sort("application")
    assert marks["outside_range"].to_list() == [0, 0, 1]
    cycles = written.select(pl.sum_horizontal("^cpi_.*$") * pl.col("ipc")).to_series()
    assert cycles.to_list() == pytest.approx([1] * 119, rel=0.1)

    bare = table(rows.drop("PAPI_L3_TCM"), "bare.h5")
    assert "120 of 120 bursts lack PAPI_L3_TCM" in refusal("predict ipc m.json -o no.csv", bare)
    assert "give -o NAME.csv" in refusal("predict ipc m.json table.h5 -o no.prv")
    assert not list(Path().glob("no.*"))


def test_files_with_other_counters_share_those_that_most_have():
    rows, notes = stacked_rows(3), []
    table(rows[:40], "a.h5")
    table(rows[40:].drop("PAPI_BR_MSP"), "b.h5")
    bursts = training_bursts([Path("a.h5"), Path("b.h5")], notes)
    assert choose_features(bursts, notes) == ["PAPI_L3_TCM", "node_concurrency"]
    assert notes[-1].endswith("PAPI_BR_MSP")


@pytest.mark.slow
def test_training_and_predicting_into_a_trace():
    trace(branchy_trace())
    table(stacked_rows(1))
    rows = result_of("train ipc trace.h5 -o model.json --test table.h5")
    constant, stack, default = (
        errors_of(rows, "cross-validation", model)["traces or stretches"]
        for model in ("constant", "stack", "default")
    )
    assert default < 3 < stack < 20 < constant
    assert errors_of(rows, "test file") == {"table.h5": None}

    assert result_of("predict ipc model.json given.prv -o out.prv")["time_weighted"] < 3
    measured = load("trace.h5").tables["bursts"]
    events = pl.DataFrame(
        [{str(key): v for key, v in e.items()} for e in events_by_burst("out.prv")]
    )
    seconds = measured["end_seconds"] - measured["start_seconds"]
    assert events["92000002"].to_list() == pytest.approx((1e9 * seconds).to_list(), rel=0.2)
    assert (
        0.85
        < (1000 * measured["ipc"]).is_between(events["92000004"], events["92000005"]).mean()
        < 1
    )
    assert set(events["92000006"]) == {0}
    assert "90% interval" in Path("out.pcf").read_text()
    assert trace(Path("out.prv"), "again.h5").tables["bursts"]["ipc"].equals(measured["ipc"])

    other = solvemeter("predict ipc model.json given.prv -o other.prv --application other")
    assert "untested" in other.stderr
    assert events_by_burst("other.prv")[0][92000005] > 1.2 * events["92000005"][0]


@pytest.mark.parametrize(
    ("version", "first"),
    [
        (1, [1302, 7681, 2]),
        (2, [1298, 7702, 1, 1257, 1341, 0]),
        (3, [1274, 7848, 19, 1242, 1307, 0]),
    ],
)
def test_a_saved_model_predicts_what_it_did(version, first):
    Path("given.prv").write_text(branchy_trace())
    model = FIXTURES / f"model-v{version}-ipc.json"
    solvemeter("predict ipc", model, "given.prv", "-o", "out.prv")
    assert list(events_by_burst("out.prv")[0].values()) == first
    assert "bursts lack" in refusal("predict ipc", model, table(stacked_rows(1)), "-o", "no.csv")


@pytest.mark.slow
def test_a_small_table_has_each_training_size_once():
    trial = trial_of(table(stacked_rows(1, rows=60)))
    rows, *_ = trial.evaluate(trial.train(), None)
    cases = [r["case"] for r in rows if (r["evaluation"], r["model"]) == ("training size", "stack")]
    assert cases == ["10 bursts", "45 bursts"]


@pytest.mark.slow
def test_plain_trees_are_saved_as_the_default_if_they_are_chosen():
    trace(branchy_trace())
    rows = result_of("train ipc trace.h5 --model xgboost -o model.json")
    assert errors_of(rows, "cross-validation") == errors_of(rows, "cross-validation", "xgboost")
    assert IpcModel.load(Path("model.json")).fit.stack is None


def test_a_file_without_counters_is_told_so():
    assert "has no hardware counters" in refusal("train ipc", FIXTURES / "run-v1.h5")


@pytest.mark.slow
def test_a_report_has_the_errors_and_the_stacks():
    blocks = reported(table(stacked_rows(3)))
    assert sorted(row[0] for row in blocks["Error by application"].rows) == ["app0", "app1", "app2"]
    assert "without its application" in blocks["Predicted against measured IPC"].text
    labels = [text.get_text() for text in blocks["Where the cycles go"].figure.legends[0].texts]
    assert {"base", "PAPI_BR_MSP", "PAPI_L3_TCM, contention", "Measured"} < set(labels)

    trial_of("table.h5", kind="stack").train().save(Path("model.json"))
    solvemeter("report table.h5 --model model.json")
    assert "What an event costs" in Path("report.html").read_text()
    assert "no file has any" in refusal("report --force --model model.json", FIXTURES / "run-v1.h5")


@pytest.mark.fits
@pytest.mark.parametrize(("name", "limit"), [("cbench-cortex-a15", 11), ("spechpc-icelake", 21)])
def test_the_median_error_of_real_applications_left_out(name, limit):
    predicted = trial_of(table(shared_data(f"counters/{name}.csv"))).held_out("application")
    errors = errors_by_application(predicted)
    assert errors["time_weighted"].median() <= limit
    assert 85 <= errors["coverage"].mean() <= 95


@pytest.mark.fits
def test_the_error_on_more_ranks_of_a_real_application():
    for ranks in (1, 2, 4, 8):
        trace(shared_data(f"paraver/epoch/epoch_{ranks}proc.prv.gz"), f"{ranks}.h5")
    on_eight = training_bursts([Path("8.h5")], [])
    twice = errors_percent(trial_of("1.h5", "2.h5", "4.h5").train().predict(on_eight))
    assert twice["time_weighted"] <= 11
    four_times = errors_percent(trial_of("1.h5", "2.h5").train().predict(on_eight))
    assert four_times["coverage"] >= 90
