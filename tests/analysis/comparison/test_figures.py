"""Each figure of a table has one meaning, and an interval that its clock and its bounds allow."""

from pathlib import Path

import numpy as np
import pytest

from solvemeter import load
from solvemeter.analysis.comparison.changes import compare
from solvemeter.analysis.comparison.configurations import configurations_in
from solvemeter.analysis.comparison.matching import Matched, Side
from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.comparison.summary import Summary
from solvemeter.analysis.jobs.dataset import read_jobs
from solvemeter.benchmarks.cli import printing
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.harness.records.result import Provenance, RepetitionRow, SolveResult
from solvemeter.harness.storage.run_file import create_run_file

from support.commands import result_of, shared_data, solvemeter
from support.jobs import JOB, dataset, reported, sweep

GIGAFLOP = (2e9 / 3 + 1.5e6) / 1e9
FOREIGN = JOB | {"source": "c6enpls"}


def summaries(*paths, columns=()):
    return [Summary.of(each, columns) for each in configurations_in(paths, (), Tariff(), columns)]


def table(*paths, columns=()):
    return [row for each in summaries(*paths, columns=columns) for row in each.as_records()]


def test_a_solves_figures_stay_the_same_beside_a_program_or_a_job_without_its_own_energy():
    solve = dataset(sweep(lambda job: 2.5), "solve.h5")
    program = JOB | {
        "solver": None,
        "command": "app",
        "runtime_seconds": 4.5,
        "energy_joules": 10.0,
    }
    whole_only = sweep(
        lambda job: {"solve_seconds": 2.5, "solve_energy_joules": None}, solver=["ime"]
    )
    others = dataset([program, *whole_only], "others.h5")
    (alone,), (app, ime, lu) = table(solve), table(others, solve)
    assert {name: lu[name] for name in alone} == pytest.approx(alone)
    assert lu["gflops_per_watt"] == pytest.approx(GIGAFLOP / 250)
    assert (ime["gflops_per_watt"], ime["energy_delay_joule_seconds"]) == (None, None)
    assert ime["job_gflops_per_watt"] == lu["job_gflops_per_watt"] == pytest.approx(GIGAFLOP / 550)
    assert app["job_energy_delay_joule_seconds"] == 45
    assert "gflops_per_watt" not in table(others)[1]
    assert "Whole job's Gflop/s per watt" in reported(others)["Configurations"].headings


def test_estimates_at_unlike_watts_are_not_pooled():
    rows = sweep(lambda job: 2.5, energy_measured=[False], estimate_watts_per_core=[10.0, 20.0])
    assert [row["n"] for row in table(dataset(rows))] == [1, 1]


@pytest.mark.parametrize("column", ["load_balance", "parallel_efficiency"])
def test_an_efficiencys_interval_ends_at_1(column):
    (row,) = table(
        dataset([JOB | {column: share} for share in (0.8, 0.95, 0.99)]), columns=[column]
    )
    assert 0 < row[f"{column}_low"] < 0.8 < row[column] < row[f"{column}_high"] == 1


@pytest.mark.parametrize("count", [1, 2, 4, 9])
def test_an_interval_from_whole_seconds_holds_the_true_time_and_rate(count):
    random = np.random.default_rng(count)
    truths = random.uniform(1, 3, 300)
    rows = [
        FOREIGN | {"block": number, "solve_seconds": np.floor(truth + random.random())}
        for number, truth in enumerate(truths, 1)
        for _ in range(count)
    ]
    found = table(dataset(rows))
    for name, values in (("solve_seconds", truths), ("gflops", GIGAFLOP / truths)):
        lows, highs = (np.array([row[f"{name}_{end}"] for row in found]) for end in ("low", "high"))
        assert np.mean((lows <= values) & (values <= highs)) >= 0.95
        assert np.median(highs / lows) < 50


