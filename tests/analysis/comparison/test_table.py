import csv
import io
import math
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from solvemeter.analysis.uncertainty import median_of_repetitions

from support.commands import FIXTURES, execute, refusal, result_of, solvemeter, strict_json
from support.jobs import dataset, sweep


@pytest.mark.parametrize("count", [2, 3, 5, 6, 12])
def test_an_interval_holds_the_true_median_95_times_in_100(count):
    samples = np.random.default_rng(count).lognormal(0, 0.2, (3000, count))
    medians = [median_of_repetitions(values.tolist()) for values in samples]
    assert 0.94 < np.mean([each.low <= 1 <= each.high for each in medians]) < 0.98


def test_the_interval_of_many_jobs_is_scipys():
    values = np.random.default_rng(0).exponential(1, 31)
    ours, theirs = median_of_repetitions(values), stats.quantile_test(values).confidence_interval()
    assert (ours.low, ours.high) == (theirs.low, theirs.high)


def test_derived_figures_worked_by_hand():
    dataset(sweep(lambda job: 2.0, repetitions=3, size=[3000]))
    (row,) = result_of("table jobs.h5 --carbon-intensity 360 --price 0.72")
    gigaflop = 18 + 0.0135
    expected = {"n": 3, "solve_seconds": 2, "gflops": gigaflop / 2, "solve_energy_joules": 200}
    expected |= {"gflops_per_watt": gigaflop / 200, "energy_delay_joule_seconds": 400}
    expected |= {"carbon_grams": 500 / 1e4, "cost": 500 / 5e6}
    assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_unlike_jobs_are_never_pooled_and_one_job_has_no_interval():
    rows = sweep(lambda job: job["block"] / 10, repetitions=2, block=[10, 20])
    rows += sweep(lambda job: 9.0, block=[10], node_shared=[True])
    rows += sweep(lambda job: 7.0, block=[30], node_shared=[True])
    table = result_of("table", dataset(rows))
    assert [(row["block"], row["n"], row["solve_seconds"], row["caveat"]) for row in table] == [
        (10, 2, 1, None),
        (20, 2, 2, None),
        (30, 1, 7, "shared node"),
    ]
    assert table[2]["solve_seconds_low"] is None
    assert len(result_of("table jobs.h5 --where block=10 --where block=30")) == 2


def test_every_format_keeps_text_as_text_and_labels_estimates():
    hostile = ["=a|b_c", "[x]<i>&%"]
    rows = sweep(lambda job: 0.39, 2, parameter_kind=hostile, energy_measured=[False])
    dataset(rows)
    forms = ("table", "markdown", "latex", "csv")
    text, markdown, latex, as_csv = (solvemeter("table jobs.h5 --format", f).stdout for f in forms)
    for each in (text, markdown, latex):
        assert "Solve energy (J, estimate)" in each
        assert "Gflop/s per watt (estimate)" in each
    assert "39 (39 to 39)" in text
    assert "39 (39 to 39)" in markdown
    assert r"39&&\ (39 to 39)" in latex
    assert r"| =a\|b\_c " in markdown
    assert r"\[x\]\<i\>\&%" in markdown
    assert r"{[}x]\ensuremath{<}i\ensuremath{>}\&\%" in latex
    assert latex.isascii()
    first, _ = csv.DictReader(io.StringIO(as_csv))
    assert (first["parameter_kind"], first["energy_is_estimate"]) == ("'=a|b_c", "true")
    assert math.isclose(float(first["solve_energy_joules"]), 39)


def test_runs_and_a_dataset_of_format_1_have_tables():
    assert [row["n"] for row in result_of("table", FIXTURES / "run-v1.h5")] == [1]
    (row,) = result_of("table --metric runtime --metric energy", FIXTURES / "dataset-v1.h5")
    assert row["energy_joules"] == pytest.approx(100 * row["runtime_seconds"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--where size=7", "they have 1000"),
        ("--where sise=7", "did you mean size?"),
        ("--where size", "COLUMN=VALUE"),
        ("--metric solver", "not a number"),
        ("--price nan", "--price"),
    ],
)
def test_a_mistake_is_named(flags, cause):
    assert cause in refusal(f"table {flags}", dataset(sweep(lambda job: 1.0)))


