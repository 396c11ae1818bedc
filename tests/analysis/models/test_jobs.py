"""The C6EnPLS dataset, and the models of jobs."""

import csv
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from solvemeter.analysis.jobs.dataset import Dataset, save_dataset
from solvemeter.analysis.jobs.schema import with_columns_present
from solvemeter.analysis.jobs.selection import RAN_TO_THE_END
from solvemeter.analysis.models.jobs.evaluation import STUDY_MODELS, evaluate
from solvemeter.analysis.models.jobs.features import OPTIONAL, configuration_numbers, held_out
from solvemeter.analysis.models.jobs.predictor import JobPredictor
from solvemeter.analysis.models.jobs.training import training_jobs
from solvemeter.errors import InputError

from support.campaigns import write_campaign
from support.commands import FIXTURES, refusal, result_of, shared_data, solvemeter
from support.jobs import reported
from support.logs import imported

STUDY = "c6enpls/CLEAN_C6EnPLS_dataset"


@pytest.mark.fits
def test_the_summary_tables_alone_give_the_published_statistics():
    for table in shared_data(STUDY).glob("*.csv"):
        shutil.copy(table, ".")
    imported("c6enpls", Path())
    blocks = reported("jobs.h5", splits=["nodes", "size", "tolerance"])
    statistics = blocks["Statistics"]
    assert {row[0]: [round(row[i], 2) for i in (2, 3, 4, 6, 8)] for row in statistics.rows} == {
        "Energy (Wh)": [77.73, 144.39, 0.73, 17.69, 2626.28],
        "Peak power (W)": [2131.32, 1195.63, 280, 1900, 5700],
        "Mean power (W)": [1960.72, 1064.42, 304, 1835.87, 4879.89],
        "Runtime (s)": [142.07, 282.77, 6, 36, 9481],
        "Matrix size": [22176, 11760.75, 5280, 21120, 42240],
        "Compute ranks": [314, 181.08, 64, 256, 576],
        "Spare ranks": [29.73, 45.73, 0, 8, 192],
        "All ranks": [343.73, 195.41, 64, 320, 768],
        "Nodes": [7.67, 4.02, 2, 7, 16],
        "Tolerance": [3.33, 2.79, 0, 2, 8],  # The paper prints 2.7.
        "Faults": [1.67, 2.58, 0, 0, 8],
        "Ranks per socket": [10.99, 11.11, 0, 8, 24],
        "ScaLAPACK's checkpoint": [4928, 6762.64, 0, 0, 21120],
        "ScaLAPACK's block size": [10.38, 11.63, 0, 0, 25],
    }
    overlaid = {"nodes": (2, 8, 16), "size": (5280, 21120, 42240), "tolerance": (0, 4, 8)}
    for name, values in overlaid.items():
        figure = blocks[f"Distributions by {name}"].figure
        assert [t.get_text() for t in figure.legends[0].texts] == [f"{name} {v}" for v in values]
        assert [axes.get_xscale() for axes in figure.axes] == ["log", "log", "linear", "linear"]
    for bars, density in zip(figure.axes[0].patches, figure.axes[0].lines, strict=True):
        assert density.get_ydata().mean() == pytest.approx(bars.get_data().values.mean(), rel=0.03)


def test_raw_samples_give_the_published_energy_and_the_traps_are_flagged():
    jobs, _ = imported("c6enpls", shared_data(STUDY))
    with shared_data(f"{STUDY}/jobs_info.csv").open() as file:
        published = {
            row["jobid"]: float(row["energy_from_delta_e"]) for row in csv.DictReader(file)
        }
    raw = jobs.drop_nulls("sampled_energy_joules")
    assert len(raw) == 28
    assert (raw["sampled_energy_joules"] / 3.6e6).to_list() == pytest.approx(
        [published[i] for i in raw["job_id"]], abs=1e-12
    )
    assert (raw["corrected_energy_joules"] < raw["energy_joules"]).all()
    flags = dict(jobs["flags"].str.split(" ").explode().value_counts().rows())
    expected = {
        "unrecovered": 1600,
        "unverified": 1800,
        "peak-below-mean": 1703,
        "superseded": 10,
        "placement-mislabelled": 1114,
    }
    assert flags.items() >= expected.items()


