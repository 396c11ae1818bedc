"""Further targets of the job model, the importance of its features, and models of CG."""

import pytest

from support.commands import refusal, result_of, solvemeter
from support.jobs import dataset, sweep

SIZES = [1000, 2000, 3000, 4000]


def figures(job):
    celsius = {"span": 50, "fill": 70}[job["placement"]]
    measured = {"solve_seconds": job["size"] ** 3 / 1e9, "mean_cpu_celsius": celsius}
    measured["mean_fan_rpm"] = 5000 if job["solver"] == "lu" else None
    return measured | {"checkpoint_seconds": 4.0 * job["tolerance"]}


@pytest.fixture
def jobs():
    axes = {"size": SIZES, "placement": ["span", "fill"], "tolerance": [0, 1]}
    return dataset(sweep(figures, 2, solver=["lu", "ime"], **axes))


def predicted(flags, column):
    return [
        row[column]["predicted"] for row in result_of(f"predict jobs m.json {flags}")["predictions"]
    ]


@pytest.mark.slow
def test_any_column_is_predicted_and_its_cause_is_the_important_feature(jobs):
    targets = "--target mean_cpu_celsius --target checkpoint_seconds --target mean_fan_rpm"
    scores = result_of(f"train jobs {targets} -o m.json", jobs)
    causes = {"mean_cpu_celsius": "placement", "checkpoint_seconds": "tolerance", "runtime": "size"}
    for target, cause in causes.items():
        shares = scores[target]["importance"]
        assert (shares[cause] > 0.9, sum(shares.values())) == (True, pytest.approx(1))
        assert scores[target]["mape"] < 10
    flags = "--solver lu --size 2500 --placement fill --tolerance 0 --tolerance 1"
    assert predicted(flags, "mean_cpu_celsius") == pytest.approx([70, 70], abs=1)
    assert predicted(flags, "checkpoint_seconds") == pytest.approx([0, 4], abs=0.3)
    by_solver = predicted("--size 2500 --placement fill", "mean_fan_rpm")
    assert by_solver == [None, pytest.approx(5000, rel=0.01)]
    assert "mean_cpu_celsius (°C)" in solvemeter(f"predict jobs m.json {flags}").stdout


@pytest.mark.parametrize(
    ("target", "message"),
    [("size", "is a setting"), ("status", "not a number"), ("mean_cpu_celcius", "did you mean")],
)
def test_a_column_that_cannot_be_a_target_is_refused(jobs, target, message):
    assert message in refusal(f"train jobs --target {target}", jobs)


@pytest.mark.slow
def test_cg_is_extrapolated_to_a_larger_poisson_problem():
    def of_cg(job):
        seconds = 1e-6 * job["poisson"] ** 4
        return {"size": job["poisson"] ** 3, "solve_seconds": seconds, "grid": "1x1"}

    rows = sweep(of_cg, solver=["cg"], rtol=[1e-8], poisson=range(32, 129, 12))
    solvemeter("train jobs -o m.json", dataset(rows))
    assert predicted("--poisson 200", "runtime_seconds") == [pytest.approx(1603, rel=0.05)]
    assert predicted("--size 1000", "runtime_seconds") == [None]