def test_times_that_were_read_as_0_count_towards_the_median():
    readings = {1: (0, 0, 1), 2: (0, 1, 1)}
    rows = [FOREIGN | {"block": b, "solve_seconds": t} for b in readings for t in readings[b]]
    mostly_zero, mostly_one = table(dataset(rows))
    assert (mostly_zero["solve_seconds"], mostly_zero["caveat"]) == (None, "under the clock's 1 s")
    assert [mostly_one[f"solve_seconds{end}"] for end in ("", "_low", "_n")] == [1, 0, 3]


@pytest.mark.parametrize(("after", "verdict"), [(2.0, "unresolved"), (4.0, "higher")])
def test_one_tick_of_the_clock_is_no_change_however_often_it_is_repeated(after, verdict):
    old, new = ([FOREIGN | {"solve_seconds": seconds}] * 30 for seconds in (1.0, after))
    sides = [Side.read(path, (), ()) for path in (dataset(old, "a.h5"), dataset(new, "b.h5"))]
    assert compare(sides, Matched.of(*sides)).changes[0].ratio.verdict == verdict
    costs = reported(dataset(old + [row | {"tolerance": 1} for row in new]))["Paired costs"]
    assert costs.rows[0][2].verdict == verdict


def test_settings_that_differ_are_printed_differently(capsys):
    values, texts = [1000001.0, 1000002.0], ["1000001", "1000002"]
    path = dataset(sweep(lambda job: 1.5, 2, parameter_v=values))
    assert [row[0] for row in summaries(path)[0].for_display()[1]] == texts
    blocks = reported(path, splits=["v"])
    assert "from 1000001 to 1000002" in blocks["Against v"].finding
    for title in ("Against v", "By v"):
        assert [tick.get_text() for tick in blocks[title].figure.axes[0].get_xticklabels()] == texts
    printing.print_plain_table(["parameter_v", "condition", "gflops"], [[0.100001] * 3])
    assert capsys.readouterr().out.split()[3:] == ["0.100001", "0.100001", "0.1"]


@pytest.mark.parametrize("counted_gigaflop", [GIGAFLOP, GIGAFLOP + 0.998])
def test_the_rates_of_a_stored_run_count_all_of_its_right_hand_sides(counted_gigaflop):
    rates = {"gflops": counted_gigaflop / 2.5, "gflops_per_watt": counted_gigaflop / 10}
    result = SolveResult(
        status="passed",
        solver="lu",
        size=1000,
        nrhs=500,
        solve_seconds=2.5,
        solve_energy_joules=10.0,
        **rates,
    )
    with create_run_file(run := Path("run.h5")) as writer:
        writer.add_records(RunConfig(nrhs=500), Provenance(), result)
        solve = {"status": "passed", "solve_seconds": 2.5, "gflops": rates["gflops"]}
        solve |= {"repetition": 0, "measured": False, "too_short": False}
        writer.add_rows([RepetitionRow(**dict.fromkeys(RepetitionRow.__struct_fields__) | solve)])
    collected = dataset([JOB | rates | {"nrhs": 500, "solve_seconds": 2.5}])
    expected = [(GIGAFLOP + 0.998) / each for each in (2.5, 10)]
    rows = [*read_jobs([run, collected], [*rates]).to_dicts(), *table(run)]
    rows += load(collected).tables["jobs"].to_dicts()
    rows += [load(run).attributes["result"], result_of("show", run)]
    for row in rows:
        assert [row[name] for name in rates] == pytest.approx(expected)
    assert dict(reported(run)["Summary"].rows)["Gflop/s"] == pytest.approx(expected[0])
    assert load(run).tables["repetitions"]["gflops"].item() == pytest.approx(expected[0])


def test_the_studys_jobs_are_flagged_wherever_their_samples_show_5_per_cent_too_much_energy():
    solvemeter("import c6enpls -o study.h5", shared_data("c6enpls"))
    jobs = load("study.h5", ["jobs"]).tables["jobs"].drop_nulls("corrected_energy_joules")
    excess = jobs["energy_joules"] / jobs["corrected_energy_joules"] - 1
    is_flagged = jobs["flags"].str.contains("energy-inflated").fill_null(False)
    assert excess.filter(~is_flagged).max() < 0.05
    assert excess.filter(is_flagged).min() > 0.02