@pytest.mark.fits
@pytest.mark.parametrize(
    ("split", "limits"),
    [("config", (4.5, 4.7)), ("size", (3.5, 3.5)), ("ranks", (6.5, 6)), ("beyond", (8, 8))],
)
def test_the_default_model_on_the_study(split, limits):
    imported("c6enpls", shared_data(STUDY))
    jobs = training_jobs([Path("jobs.h5")], RAN_TO_THE_END, ()).jobs
    assert len(jobs) == 7200
    for target, limit in zip(("energy", "runtime"), limits, strict=True):
        scores = evaluate("default", target, jobs, held_out(jobs, split, 0), 0).scores()
        assert scores["mape"] <= limit
        assert 85 <= scores["coverage"] <= (96 if split == "size" else 95)
    if split == "beyond":
        trained = jobs.filter(~held_out(jobs, split, 0))
        assert trained.select(pl.max("size", "compute_ranks"), pl.len()).row(0) == (
            21120,
            256,
            2304,
        )


@pytest.mark.fits
def test_peak_power_is_not_learnt_from_the_peaks_that_are_wrong():
    imported("c6enpls", shared_data(STUDY))
    selection = training_jobs([Path("jobs.h5")], RAN_TO_THE_END, ())
    jobs = selection.jobs
    assert (jobs["peak_power_watts"].count(), jobs["mean_power_watts"].count()) == (5497, 7200)
    assert selection.notes[-1].endswith("left out of peak power: 1,703")
    assert (
        evaluate("default", "peak_power", jobs, held_out(jobs, "config", 0), 0).scores()["mape"]
        < 3.5
    )


def write_jobs(path, **changes):
    """A few dozen jobs whose runtime is 1 + n³/(p·10⁹) seconds, at 10 W a rank and 100 W a node."""
    axes = {
        "size": [1000, 1500, 2000, 3000, 4000],
        "compute_ranks": [1, 2, 4, 8],
        "condition": [1.0, 9.0],
    }
    jobs = pl.DataFrame({"solver": "lu", "precision": "double", "status": "passed", "nodes": 1})
    for name, values in axes.items():
        jobs = jobs.join(pl.DataFrame({name: values}), how="cross")
    noise = np.random.default_rng(0).normal(1, 0.01, len(jobs))
    runtime = (1 + pl.col("size") ** 3 / pl.col("compute_ranks") / 1e9) * pl.Series(noise)
    energy = runtime * (100 + 10 * pl.col("compute_ranks"))
    jobs = jobs.with_columns(
        ranks="compute_ranks", runtime_seconds=runtime, energy_joules=energy, energy_measured=True
    )
    save_dataset(Path(path), Dataset("campaign", "UTC", {"jobs": jobs.with_columns(**changes)}))


@pytest.mark.slow
def test_a_model_of_few_jobs_is_saved_extrapolates_and_says_so():
    write_jobs("jobs.h5")
    scores = result_of("train jobs jobs.h5 --split size -o model.json --plot errors.png")
    assert list(scores) == ["energy", "runtime", "mean_power", "peak_power"]
    assert (scores["runtime"]["mape"] < 5, scores["peak_power"]["mape"]) == (True, None)
    assert Path("errors.png").read_bytes().startswith(b"\x89PNG")

    answer = result_of("predict jobs model.json --size 8000 --deadline 200")
    best = answer["least_energy"]
    assert best["compute_ranks"] == 8
    assert best["runtime_seconds"]["low"] < 65 < best["runtime_seconds"]["high"] < 72
    assert "size from 1000 to 4000" in best["warnings"][0]
    assert (
        result_of("predict jobs model.json --size 8000 --deadline 1", exit_code=1)["least_energy"]
        is None
    )

    sweep = write_campaign("size = [1000, 2000]\ncompute_ranks = 1")
    total = result_of("predict jobs model.json --campaign", sweep)["total"]
    assert total["runtime_seconds"]["predicted"] == pytest.approx(11, rel=0.05)
    assert "knows lu, not ime" in refusal("predict jobs model.json --size 9 --solver ime")


def test_twins_stay_together_and_trees_cannot_extrapolate():
    write_jobs("jobs.h5")
    jobs = training_jobs([Path("jobs.h5")], RAN_TO_THE_END, ()).jobs
    is_test, numbers = held_out(jobs, "config", 3), configuration_numbers(jobs)
    assert (is_test.sum(), set(numbers[is_test]) & set(numbers[~is_test])) == (12, set())
    scores = evaluate("tree", "runtime", jobs, held_out(jobs, "size", 0), 0).scores()
    assert scores["mape"] > 30


@pytest.mark.parametrize(("levels", "depth"), [(8, 4), (64, 6), (256, 8)])
def test_the_grid_search_finds_the_shallowest_tree_that_fits(levels, depth):
    sizes = np.tile(np.arange(1, levels + 1), 200)
    settings = {"solver": "lu", "precision": "double", "compute_ranks": 1, "ranks": 1, "nodes": 1}
    jobs = pl.DataFrame(settings | {"size": sizes, "runtime_seconds": 1.0 * sizes})
    is_test = np.arange(len(jobs)) < levels
    evaluation = evaluate("tree", "runtime", with_columns_present(jobs, *OPTIONAL), is_test, 0)
    assert (evaluation.scores()["depth"], evaluation.scores()["mape"]) == (depth, 0)