def test_a_name_that_is_near_to_none_gets_no_suggestion():
    assert "did you mean" not in refusal("table --where colour=red", dataset(sweep(lambda _: 1.0)))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_latex_table_compiles_with_its_decimal_points_aligned():
    command = """--tol '"q"' `x` λΩ éþ漢"""
    seconds = {"=a|b_c": 0.125, "[x]<i>&%": 12.5, "*~^\\{}$#": 1.25, command: 0.5}
    rows = sweep(lambda job: seconds[job["parameter_kind"]], 2, parameter_kind=list(seconds))
    dataset(rows)
    tables = (
        solvemeter("table jobs.h5 --format latex", *metric).stdout
        for metric in (["--metric", "solve_seconds"], [])
    )
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text(
        "\n".join([preamble, "\\newpage\n".join(tables), r"\end{document}"])
    )
    done = execute("pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex")
    assert done.returncode == 0, done.stdout
    printed = execute("pdftotext", "-layout", "paper.pdf", "-").stdout
    assert ("--tol" in printed, '"q"' in printed, "λ" in printed) == (True, True, True)

    # Computer Modern's digits are all 4.98 pt wide, which locates the point within each word.
    words = execute("pdftotext", "-bbox", "-l", "1", "paper.pdf", "-").stdout
    medians = re.findall(r'xMin="([\d.]+)".*>(\d+)\.\d+</word>', words)
    assert sorted(whole for _, whole in medians) == ["0", "0", "1", "12"]
    points = [float(left) + 4.98 * len(whole) for left, whole in medians]
    assert max(points) - min(points) < 0.1


def test_latex_sets_an_exponent_as_a_power_of_ten():
    rows = sweep(lambda job: {"solve_seconds": 1.0, "backward_error": 2.5e-7}, size=[1000, 2000])
    latex = solvemeter("table --format latex --metric backward_error", dataset(rows)).stdout
    assert r"2&.5$\times10^{-7}$&" in latex


def test_a_heading_does_not_name_two_units():
    rows = sweep(lambda job: {"solve_seconds": 1.0, "cpu_seconds": 0.002, "recover_seconds": 0.002})
    printed = solvemeter("table --metric cpu_seconds --metric recover", dataset(rows)).stdout
    assert re.search(r"cpu \(ms\) +Recovery \(ms\)", printed)


@pytest.mark.slow
def test_different_matrices_of_one_name_are_not_pooled():
    for name, diagonal in (("first", 2.0), ("again", 2.0), ("other", 3.0)):
        np.save("A.npy", diagonal * np.eye(40))
        solvemeter(f"run --grid 1x1 --matrix A.npy -o {name}.h5")
    rows = result_of("table first.h5 again.h5 other.h5")
    assert len(rows) == len({row["conditions"] for row in rows}) == 2
    assert "matrix_hash" in solvemeter("diff first.h5 other.h5").stdout


def test_a_commands_energy_estimate_of_the_first_release_is_neither_pooled_nor_compared():
    def jobs(versions, **settings):
        settings |= {"energy_measured": [False], "estimate_watts_per_core": [10.0]}
        return sweep(lambda job: 1.0, 2, solvemeter_version=versions, **settings)

    old, new, command = ["0.1.0"], ["0.2.0+g1"], {"solver": [None], "command": ["app"]}
    commands = dataset(jobs(old + new, **command), "commands.h5")
    assert [row["n"] for row in result_of("table", commands)] == [2, 2]
    sides = dataset(jobs(old, **command), "old.h5"), dataset(jobs(new, **command), "new.h5")
    compared = solvemeter("diff", *sides).stdout
    assert "runtime_seconds" in compared and "joules" not in compared

    # A solve's estimate means the same in both releases.
    solves = solvemeter("table --json", dataset(jobs(old + new)))
    assert [row["n"] for row in strict_json(solves.stdout)] == [4]
    assert "different versions of solvemeter: 2 0.1.0, 2 0.2.0+g1" in solves.stderr


@pytest.mark.slow
def test_a_solve_with_more_threads_than_cores_is_marked():
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0))), "solvemeter", "run"]
    for grid in ("1x1", "1x2"):
        execute(*one_core, "--size", "40", "--grid", grid, "-o", f"{grid}.h5")
    done = solvemeter("table --json 1x1.h5 1x2.h5")
    marked = ["oversubscribed" in (row["caveat"] or "") for row in strict_json(done.stdout)]
    assert marked == [False, True]
    assert "more threads than cores: 1" in done.stderr


def test_the_printed_table_counts_jobs_and_says_how_many_a_median_rests_on():
    rows = sweep(lambda job: 1.5, 3, size=[1000, 2000])
    for size, without_energy in ((1000, 1), (2000, 2)):
        for row in [row for row in rows if row["size"] == size][:without_energy]:
            row["solve_energy_joules"] = None
    printed = solvemeter("table --format markdown --metric solve_energy", dataset(rows)).stdout
    headings, _, first, second = printed.splitlines()[:4]
    assert headings.split("|")[2].strip() == "jobs"
    assert (", 2 jobs " in first, ", 1 job " in second) == (True, True)
