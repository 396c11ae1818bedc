import math
import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from solvemeter.analysis.jobs.dataset import Dataset, save_dataset
from solvemeter.analysis.jobs.schema import job_frame
from solvemeter.analysis.models.advice.crossings import map_crossings
from solvemeter.analysis.models.advice.evidence import read_evidence
from solvemeter.analysis.models.advice.question import Question
from solvemeter.analysis.models.advice.recommendation import advise
from solvemeter.benchmarks.planner import SolverPlanner
from solvemeter.errors import InputError
from solvemeter.solvers.distribution.shapes import squarest_grid

from benchmarks.figures.advice_extrapolation import SPLITS, held_out
from support.commands import FIXTURES, refusal, result_of, shared_data, solvemeter
from support.jobs import dataset, sweep

NEVER = 1e12


def figures(job):
    """At n = 1000 on 4 ranks, LU works for 10 s and IMe for 13. Each rank has a node of 50 W."""
    scale, share = (job["size"] / 1000) ** 3, (job["size"] / 1000) ** 2
    is_lu, tolerance, faults = job["solver"] == "lu", job["tolerance"], job["faults"]
    parts = {"encode_seconds": 0.1 * share * bool(tolerance)}
    parts["recover_seconds"] = 0.05 * share * bool(faults)
    parts["checkpoint_seconds"] = 0.2 * share * bool(tolerance) * is_lu
    if job.get("checkpoint_dir"):
        parts["checkpoint_seconds"] = 2 * share
    parts["redone_seconds"] = scale * bool(faults) * is_lu
    seconds = (10 if is_lu else 13) * scale * 4 / job["compute_ranks"] + sum(parts.values())
    rows = squarest_grid(job["compute_ranks"])[0]
    ranks = job["compute_ranks"] + tolerance * (1 if is_lu else rows)
    parts["first_checkpoint_seconds"] = 0.1 * share if parts["checkpoint_seconds"] else None
    whole = {"solve_seconds": seconds, "solve_energy_joules": 50 * ranks * seconds}
    return parts | whole | {"recoveries": int(bool(faults)), "ranks": ranks, "nodes": ranks}


def study(**changes):
    """Each job spends 3 s outside its solve."""
    axes = {"solver": ["lu", "ime"], "size": [500, 1000, 2000], "compute_ranks": [4], "block": [20]}
    axes |= {"tolerance": [0, 1], "faults": [0, 1]} | changes
    return [row for row in sweep(figures, 2, **axes) if row["faults"] in (0, row["tolerance"])]


def on_disk():
    return study(solver=["lu"], tolerance=[0], checkpoint_dir=["saved"])


def ask(rows, size=1000, ranks=4, mtbf=20, where=(), **more):
    Path("jobs.h5").unlink(missing_ok=True)
    return advise(
        read_evidence([dataset(rows)], where, SolverPlanner()), Question(size, ranks, mtbf, **more)
    )


def test_expected_times_and_energies_worked_by_hand():
    dataset(study())
    advice = result_of("advise jobs.h5 --ranks 4 --size 1000 --mtbf 20 --restart-seconds 2")
    none, _, checksums, disk = advice["options"]
    assert none["expected_seconds"] == pytest.approx(20 * math.exp(0.1) * math.expm1(0.5))
    assert none["expected_joules"] == pytest.approx(200 * none["expected_seconds"])
    chance = 0.1 / 20 + 13 / 20 * 0.05 / 20
    assert checksums["chance_of_loss"] == pytest.approx(chance, rel=0.01)
    assert checksums["expected_seconds"] == pytest.approx(13.157, abs=0.002)
    assert checksums["expected_joules"] == pytest.approx(300 * checksums["expected_seconds"])
    assert (checksums["spare_ranks"], checksums["nodes"], advice["ranks_per_node"]) == (2, 6, 1)
    assert (disk["is_measured"], disk["expected_seconds"]) == (False, None)
    assert {"size", "from_mtbf_seconds", "best"} <= set(advice["map"][0])


