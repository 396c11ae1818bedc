"""Campaigns with several kinds of system, with both solvers and commands, and with flips."""

from pathlib import Path

import pytest
import scipy.io

from solvemeter import InputError
from solvemeter.analysis.report.chapters import Request, build_chapters
from solvemeter.benchmarks.campaign.campaign import Campaign

from support.campaigns import collected, write_campaign
from support.commands import result_of, solvemeter
from support.definite_matrices import laplacian


def planned(dimensions, *names):
    jobs = Campaign(write_campaign(f"compute_ranks = 1\n{dimensions}")).jobs
    return [tuple(job.specification[name] for name in names) for job in jobs]


def test_sizes_matrices_and_poisson_problems_are_alternatives():
    scipy.io.mmwrite("a.mtx", laplacian(9))
    sweep = "solver = ['lu', 'cg']\nsize = [10, 20]\nmatrix = 'a.mtx'\npoisson = 3"
    assert planned(sweep, "solver", "size", "matrix") == [
        *[("lu", 10, None), ("lu", 20, None), ("lu", None, "a.mtx"), ("cg", None, "a.mtx")],
        *[("lu", 27, None), ("cg", 27, None)],
    ]


def test_a_mixed_campaign_has_the_jobs_of_the_two_separate_ones():
    solvers = "solver = ['lu', 'ime']\ntolerance = [0, 1]\nnrhs = [1, 2]\n"
    commands, both = "command = 'app {size} {k}'\nparameters.k = [1, 2]\n", "size = [10, 20]"
    mixed = planned(solvers + commands + both, "name")
    assert mixed == planned(solvers + both, "name") + planned(commands + both, "name")
    assert len(mixed) == 16 + 4


def test_excluding_a_solvers_setting_keeps_the_commands():
    path = write_campaign(
        "solver = ['lu', 'ime']\ncommand = 'app'\nsize = 9\n[[exclude]]\nsolver = 'lu'"
    )
    assert [job.specification["solver"] for job in Campaign(path).jobs] == ["ime", None]


def test_settings_that_a_solver_lacks_make_no_further_jobs():
    sweep = "solver = ['lu', 'cg']\npoisson = 3\nblock = [4, 8]\ntolerance = [0, 1]\n"
    sweep += "protection = ['checkpoints', 'reconstruction']"
    jobs = planned(sweep, "solver", "tolerance", "protection")
    assert [job for job in jobs if job[0] == "cg"] == [
        ("cg", 0, None),
        ("cg", 1, None),
        ("cg", 1, "reconstruction"),
    ]
    assert len(jobs) == 3 + 4


@pytest.mark.parametrize(
    ("dimensions", "message"),
    [
        ("solver = 'cg'\nsize = 9", "symmetric positive definite"),
        ("matrix = 'absent.mtx'", "No such file"),
        ("solver = 'absent.py:solve'\nsize = 9", "No such file"),
        ("solver = 'imee'\nsize = 9", "did you mean ime"),
        ("size = 9\nflips = '0@2'", "dimensions.flips must be"),
        ("size = 9\nflips = '7@0.5'", "names rank 7"),
        ("command = 'app'\nnrhs = 2", "does not apply to a command"),
        ("solver = 'lu'\ncommand = 'app'", "give size, matrix or poisson"),
    ],
)
def test_a_mistake_is_found_before_anything_runs(dimensions, message):
    with pytest.raises(InputError, match=message):
        planned(dimensions)


@pytest.mark.slow
def test_matrices_beside_the_file_are_solved_and_collected_after_they_are_gone():
    Path("study").mkdir()
    scipy.io.mmwrite("study/a b.mtx", laplacian(9))
    sweep = "solver = 'lu'\ncommand = 'true'\nmatrix = 'a b.mtx'\nnrhs = [1, 3]\ncompute_ranks = 1"
    solvemeter("campaign submit", path := write_campaign(sweep, folder="study"))
    Path("study/a b.mtx").unlink()
    assert collected(path)["jobs"]["status", "matrix", "size", "nrhs"].rows() == [
        ("passed", "a b.mtx", 9, 1),
        ("passed", "a b.mtx", 9, 3),
        ("completed", None, None, 1),
    ]
    assert len(result_of("table all.h5")) == 3


@pytest.mark.slow
def test_the_report_gives_the_shares_and_the_costs_of_flips():
    sweep = "size = 200\ncompute_ranks = 1\nflips = [0, '0@0.5:0', '0@0.5:51']\nrepetitions = 2"
    solvemeter("campaign submit", path := write_campaign(sweep))
    flips = collected(path)["flips"]
    assert flips["value"].n_unique() == 2  # Each repetition flips another entry.
    chapters = {each.title: each for each in build_chapters([Path("all.h5")], Request())}
    (block,) = chapters["Silent errors in all.h5: campaign sweep"].blocks
    rows = {tuple(row[:2]): row[2:] for row in block.rows}
    assert rows["lu, flip 0@0.5:0", "harmless"][1].value == 100
    count, share, time, energy = rows["lu, flip 0@0.5:51", "repaired"]
    assert (count, share.value, time.value > 0, energy.value > 0) == (2, 100, True, True)
    assert block.headings[-1].endswith("estimate)")
