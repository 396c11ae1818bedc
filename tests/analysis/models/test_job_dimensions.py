"""Precision, frequency, power caps and the user's own parameters, as features of the job model."""

import numpy as np
import pytest

from solvemeter.analysis.models.jobs.cost_model import CostModel, Intervals
from solvemeter.analysis.models.jobs.features import Features
from solvemeter.analysis.models.jobs.training import training_jobs

from support.campaigns import write_campaign
from support.commands import refusal, result_of, solvemeter
from support.jobs import dataset, sweep

COMMAND = "{launch} ./stencil {cells} {scheme}"


def trained(seconds, **axes):
    random = np.random.default_rng(0)

    def figures(job):
        runtime = seconds(job) * random.normal(1, 0.005)
        return {"solve_seconds": runtime, "runtime_seconds": runtime, "ranks": job["compute_ranks"]}

    return solvemeter("train jobs -o model.json", dataset(sweep(figures, **axes)))


def runtimes(flags):
    rows = result_of(f"predict jobs model.json {flags}")["predictions"]
    return [row["runtime_seconds"]["predicted"] for row in rows]


def solve_seconds(job):
    work = job["size"] ** 3 / 1e9 * {"double": 1, "mixed": 0.6}[job["precision"]]
    slowed = 2400 / (job["cpu_frequency_mhz"] or 3000) * (1.5 if job["power_cap_watts"] else 1)
    return 2 + work * slowed


@pytest.mark.slow
def test_precision_frequency_and_cap_are_learnt_and_none_is_not_the_lowest():
    axes = {"size": [1000, 2000, 3000, 4000], "precision": ["double", "mixed"]}
    axes |= {"cpu_frequency_mhz": [1200, 1800, 2400, None], "power_cap_watts": [90, None]}
    assert "are used" not in trained(solve_seconds, **axes).stderr
    capped, free = runtimes("--size 5000 --precision mixed --cpu-frequency 1500")
    assert (capped, free) == pytest.approx((2 + 180, 2 + 120), rel=0.05)
    assert runtimes("--size 4000 --power-cap 90") == pytest.approx(
        [2 + 96 * 2400 / mhz for mhz in (1200, 1800, 2400, 3000)], rel=0.05
    )
    path = write_campaign("size = 4000\ncompute_ranks = 1\ncpu_frequency_mhz = [1000, 'default']")
    planned = solvemeter("campaign plan --model model.json", path)
    assert "training had cpu_frequency_mhz from 1200 to 2400" in planned.stderr
    assert "no prediction" not in planned.stderr


@pytest.mark.slow
def test_a_command_is_predicted_from_its_parameters_beyond_those_measured():
    def seconds(job):
        work = (job["parameter_cells"] / 100) ** 3 / job["compute_ranks"]
        return 3 + work * {"upwind": 1, "weno": 2}[job["parameter_scheme"]]

    axes = {"solver": [None], "size": [None], "command": [COMMAND], "compute_ranks": [1, 2, 4]}
    axes |= {"parameter_cells": [100, 200, 300, 400], "parameter_scheme": ["upwind", "weno"]}
    trained(seconds, **axes, parameter_recorded_afterwards=[7])
    asked = (
        "--compute-ranks 2 --parameter cells=800 --parameter scheme=upwind --parameter scheme=weno"
    )
    assert runtimes(asked) == pytest.approx([3 + 256, 3 + 512], rel=0.1)

    dimensions = f"command = '{COMMAND}'\ncompute_ranks = 2\nparameters.scheme = 'weno'\n"
    path = write_campaign(dimensions + "parameters.cells = 300")
    (job,) = result_of("campaign plan --model model.json", path)
    assert (job["runtime_seconds"]["predicted"], job["warnings"]) == (
        pytest.approx(30, rel=0.05),
        [],
    )
    for flags, cause in {
        "cells=many": "takes a number",
        "cells=-1": "needs a positive number for parameter_cells, not -1",
        "cell=1": "it has parameter_cells, parameter_scheme",
    }.items():
        assert cause in refusal(f"predict jobs model.json --parameter {flags}")
    assert "not lu" in refusal("campaign plan --model model.json", write_campaign("size = 9"))


@pytest.mark.slow
def test_few_noisy_jobs_over_a_short_range_give_intervals_that_hold_beyond_it():
    random, held = np.random.default_rng(0), 0
    axes = {"solver": [None], "size": [None], "command": [COMMAND]}
    axes |= {"parameter_cells": [3, 4, 5, 6, 7]}
    jobs = training_jobs([dataset(sweep(lambda job: 1, 2, **axes))], ["passed"], {}).jobs
    features, further = Features.of(jobs), jobs[:1].with_columns(parameter_cells=28)
    for _ in range(12):
        seconds = (5 + jobs["parameter_cells"].to_numpy() ** 2) * random.lognormal(0, 0.15, 10)
        training = "runtime", features, jobs, seconds
        error = np.log(CostModel.fit(*training).predict(further) / (5 + 28**2))
        held += abs(error) <= np.log(Intervals.fit(*training).factors(further))
    assert held >= 10