def test_a_tolerance_that_does_not_cover_a_node_is_never_the_best():
    rows = study() + on_disk()
    assert ask(rows, mtbf=3).best == "checkpoints"
    advice = ask(rows, mtbf=3, ranks_per_node=4)
    assert advice.best == "disk"
    assert map_crossings(advice).protections == ["none", "disk"]
    for name, least in (("checkpoints", 4), ("checksums", 2)):
        option = advice.options[name]
        assert (option.survives, option.seconds, option.least_tolerance) == (False, None, least)


def test_the_least_measured_tolerance_that_covers_a_node_is_taken():
    rows = study(tolerance=[0, 1, 2, 3], faults=[0, 1, 2, 3])
    assert ask(rows, ranks_per_node=4).options["checksums"].strategy.tolerance == 2
    assert ask(rows, ranks_per_node=4, tolerance=3).options["checksums"].strategy.tolerance == 3
    assert ask(rows, ranks_per_node=4, tolerance=1).options["checksums"].survives is False


@pytest.mark.slow
def test_on_one_node_only_the_disk_survives_it_but_a_process_can_be_asked_about():
    dataset([row | {"nodes": 1} for row in study() + on_disk()])
    question = "advise jobs.h5 --ranks 4 --size 1000 --mtbf 3"
    text = solvemeter(question).stdout
    assert "A node holds 6 ranks" in text
    assert text.count("does not survive") == 2
    assert "Quickest: checkpoints on disk" in text
    assert result_of(question, "--failure=process")["best"] == "checkpoints"


def test_the_advice_for_a_failure_that_ends_the_job_needs_no_spare():
    advice = ask(study() + on_disk(), mtbf=3)
    assert (advice.best, advice.best_if_job_ends) == ("checkpoints", "disk")


@pytest.mark.slow
def test_total_losses_are_in_the_time_and_their_chance_is_spelt_plainly():
    dataset(study())
    question = "advise jobs.h5 --ranks 4 --size 1000 --mtbf 0.2"
    assert result_of(question)["options"][2]["expected_seconds"] > 1e9
    text = solvemeter(question, "--plot=a.png").stdout
    assert ">99%" in text
    assert "never finishes" in text
    assert not re.search(r"e\+\d+%|inf|nan", text)
    assert Path("a.png").stat().st_size


def test_the_default_restart_is_the_time_outside_the_solve():
    none = ask(study()).options["none"]
    assert none.seconds.value == pytest.approx(20 * math.exp(3 / 20) * math.expm1(0.5))


def with_phases(rows, phases_of):
    phases = []
    for job, row in enumerate(rows):
        names, seconds = zip(*phases_of(row), strict=True)
        ends = np.cumsum(seconds)
        phases += zip([job] * len(names), names, ends - seconds, ends, strict=True)
    table = pl.DataFrame(phases, ["job", "phase", "start_seconds", "end_seconds"], orient="row")
    Path("phases.h5").unlink(missing_ok=True)
    tables = {"jobs": job_frame(rows), "phases": table}
    save_dataset(Path("phases.h5"), Dataset("campaign", "UTC", tables))
    return read_evidence([Path("phases.h5")], (), SolverPlanner())


def test_a_restart_is_a_launch_and_a_load_unless_a_restarted_job_shows_otherwise():
    def phases_of(row):
        again = (
            [("solve", 1.0), ("restart", 30.0), ("generate", 4.0)] if row.get("restarts") else []
        )
        return [("generate", 0.5), *again, ("solve", row["solve_seconds"]), ("verify", 1.5)]

    rows, question = study() + on_disk(), Question(1000, 4, 20)
    options = advise(with_phases(rows, phases_of), question).options
    assert options["none"].restart_seconds.value == pytest.approx(1 + 0.5)
    # Three checkpoints and a part of a fourth took 2 s, and one whole matrix is read.
    matrices = sum((1 + (1 - step / 50) ** 2) / 2 for step in (12, 24, 36, 48))
    assert options["disk"].restart_seconds.value == pytest.approx(1.5 + 2 / matrices)

    restarted = on_disk()[1] | {"restarts": 1, "resumed_from_step": 12, "solve_seconds": 77.0}
    others = [restarted | {"placement": "span"}, restarted | {"precision": "single"}]
    advice = advise(with_phases(rows + others, phases_of), question)
    assert advice.options["disk"].restart_seconds.value == pytest.approx(34)
    assert advice.options["none"].restart_seconds.value == pytest.approx(1.5)
    assert advice.unused["they were started again, with other settings"] == 1
    assert advice.jobs_used + advice.unused.total() == len(rows) + 2


