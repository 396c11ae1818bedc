"""Models and advice, where the measured jobs' grid or pivoting is not what `run` would choose."""

import pytest

from solvemeter.analysis.models.jobs.training import training_jobs
from solvemeter.benchmarks.planner import default_grid, grid_to_give

from support.commands import result_of, solvemeter
from support.jobs import dataset, sweep

SIZES = [1000, 2000, 4000, 8000, 30_000, 60_000]


def jobs_with(grid_of, **settings):
    def figures(job):
        return {"solve_seconds": job["size"] ** 3 / 1e10, "grid": grid_of(job["size"]), **settings}

    return sweep(figures, 4, size=SIZES, compute_ranks=[4], ranks=[4])


def test_jobs_on_the_default_grid_of_each_size_train_one_model():
    rows = jobs_with(lambda size: default_grid(size, 4))
    assert {row["grid"] for row in rows} == {"1x4", "2x2"}
    assert len(training_jobs([dataset(rows)], ["passed"], (), default_grid).jobs) == len(rows)
    mixed = dataset([*rows, rows[0] | {"grid": "4x1"}], "mixed.h5")
    assert training_jobs([mixed], ["passed"], (), default_grid).jobs["grid"].n_unique() == 1


def test_a_grid_must_be_given_only_if_run_would_choose_another():
    assert grid_to_give(1000, 4, []) == "2x2"
    assert grid_to_give(50_000, 4, []) is None
    assert grid_to_give(1000, 4, [(900, 4, "1x4"), (50_000, 4, "2x2")]) is None


@pytest.mark.slow
def test_a_prediction_names_the_grid_and_the_pivoting_of_its_training():
    dataset(jobs_with(lambda size: "2x2", pivoting="partial"))
    solvemeter("train jobs jobs.h5 -o model.json")
    notes = solvemeter("predict jobs model.json --size 2000").stderr
    assert "on 4 ranks, the predictions assume --grid 2x2 --pivoting partial" in notes


def test_pivotings_are_not_pooled_and_either_can_be_selected():
    usual = jobs_with(lambda size: "2x2", pivot_search="tournament")[:1]
    dataset(usual + jobs_with(lambda size: "2x2", pivoting="partial", pivot_search="partial")[:1])
    assert len(result_of("table jobs.h5")) == 2
    assert len(result_of("table jobs.h5 --where pivoting=tournament")) == 1
