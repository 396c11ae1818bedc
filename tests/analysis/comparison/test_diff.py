import numpy as np
import pytest

from support.commands import FIXTURES, refusal, result_of, solvemeter
from support.jobs import dataset, sweep
from tests.soaks.false_alarms import simulate


def measured(name, factors=(1, 1), repetitions=5, **same):
    random = np.random.default_rng(list(name.encode()))
    by_size = dict(zip((1000, 2000), factors, strict=True))

    def seconds(job):
        return by_size[job["size"]] * job["size"] * random.normal(0.01, 0.0002)

    axes = {"size": by_size} | {key: [value] for key, value in same.items()}
    return dataset(sweep(seconds, repetitions, **axes), name)


@pytest.mark.slow
def test_a_change_is_found_where_it_is_with_what_differs_in_provenance():
    files = measured("a.h5", blas="old"), measured("b.h5", (1.2, 1), blas="new")
    rows = [row for row in result_of("diff", *files) if row["metric"] == "solve_seconds"]
    verdicts = {row["configuration"]["size"]: row["verdict"] for row in rows}
    assert verdicts == {1000: "higher", 2000: "unresolved"}
    assert rows[0]["low"] < 1.2 < rows[0]["high"] < 1.3
    assert result_of("diff", *reversed(files))[0]["verdict"] == "lower"
    assert solvemeter("diff", *files).stdout.splitlines()[-1].split() == ["blas", "old", "new"]


@pytest.mark.slow
def test_the_gate_fails_only_for_a_resolved_change_past_its_limit():
    before, after = measured("a.h5"), measured("b.h5", (1.2, 0.5))
    done = solvemeter("diff --fail-if-slower 5", before, after, exit_code=1)
    assert "the worst is lu, n = 1000" in done.stderr
    solvemeter("diff --fail-if-slower 30", before, after)
    solvemeter("diff --fail-if-slower 0", before, measured("c.h5"))


def test_the_gate_is_not_passed_by_failing_or_by_measuring_once():
    rows = sweep(lambda job: 1.5, 3, size=[1000, 2000])
    broken = [row | {"status": "failed"} if row["size"] == 2000 else row for row in rows]
    files = dataset(rows, "a.h5"), dataset(broken, "b.h5")
    assert "3 more jobs failed" in solvemeter("diff --fail-if-slower 5", *files, exit_code=1).stderr
    once = measured("c.h5", repetitions=1), measured("d.h5", (9, 9), repetitions=1)
    assert {row["verdict"] for row in result_of("diff", *once)} == {"unresolved"}
    assert "repeated" in solvemeter("diff --fail-if-slower 5", *once, exit_code=2).stderr


@pytest.mark.parametrize("change", [{"energy_scope": "components"}, {"energy_measured": False}])
def test_energy_of_another_kind_is_not_compared(change):
    rows = result_of("diff", measured("a.h5"), measured("b.h5", **change))
    assert {row["metric"] for row in rows} == {"solve_seconds", "runtime_seconds"}


def test_other_settings_are_not_compared():
    files = measured("a.h5"), measured("b.h5", precision="single")
    assert "they differ in precision" in refusal("diff", *files)


def test_a_dataset_of_format_1_is_compared():
    rows = result_of("diff", *[FIXTURES / "dataset-v1.h5"] * 2)
    assert {row["ratio"] for row in rows} == {1}


@pytest.mark.slow
def test_false_alarms_are_rare_and_a_tenth_is_found_under_3_per_cent_of_noise():
    alarms, found = np.mean([simulate(10, "normal", seed) for seed in range(1000)], axis=0)
    assert (alarms <= 0.05, found >= 0.9) == (True, True), (alarms, found)


def test_a_trace_whose_threads_were_not_counted_is_compared_with_one_whose_threads_were():
    traced = {"source": "run", "solver": None, "command": "app", "program": "app"}
    files = measured("a.h5", **traced), measured("b.h5", threads=4, **traced)
    assert {row["metric"] for row in result_of("diff", *files)} >= {"runtime_seconds"}
    counted = measured("c.h5", threads=1, **traced)
    assert "threads (1 before, 4 after)" in refusal("diff", counted, files[1])