@pytest.mark.slow
def test_each_protection_is_the_best_somewhere_and_the_map_says_where():
    rows = study()
    stretches = map_crossings(ask(rows)).mtbf_ranges(1000)[-3:]
    assert [each.best for each in stretches] == ["checksums", "checkpoints", "none"]
    for before, after in pairwise(stretches):
        for factor, expected in ((0.9, before), (1.1, after)):
            assert ask(rows, mtbf=factor * after.from_mtbf_seconds).best == expected.best


@pytest.mark.slow
def test_the_map_stops_where_the_jobs_do_and_is_not_clear_within_their_noise():
    assert max(map_crossings(ask(study(size=[1000]))).sizes) <= 1250
    random = np.random.default_rng(0)
    rows = [r | {"solve_seconds": r["solve_seconds"] * random.lognormal(0, 0.1)} for r in study()]
    advice = ask(rows, mtbf=100, restart_seconds=0)
    none = advice.options["none"].seconds
    assert none.low < 100 * math.expm1(0.1) < none.high
    assert {advice.best, *advice.rivals} >= {"none", "checkpoints"}
    chart = map_crossings(advice)
    assert not chart.is_clear[chart.sizes.index(1000), chart.mtbfs_seconds.searchsorted(100)]
    assert map_crossings(ask(study())).mtbf_ranges(1000)[-1].clear_from_mtbf_seconds


def test_later_checkpoints_are_priced_apart_from_the_first():
    """At n = 1000, those after steps 24, 36 and 48 of 50 save the rows left after 12, 24 and 36."""
    costs = ask(study()).options["checkpoints"].estimators[0].costs(1000)
    later = 0.1 / (0.76**2 + 0.52**2 + 0.28**2)
    assert (costs.first_checkpoint[0], costs.checkpoint[0]) == pytest.approx((0.1, later))


def test_the_interval_widens_with_the_distance_from_the_jobs():
    rows, widths = study(compute_ranks=[4, 16]), []
    for size, ranks in ((2000, 16), (4000, 16), (4000, 32), (16_000, 64)):
        seconds = ask(rows, size, ranks, NEVER).options["none"].seconds
        assert seconds.value == pytest.approx(40 * (size / 1000) ** 3 / ranks, rel=1e-3)
        widths.append(seconds.high / seconds.low)
    assert widths == sorted(widths)
    assert widths[0] < 1.01 < 1.5 < widths[1]


@pytest.mark.parametrize(("size", "ranks"), [(1000, 1000), (2_000_000, 4), (50, 4), (1000, 1)])
def test_far_from_the_jobs_it_refuses_and_names_runs_that_do_give_an_answer(size, ranks):
    with pytest.raises(InputError, match="too far from the measured") as refused:
        ask(study(), size, ranks, NEVER)
    lists = re.findall(r"\[(.*?)\]", str(refused.value))
    sizes, rank_counts = (list(map(int, each.split(","))) for each in lists)
    rows = study() + study(size=sizes, compute_ranks=rank_counts)
    assert ask(rows, size, ranks, NEVER).options["none"].seconds


def test_jobs_on_one_node_say_nothing_of_more_ranks_on_several():
    rows = [row | {"nodes": 1} for row in study(compute_ranks=[4, 16], tolerance=[0])]
    with pytest.raises(InputError, match="every job ran on one node"):
        ask(rows, ranks=32)
    assert ask(rows, ranks=32, ranks_per_node=32).best == "none"


