import math

import pytest

from support.commands import refusal, result_of, solvemeter
from support.jobs import dataset, sweep

ASKED = "--ranks 4 --failure process --restart-seconds 0"


def of_cg(job):
    """Reconstruction costs 10% more work and recovers in 1 s. A checkpoint takes 2 s."""
    side, protection, faults = job["poisson"], job["protection"], job["faults"]
    work = 100 * (side / 100) ** 4 * (1.1 if protection == "reconstruction" else 1)
    first = 2 * (side / 100) ** 3 if protection == "checkpoints" else None
    parts = {"encode_seconds": 0.1 * bool(protection), "checkpoint_seconds": 3 * (first or 0)}
    parts |= {"recover_seconds": 1.0 * faults, "redone_seconds": 0.0}
    known = {"size": side**3, "iterations": 2 * side, "tolerance": int(bool(protection))}
    known |= {"first_checkpoint_seconds": first, "recoveries": faults, "rtol": 1e-8}
    return parts | known | {"solve_seconds": work + sum(parts.values()), "solver": "cg"}


@pytest.fixture
def jobs():
    axes = {"poisson": [60, 80, 100], "compute_ranks": [4], "ranks": [5]}
    protected = sweep(of_cg, 2, protection=["checkpoints", "reconstruction"], faults=[0, 1], **axes)
    dense = sweep(lambda job: 1.0, 9, size=[1000, 2000, 3000, 4000])
    return dataset(protected + sweep(of_cg, 2, protection=[None], **axes) + dense)


def test_the_expected_times_of_cgs_protections_follow_from_their_costs(jobs):
    advice = result_of(f"advise --poisson 100 --mtbf 50 {ASKED}", jobs)
    seconds = {row["protection"]: row["expected_seconds"] for row in advice["options"]}
    assert list(seconds) == ["none", "checkpoints", "reconstruction", "disk"]
    assert seconds["none"] == pytest.approx(50 * math.expm1(2), rel=0.01)
    assert seconds["reconstruction"] == pytest.approx(110 * (1 + 1 / 50), rel=0.03)
    dalys = min(50 * math.exp(1 / 50) * math.expm1((t + 2) / 50) * 100 / t for t in range(1, 50))
    assert dalys < seconds["checkpoints"] < 1.1 * dalys  # CG also saves after each recovery.
    assert advice["best"] == "reconstruction"


def test_the_work_of_cg_grows_with_the_fourth_power_of_the_side(jobs):
    advice = result_of(f"advise --poisson 150 --mtbf 1e9 {ASKED}", jobs)
    assert advice["options"][0]["expected_seconds"] == pytest.approx(100 * 1.5**4, rel=0.01)
    assert "measure poisson = " in refusal(f"advise --poisson 900 --mtbf 1e9 {ASKED}", jobs)


def test_the_text_says_how_to_run_it(jobs):
    line = f"advise --size 1000000 --where solver=cg --mtbf 50 {ASKED} --plot map.png"
    assert "--protection reconstruction --tolerance 1" in solvemeter(line, jobs).stdout
