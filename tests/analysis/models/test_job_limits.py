"""What a model of jobs declines to price or to recommend."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from threadpoolctl import threadpool_info, threadpool_limits

from solvemeter.analysis.jobs.selection import RAN_TO_THE_END
from solvemeter.analysis.models.jobs.cost_model import Intervals
from solvemeter.analysis.models.jobs.predictor import JobPredictor
from solvemeter.analysis.models.jobs.totals import (
    has_prediction,
    least_energy,
    total,
    wall_seconds,
    why_none_meets_deadline,
)
from solvemeter.analysis.models.jobs.training import training_jobs
from solvemeter.analysis.models.origin import Origin
from solvemeter.benchmarks.campaign import predictions
from solvemeter.benchmarks.campaign.attempt import RESULT
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.cli.commands import train
from solvemeter.errors import InputError
from solvemeter.harness.machine import cpu_description
from solvemeter.harness.storage.run_file import read_run

from support.campaigns import write_campaign
from support.commands import FIXTURES, refusal, solvemeter
from support.jobs import dataset, sweep

SIZES = [1000, 2000, 4000]
PROTECTED = {"tolerance": [1], "faults": [0, 1]}


@pytest.fixture(autouse=True)
def intervals_without_cross_validation(monkeypatch):
    monkeypatch.setattr(Intervals, "fit", lambda *arguments: Intervals(1.1, {}))


def jobs_of(status=lambda job: "passed", **axes):
    """Make up jobs in which IMe takes three times as long as the other solver."""

    def figures(job):
        seconds = (job["size"] / 1000) ** 3 * (3 if job["solver"] == "ime" else 1)
        return {"solve_seconds": seconds, "status": status(job)}

    return sweep(figures, **{"solver": ["lu", "ime"], "size": SIZES} | axes)


def study_jobs():
    def status(job):
        return "unrecovered" if job["solver"] == "scalapack" and job["faults"] else "completed"

    axes = {"solver": ["scalapack", "ime"], "source": ["c6enpls"], "block": [24], "ranks": [2]}
    return jobs_of(status, **axes, **PROTECTED)


def model_of(rows, where=()):
    training = training_jobs([dataset(rows)], RAN_TO_THE_END, where)
    JobPredictor.fit(training).save(Path("model.json"))
    return JobPredictor.load(Path("model.json"))


def as_format_2():
    """Load model.json without the fields that format 2 lacks."""
    document = json.loads(Path("model.json").read_text())
    for name in ("origin", "scopes", "outcomes"):
        del document["model"][name]
    del document["crc32"]
    Path("old.json").write_text(json.dumps(document | {"format_version": 2}))
    return JobPredictor.load(Path("old.json"))


def asked(model, stand_in=None, **settings):
    given = dict.fromkeys(predictions.SETTINGS, ()) | {"size": [3000]}
    given |= {name: [value] for name, value in settings.items()}
    return predictions.predict_settings(given, model, stand_in, print)


def planned(model, dimensions="", site="", stand_in=None):
    path = write_campaign(f"size = 3000\ncompute_ranks = 1\n{dimensions}", site)
    return predictions.predict_campaign(Campaign(path), model, stand_in, print)


def best_solver(model, **settings):
    return least_energy(asked(model, **settings), 1e6)["solver"]


def test_a_solver_that_never_recovered_is_marked_and_not_recommended():
    for model in (model_of(study_jobs()), as_format_2()):
        assert best_solver(model, tolerance=1) == "scalapack"
        assert best_solver(model, tolerance=1, faults=1) == "ime"
        ime, scalapack = rows = asked(model, tolerance=1, faults=1)
        assert (ime["expected_to_solve"], scalapack["expected_to_solve"]) == (True, False)
        assert (wall_seconds(scalapack), total(rows)["jobs_expected_to_fail"]) == (None, 1)
    lines = solvemeter("predict jobs old.json --size 3000 --faults 1").stdout.splitlines()
    assert [line.split()[0] for line in lines if "expected to fail" in line] == ["scalapack"]
    assert "Trained on the C6EnPLS study's solvers on CRESCO6" in lines


@pytest.mark.parametrize("where", [(), [("status", "passed")]])
@pytest.mark.parametrize("failure", ["failed", "timeout"])
def test_a_failure_rules_out_the_configurations_nearest_to_it(failure, where):
    def status(job):
        return failure if (job["solver"], job["size"]) == ("lu", 4000) else "passed"

    model = model_of(jobs_of(status, size=[500, *SIZES]), where)
    chosen = [best_solver(model, size=size) for size in (100, 2500, 3000, 4000, 9000)]
    assert chosen == ["lu", "lu", "ime", "ime", "ime"]


def test_a_failure_at_one_condition_number_and_precision_leaves_the_others():
    def status(job):
        return "failed" if (job["precision"], job["condition"]) == ("single", 1e9) else "passed"

    axes = {"solver": ["lu"], "precision": ["single", "double"], "condition": [1.0, 10.0, 1e9]}
    model = model_of(jobs_of(status, **axes))
    cases = ("single", 1e9), ("single", 10.0), ("double", 1e9)
    rows = [asked(model, precision=each, condition=condition)[0] for each, condition in cases]
    assert [row["expected_to_solve"] for row in rows] == [False, True, True]


def test_a_failure_that_was_outnumbered_and_a_cancelled_job_rule_nothing_out():
    rows = jobs_of() * 2 + jobs_of(lambda job: "failed") + jobs_of(lambda job: "cancelled") * 3
    assert best_solver(model_of(rows)) == "lu"


def test_an_older_model_with_failures_recommends_nothing():
    model_of(jobs_of() + jobs_of(lambda job: "failed", solver=["lu"], size=[8000]))
    rows = asked(as_format_2())
    assert [(has_prediction(row), row["expected_to_solve"]) for row in rows] == [(True, None)] * 2
    assert "train it again" in refusal("predict jobs old.json --size 8000 --deadline 9999")


def test_random_faults_without_a_tolerance_are_refused():
    with pytest.raises(InputError, match="cannot recover"):
        asked(JobPredictor.load(FIXTURES / "model-v3-jobs.json"), tolerance=0, random_faults=1)


def test_the_study_prices_our_solvers_only_when_it_is_named():
    for model in (model_of(study_jobs()), as_format_2()):
        with pytest.raises(InputError, match="--stand-in c6enpls"):
            planned(model, "solver = 'ime'\ntolerance = 1", "oversubscribe = true")
        with pytest.raises(InputError, match="--stand-in c6enpls"):
            asked(model, solver="lu")
        with pytest.raises(InputError, match="source is 'c6enpls'"):
            asked(model, "yes", solver="lu")
        (job,) = planned(model, "tolerance = 1", "oversubscribe = true", "c6enpls")
        assert has_prediction(job)
        assert job["trained_on"] == {"implementation": "c6enpls", "machine": "CRESCO6"}
        assert job["warnings"][0].startswith("stand-in")
    assert "--stand-in c6enpls" in refusal("campaign plan sweep.toml --model model.json")
    printed = solvemeter("campaign plan sweep.toml --model model.json --stand-in c6enpls").stdout
    assert "the C6EnPLS study's solvers on CRESCO6" in printed


def test_the_study_is_not_pooled_with_other_jobs():
    with pytest.raises(InputError, match="one implementation"):
        model_of(study_jobs() + jobs_of())


def test_a_local_campaign_needs_a_model_of_this_cpu():
    model = model_of(jobs_of(cpu=[cpu_description()]))
    assert planned(model)[0]["warnings"] == []
    other = replace(model, origin=Origin("solvemeter", "Other CPU"))
    with pytest.raises(InputError, match="--stand-in 'Other CPU'"):
        planned(other)
    assert has_prediction(planned(other, stand_in="other cpu")[0])


def test_a_batch_campaign_is_known_by_its_results_and_not_by_the_login_node():
    model, site = (
        model_of(jobs_of(cpu=[cpu_description()])),
        "scheduler = 'slurm'\ncores_per_node = 4",
    )
    with pytest.raises(InputError, match="which CPU the slurm nodes have"):
        planned(model, site=site)

    campaign = Campaign(Path("sweep.toml"))
    with campaign.journal.locked():
        attempt = campaign.journal.next_attempt(campaign.jobs[0].name)
        campaign.journal.begin(attempt, "slurm", None)
    attempt.folder.mkdir(parents=True)
    (attempt.folder / RESULT).write_bytes((FIXTURES / "run-v1.h5").read_bytes())
    cpu = read_run(FIXTURES / "run-v1.h5").provenance.cpu
    assert has_prediction(planned(replace(model, origin=Origin("solvemeter", cpu)), site=site)[0])
    with pytest.raises(InputError, match="the jobs run on"):
        planned(replace(model, origin=Origin("solvemeter", "Other CPU")), site=site)


def test_a_setting_that_never_varied_has_no_figure_at_another_value():
    others = {"power_cap_watts": 100, "cpu_frequency_mhz": 2000, "threads": 2, "nodes": 2}
    others |= {"compute_ranks": 2, "precision": "single", "tolerance": 1, "placement": "span"}
    others |= {"condition": 10, "block": 7, "checkpoint_every": 2, "fault_mode": "kill"}
    for model in (model_of(jobs_of()), as_format_2()):
        assert all(map(has_prediction, asked(model, threads=1, tolerance=0, placement="fill")))
        for name, value in (others | {"mtbf_seconds": 60}).items():
            rows = asked(model, **{name: value})
            assert not any(map(has_prediction, rows)), name
            assert (least_energy(rows, 1e6), total(rows)["node_hours"]["high"]) == (None, None)
            assert f"trained with {name}" in rows[0]["warnings"][0]
    printed = solvemeter("predict jobs model.json --size 3000 --power-cap 100").stdout
    assert printed.count("no prediction") == 2


def test_a_campaign_has_no_figure_for_a_setting_that_training_lacked():
    model = model_of(jobs_of(solver=["lu"], compute_ranks=[1, 2], **PROTECTED))
    protected, site = "tolerance = 1\nfaults = 1\n", "oversubscribe = true"
    assert has_prediction(planned(model, protected, site)[0])
    for line in (
        *("power_cap_watts = 90", "checkpoint_dir = 'saved'", "fault_moment = '0.9'", "block = 7"),
        "environment.OPENBLAS_CORETYPE = 'Haswell'",
    ):
        assert not has_prediction(planned(model, protected + line, site)[0]), line
    path = write_campaign(f"size = 3000\n{protected}grid = ['1x2', '2x1']", site)
    rows = predictions.predict_campaign(Campaign(path), model, None, print)
    assert list(map(has_prediction, rows)) == [True, False]


def test_one_solver_is_not_priced_from_what_only_another_ran():
    rows = jobs_of() + jobs_of(solver=["lu"], precision=["single"], tolerance=[0, 2])
    model = model_of(rows)
    assert list(map(has_prediction, asked(model, precision="single"))) == [False, True]
    by_tolerance = [asked(model, solver="lu", tolerance=each)[0] for each in (1, 2, 3)]
    assert list(map(has_prediction, by_tolerance)) == [True, True, False]
    assert not has_prediction(asked(model, solver="ime", tolerance=2)[0])


def test_a_fixed_block_and_one_cap_speak_only_for_themselves():
    model = model_of(jobs_of(block=[48], power_cap_watts=[89.9]))
    assert all(
        has_prediction(row) and row["block"] == 48 for row in asked(model, power_cap_watts=90)
    )
    assert has_prediction(planned(model, "block = 48\npower_cap_watts = 90")[0])
    for lines in ("block = 48", "power_cap_watts = 90", "block = 48\npower_cap_watts = 120"):
        assert not has_prediction(planned(model, lines)[0])


def test_training_and_stored_trees_use_one_thread(monkeypatch):
    counts = []

    def counting(*arguments):
        counts.extend(library["num_threads"] for library in threadpool_info())
        raise InputError("counted")

    monkeypatch.setattr(train, "training_jobs", counting)
    with threadpool_limits(2):
        CliRunner().invoke(train.command, ["jobs", "jobs.h5"])
    assert set(counts) == {1}
    for model in model_of(jobs_of()).models.values():
        assert json.loads(model.trees.save_config())["learner"]["generic_param"]["nthread"] == "1"


@pytest.mark.parametrize("output", ["sweep.toml", "sweep.campaign/journal.jsonl"])
def test_collect_cannot_overwrite_the_campaign(output):
    campaign = Campaign(write_campaign("size = 100\ncompute_ranks = 1"))
    with campaign.journal.locked():
        campaign.journal.begin(campaign.journal.next_attempt(campaign.jobs[0].name), "local", None)
    before = Path(output).read_bytes()
    assert "input" in refusal("campaign collect sweep.toml --force -o", output)
    assert Path(output).read_bytes() == before


def parallel_jobs(*shapes):
    """Make up jobs of LU that scale perfectly. A shape is the ranks, the threads and the nodes."""
    return [
        job
        for ranks, threads, nodes in shapes
        for job in sweep(
            lambda job: (job["size"] / 100) ** 3 / job["ranks"] / job["threads"],
            size=SIZES,
            compute_ranks=[ranks],
            ranks=[ranks],
            threads=[threads],
            nodes=[nodes],
        )
    ]


def test_a_cluster_has_no_figure_for_more_ranks_on_a_node_than_training_had():
    jobs = parallel_jobs((4, 1, 1), (8, 1, 2), (16, 1, 4), (6, 1, 2))
    for model in (model_of(jobs), as_format_2()):
        rows = asked(model, nodes=2)
        assert [row["compute_ranks"] for row in rows if not has_prediction(row)] == [16]
        assert "needs 8 cores on a node, and training used at most 4" in rows[-1]["warnings"][0]
        assert least_energy(rows, 1e6)["compute_ranks"] == 8
        assert has_prediction(asked(model, compute_ranks=64)[0])
        site = "scheduler = 'slurm'\ncores_per_node = 8"
        path = write_campaign("size = 3000\ncompute_ranks = [4, 16]", site)
        rows = predictions.predict_campaign(Campaign(path), model, "unknown", print)
        assert list(map(has_prediction, rows)) == [True, False]


def test_a_job_gets_enough_nodes_for_whole_ranks_of_threads():
    model = model_of(parallel_jobs((10, 1, 1), (20, 1, 2), (4, 4, 2)))
    (row,) = asked(model, compute_ranks=5, threads=4)
    assert (row["nodes"], has_prediction(row)) == (3, True)


def test_one_node_extrapolates_to_more_cores_but_does_not_recommend_them():
    model = model_of(parallel_jobs((1, 1, 1), (4, 1, 1), (2, 2, 1), (1, 4, 1)))
    for each in (model, replace(model, cores_per_node=None)):
        rows = asked(each)
        assert all(has_prediction(row) and row["nodes"] == 1 for row in rows)
        for row in rows:
            fits = row["ranks"] * row["threads"] <= 4
            assert (row["known_to_fit"], not row["warnings"]) == (fits, fits)
        assert least_energy(rows, 1e6)["known_to_fit"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_model_of_one_node_does_not_recommend_more_ranks(version):
    rows = asked(JobPredictor.load(FIXTURES / f"model-v{version}-jobs.json"), compute_ranks=16)
    assert all(map(has_prediction, rows))
    assert least_energy(rows, 1e6) is None
    assert "more cores on a node" in why_none_meets_deadline(rows, 1e6)


def test_a_deadline_without_an_answer_says_why():
    model = model_of(jobs_of())
    lacking, slow = asked(model, compute_ranks=2), asked(model)
    assert why_none_meets_deadline(lacking, 100).endswith(
        "to compare with the deadline: ime was trained with compute_ranks 1 only, not 2"
    )
    assert why_none_meets_deadline(slow, 1).endswith("to solve its system within 1 s")
    assert why_none_meets_deadline(slow + lacking, 1).endswith(
        "within 1 s; 2 of the 4 had no prediction"
    )