def test_the_quickest_unprotected_solver_is_the_baseline_and_every_unused_job_has_a_reason():
    library = sweep(lambda job: 4.0, solver=["scalapack"], compute_ranks=[4], nodes=[4], ranks=[4])
    failed = [row | {"status": "failed", "solve_seconds": 1.0} for row in study(size=[1000])]
    rows = study() + library + failed + [{"status": "completed", "command": "sleep 1"}]
    advice = ask(rows, mtbf=NEVER)
    assert advice.options["none"].strategy.solver == "scalapack"
    assert advice.options["none"].seconds.value == pytest.approx(4)
    assert advice.unused["they did not solve their system (failed)"] == len(failed)
    assert advice.jobs_used + advice.unused.total() == len(rows)


@pytest.mark.parametrize("status", ["unrecovered", "planned"])
def test_a_protection_with_no_measured_recovery_is_not_priced(status):
    rows = [row | {"status": status} if row["faults"] else row for row in study()]
    advice = ask(rows, mtbf=3)
    assert advice.best == "none"
    assert "no job recovered from a fault" in advice.options["checksums"].reason


@pytest.mark.parametrize(("column", "value"), [("precision", "single"), ("block", 50)])
def test_jobs_with_other_settings_are_not_pooled(column, value):
    others = [row | {column: value, "solve_seconds": 4.0} for row in study(size=[1000])]
    for where, seconds in (((), 10), ([(column, str(value))], 4)):
        none = ask(study() + others, mtbf=NEVER, where=where).options["none"]
        assert none.seconds.value == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--mtbf 0", "--mtbf"),
        ("--mtbf nan", "--mtbf"),
        ("--mtbf 9 --ranks-per-node 0", "--ranks-per-node"),
        ("--mtbf 9 --tolerance 3", "they have 1"),
        ("--mtbf 9 --ranks 1000", "compute_ranks = [250, 500]"),
    ],
)
def test_a_mistake_is_named(flags, cause):
    dataset(study())
    assert cause in refusal(f"advise jobs.h5 --ranks 4 --size 1000 {flags}")


def test_a_run_of_format_1_gives_what_it_can():
    evidence = read_evidence([FIXTURES / "run-v1.h5"], (), SolverPlanner())
    advice = advise(evidence, Question(24, 1, 9, failure="process"))
    assert list(advice.offered) == ["none", "checkpoints"]
    restart = advice.options["none"].restart_seconds
    assert 0 < restart.low < 1 < 5 < restart.high  # A single run does not time its launch.


def test_the_study_has_scalapack_as_its_baseline_and_lies_within_the_intervals():
    solvemeter("import c6enpls -o study.h5", shared_data("c6enpls/CLEAN_C6EnPLS_dataset"))
    path, where = Path("study.h5"), [("precision", "double")]
    advice = advise(read_evidence([path], where, SolverPlanner()), Question(42_240, 576, 86_400))
    assert list(advice.offered) == ["none"]
    assert advice.options["none"].seconds.value == pytest.approx(33.5, abs=1)
    assert advice.layout.ranks_per_node == 48

    where += [("solver", "scalapack"), ("placement", "fill"), ("condition", "1")]
    cases = list(held_out(path, where, SPLITS["64 to 256 ranks"]))
    assert sum(each.low <= true <= each.high for each, true in cases) >= 0.9 * len(cases) > 10


def failed(status="failed", **axes):
    return [row | {"status": status, "solve_seconds": None} for row in study(**axes)]


@pytest.mark.parametrize("size", [3500, 4000, 9000])
def test_a_solve_near_or_beyond_failed_jobs_is_refused_and_they_are_named(size):
    rows = failed(size=[4000], solver=["lu"], tolerance=[0]) + study(solver=["lu"])
    with pytest.raises(InputError, match=r"2 of 2 jobs did not solve n = 4,000 .*job 0, 1: failed"):
        ask(rows, size, mtbf=NEVER)