def test_the_studys_models_try_its_depths_and_take_power_for_each_node():
    published = {"tree": {19, 10, 9}, "forest": {13, 12, 11}, "boosting": {5, 6}}
    assert all(depths <= set(STUDY_MODELS[name][1]) for name, depths in published.items())
    write_jobs("jobs.h5", nodes="compute_ranks", mean_power_watts=250.0 * pl.col("compute_ranks"))
    jobs = training_jobs([Path("jobs.h5")], RAN_TO_THE_END, ()).jobs
    evaluation = evaluate("tree", "mean_power", jobs, held_out(jobs, "ranks", 0), 0)
    assert set(evaluation.predicted) == {2000}


@pytest.mark.slow
def test_intervals_widen_with_distance_and_are_missing_where_nothing_tested_them():
    write_jobs("jobs.h5")
    solvemeter("train jobs jobs.h5 -o model.json")

    def widths(flags):
        rows = result_of(f"predict jobs model.json {flags}")["predictions"]
        return [(t := row["runtime_seconds"])["high"] and t["high"] / t["low"] for row in rows]

    by_size = widths(
        "--compute-ranks 4 --size 2000 --size 4000 --size 8000 --size 32000 --size 500"
    )
    assert by_size[0] == pytest.approx(by_size[1])
    assert by_size[1] < by_size[2] < by_size[3]
    assert by_size[1] < by_size[4]
    assert by_size[0] < min(widths("--size 2000 --compute-ranks 16"))
    assert widths("--size 2000 --compute-ranks 4 --nodes 2") == [None]


@pytest.mark.slow
def test_a_plan_has_costs_and_wall_times():
    write_jobs("jobs.h5")
    solvemeter("train jobs jobs.h5 -o model.json")
    sweep = write_campaign("size = [1000, 8000]\ncompute_ranks = 1", "wall_time = '00:05:00'")
    short, long = result_of("campaign plan --model model.json", sweep)
    assert (short["wall_time_seconds"], short["ranks"]) == (120, 1)
    assert long["runtime_seconds"]["high"] < long["wall_time_seconds"] < 1.5 * 513
    assert long["node_hours"]["predicted"] == pytest.approx(513 / 3600, rel=0.05)
    assert long["energy_joules"]["predicted"] == pytest.approx(513 * 110, rel=0.05)
    printed = solvemeter("campaign plan --model model.json", sweep)
    assert "00:02:00" in printed.stdout
    assert float(printed.stdout.split("Node-hours")[1].split()[0]) == pytest.approx(
        515 / 3600, rel=0.05
    )
    assert "site.wall_time is 00:05:00, and more is proposed for 1 job" in printed.stderr


def test_training_takes_the_commonest_conditions_and_names_the_rest():
    write_jobs("jobs.h5", repetitions=pl.when(size=1000).then(5).otherwise(1))
    selection = training_jobs([Path("jobs.h5")], RAN_TO_THE_END, ())
    assert (len(selection.jobs), "8 with repetitions 5" in selection.notes[-1]) == (32, True)
    assert len(training_jobs([Path("jobs.h5")], RAN_TO_THE_END, [("repetitions", "5")]).jobs) == 8


def test_failures_and_estimates_are_left_out_and_named():
    status = pl.when(size=1000).then(pl.lit("failed")).otherwise("status")
    write_jobs("jobs.h5", status=status, energy_measured=pl.col("size") != 2000)
    selection = training_jobs([Path("jobs.h5")], RAN_TO_THE_END, ())
    assert (len(selection.jobs), selection.jobs["energy_joules"].count()) == (32, 24)
    assert "8 failed" in selection.notes[1]
    assert "estimate" in selection.notes[2]


@pytest.mark.parametrize(
    ("version", "runtime"),
    [
        (1, (32.9368769851571, 32.51405423639751, 33.36519825082168)),
        (2, (67, 61.65257259181955, 72.81123578930152)),
        (3, (67, 61.65257259186664, 72.81123578924594)),
    ],
)
def test_a_saved_model_predicts_what_it_did(version, runtime):
    model = FIXTURES / f"model-v{version}-jobs.json"
    row = result_of("predict jobs --size 8000 --compute-ranks 16", model)["predictions"][0]
    assert tuple(row["runtime_seconds"].values()) == pytest.approx(runtime, rel=1e-6)


def test_a_pickle_is_refused():
    Path("model.pkl").write_bytes(b"\x80\x04N.")
    with pytest.raises(InputError, match="not a model"):
        JobPredictor.load(Path("model.pkl"))
