import math
from pathlib import Path

import numpy as np
import pytest

from solvemeter.analysis.comparison.configurations import configurations_in
from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.benchmarks.advice import expectation
from solvemeter.benchmarks.advice.measured import measure_protections
from solvemeter.solvers.distribution.plan import Checkpointing, Plan
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.resilience import schedule

from support.commands import FIXTURES, refusal, result_of, solvemeter
from support.jobs import dataset, sweep

ASK = "advise jobs.h5 --ranks 4"


def figures(job):
    """At n = 1000 on 4 ranks: LU works for 10 s and IMe for 13; a rank takes 50 W."""
    scale, share = (job["size"] / 1000) ** 3, (job["size"] / 1000) ** 2
    is_lu, is_protected, faults = job["solver"] == "lu", job["tolerance"], job["faults"]
    parts = {"encode_seconds": 0.1 * share * is_protected, "recover_seconds": 0.05 * share * faults}
    parts["checkpoint_seconds"] = 0.2 * share * is_protected * is_lu
    parts["redone_seconds"] = scale * faults * is_lu
    seconds = (10 if is_lu else 13) * scale * 4 / job["compute_ranks"] + sum(parts.values())
    ranks = job["compute_ranks"] + is_protected * (1 if is_lu else 2)
    parts["first_checkpoint_seconds"] = 0.1 * share if parts["checkpoint_seconds"] else None
    whole = {"solve_seconds": seconds, "solve_energy_joules": 50 * ranks * seconds, "ranks": ranks}
    return parts | whole | {"recoveries": faults}


def study(**changes):
    axes = {"solver": ["lu", "ime"], "size": [500, 1000, 2000], "compute_ranks": [4], "block": [20]}
    axes |= {"tolerance": [0, 1], "faults": [0, 1]} | changes
    return [row for row in sweep(figures, 2, **axes) if row["faults"] <= row["tolerance"]]


def options_of(advice):
    return {option["protection"]: option for option in advice["options"]}


def test_expected_times_and_energies_worked_by_hand():
    dataset(study())
    options = options_of(result_of(ASK, "--size=1000", "--mtbf=20", "--restart-seconds=2"))
    none, checksums = options["none"], options["checksums"]
    assert none["expected_seconds"] == pytest.approx(20 * math.exp(0.1) * math.expm1(0.5))
    assert none["expected_joules"] == pytest.approx(200 * none["expected_seconds"])
    assert checksums["expected_seconds"] == pytest.approx(0.1 + 13 * (1 + 0.05 / 20), rel=1e-4)
    assert checksums["expected_joules"] == pytest.approx(300 * checksums["expected_seconds"])
    assert checksums["chance_of_loss"] == pytest.approx(13.13 / 20 * 0.05 / 20, rel=0.01)


def test_each_protection_is_the_best_somewhere_and_the_map_says_where():
    dataset(study())
    crossings = [
        row for row in result_of(ASK, "--size=1000", "--mtbf=9")["map"] if row["size"] == 1000
    ]
    assert [row["best"] for row in crossings[-3:]] == ["checksums", "checkpoints", "none"]
    for before, row in zip(crossings[-3:], crossings[-2:], strict=False):
        for factor, expected in ((0.9, before), (1.1, row)):
            advice = result_of(ASK, "--size=1000", "--mtbf", factor * row["from_mtbf_seconds"])
            assert advice["best"] == expected["best"]


def test_later_checkpoints_are_priced_apart_from_the_first():
    """At n = 1000, those after steps 24, 36 and 48 of 50 save the rows left after 12, 24 and 36."""
    (configurations,) = configurations_in([dataset(study())], (), Tariff())
    costs = measure_protections(configurations, None, [])["checkpoints"].costs(1000, 4, 0)
    later = 0.1 / (0.76**2 + 0.52**2 + 0.28**2)
    assert (costs.first_checkpoint[0], costs.checkpoint[0]) == pytest.approx((0.1, later))