def test_the_map_stops_before_the_failed_jobs():
    advice = ask(study() + failed(size=[4000]), 2000)
    assert 2000 <= max(map_crossings(advice).sizes) < 3000


def test_a_failure_on_more_ranks_rules_out_that_size_on_fewer():
    rows = study(compute_ranks=[4, 16]) + failed(size=[2100], compute_ranks=[16])
    with pytest.raises(InputError, match="did not solve n = 2,100"):
        ask(rows, 2200, mtbf=NEVER)


@pytest.mark.parametrize("solved_sizes", [[], [500, 1000]])
def test_a_protection_that_failed_is_not_offered_while_the_others_are(solved_sizes):
    protected = {"solver": ["ime"], "tolerance": [1]}
    rows = study(solver=["lu"]) + study(size=solved_sizes, **protected)
    advice = ask(rows + failed(size=[2000], **protected), 2000)
    assert list(advice.offered) == ["none", "checkpoints"]
    assert "4 of 4 jobs did not solve n = 2,000" in advice.options["checksums"].reason


@pytest.mark.parametrize(
    "change",
    [{"status": "cancelled"}, {"precision": "single"}, {"faults": 2}, {"size": 700}],
    ids=str,
)
def test_a_failure_that_says_nothing_of_the_solve_does_not_rule_it_out(change):
    rows = study() + [row | change for row in failed(size=[4000])]
    assert len(ask(rows, 4000, mtbf=NEVER).offered) == 3


def test_double_precision_is_preferred_to_a_commoner_one():
    single = [row | {"precision": "single"} for row in study()]
    assert ask(single + study(size=[1000])).settings["precision"] == "double"


@pytest.mark.slow
def test_the_settings_that_were_taken_are_in_the_heading_the_flags_and_the_json():
    dataset([row | {"precision": "single", "threads": 8} for row in study()])
    question = "advise jobs.h5 --ranks 4 --size 1000 --mtbf 3"
    text = solvemeter(question).stdout
    assert "on 4 ranks in single precision" in text
    assert "settings: threads 8" in text
    assert "--solver lu --precision single --threads 8 --grid 2x2 --block 20 --tolerance 1" in text
    assert "an unprotected solve from" in text
    advice = result_of(question)
    assert (advice["precision"], advice["settings"]["threads"]) == ("single", 8)


def test_a_slower_solver_is_not_the_baseline_while_a_quicker_one_is_out_of_reach():
    def with_library(seconds):
        axes = {"solver": ["scalapack"], "compute_ranks": [4], "nodes": [4], "ranks": [4]}
        return study() + sweep(lambda job: seconds, **axes)

    with pytest.raises(InputError, match=r"scalapack may be quicker .* size = \[2000\]"):
        ask(with_library(4.0), 2000, mtbf=NEVER)
    assert ask(with_library(40.0), 2000, mtbf=NEVER).options["none"].strategy.solver == "lu"


def test_nothing_is_recommended_on_an_interval_that_extrapolation_has_blown_up():
    rows = study(tolerance=[0])
    with pytest.raises(InputError, match=r"factor of 100; measure size = \[4000, 8000\]"):
        ask(rows, 16_000, mtbf=5000)
    assert ask(rows, 16_000, mtbf=NEVER).best == "none"
    assert ask(rows, 2000, mtbf=10).best == "none"


def test_times_that_do_not_grow_like_a_solve_are_named_as_the_cause():
    rows = [row | {"solve_seconds": 5.0} for row in study(tolerance=[0], size=[1000, 1500])]
    with pytest.raises(InputError, match=r"stray by a factor of 3\.4"):
        ask(rows, 3000)


def test_a_protection_that_was_not_timed_apart_names_the_run_that_would():
    rows = [row | {"encode_seconds": None, "source": "c6enpls"} for row in study()]
    reason = ask(rows).options["checksums"].reason
    assert reason.endswith("solvemeter run --solver ime --tolerance 1 --fault 0@0.5")