def test_a_larger_solve_follows_the_law_and_is_called_an_extrapolation():
    dataset(study())
    advice = result_of("advise jobs.h5 --size 20000 --ranks 16 --mtbf 1e12")
    assert options_of(advice)["none"]["expected_seconds"] == pytest.approx(10 * 20**3 / 4, rel=1e-3)
    assert sum("extrapolation" in note for note in advice["notes"]) == 2


def test_a_solve_that_would_never_end_has_no_number():
    dataset(study())
    advice = result_of(ASK, "--size=2000", "--mtbf=0.05")
    assert options_of(advice)["none"]["expected_seconds"] is None
    assert "never ends" in solvemeter(ASK, "--size=2000", "--mtbf=0.05", "--plot=a.png").stdout
    assert Path("a.png").stat().st_size


def test_what_was_not_measured_is_missing_or_labelled():
    dataset(study(solver=["lu"], faults=[0]))
    advice = result_of(ASK, "--size=1000", "--mtbf=20")
    assert options_of(advice)["checksums"]["expected_seconds"] is None
    assert any("a recovery is estimated" in note for note in advice["notes"])


def test_jobs_with_other_settings_are_not_pooled():
    single = [row | {"precision": "single", "solve_seconds": 4.0} for row in study(size=[1000])]
    dataset(study() + single)
    for flags, seconds in (([], 10), (["--where=precision=single"], 4)):
        none = options_of(result_of(ASK, "--size=1000", "--mtbf=1e12", *flags))["none"]
        assert none["expected_seconds"] == pytest.approx(seconds)


def test_noise_widens_the_interval_and_leaves_a_close_rival_in_the_running():
    random = np.random.default_rng(0)
    dataset([r | {"solve_seconds": r["solve_seconds"] * random.lognormal(0, 0.1)} for r in study()])
    advice = result_of(ASK, "--size=1000", "--mtbf=100")
    none = options_of(advice)["none"]
    assert none["expected_seconds_low"] < 100 * math.expm1(0.1) < none["expected_seconds_high"]
    assert {advice["best"], *advice["rivals"]} >= {"none", "checkpoints"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--mtbf 0", "--mtbf"), ("--mtbf nan", "--mtbf"), ("--mtbf 9 --tolerance 3", "they have 1")],
)
def test_a_mistake_is_named(flags, cause):
    dataset(study())
    assert cause in refusal(f"{ASK} --size 1000 {flags}")


def test_a_run_of_format_1_gives_what_it_can():
    advice = result_of("advise --size 500 --ranks 2 --mtbf 9", FIXTURES / "run-v1.h5")
    assert sum(option["is_measured"] for option in advice["options"]) == 2


def played(plan, work, checkpoint, recovery, mtbf, random):
    """One solve on the solver's own schedule, with a failure at each tick of a Poisson clock."""
    now, failure, saved = 0.0, random.exponential(mtbf), 0
    due = schedule.first_checkpoint_step(plan, saved)
    while saved < plan.steps:
        left, next_left = (1 - step / plan.steps for step in (saved, due))
        steps, saving = work * (left**3 - next_left**3), checkpoint * left**2 * (due < plan.steps)
        if now + steps + saving < failure:
            now += steps + saving
            saved, due = (
                due,
                due < plan.steps
                and (schedule.next_checkpoint_step(plan, saved, due, steps, saving)),
            )
            continue
        while now < failure < now + steps + saving + recovery:
            now, failure, steps, saving = failure, failure + random.exponential(mtbf), 0, 0
        now, due = now + recovery, schedule.first_checkpoint_step(plan, saved)
    return now


@pytest.mark.parametrize("mtbf", [5.0, 30.0, 300.0])
def test_the_expected_time_with_checkpoints_is_the_mean_of_solves_played_out(mtbf):
    plan = Plan(METHODS["lu"], 600, 1, "double", (1, 1), 10, 1, Checkpointing(mtbf_seconds=mtbf))
    random = np.random.default_rng(0)
    mean = np.mean([played(plan, 100, 1, 0.5, mtbf, random) for _ in range(400)])
    costs = expectation.Costs(*np.array([[100], [0], [1], [1], [0.5]]))
    assert expectation.with_checkpoints(plan, costs, np.array([mtbf])) == pytest.approx(mean, 0.02)
