import numpy as np
import pytest

from support.campaigns import collected, write_campaign
from support.commands import refusal, result_of, solvemeter


@pytest.mark.parametrize("solver", ["lu", "ime"])
def test_the_answer_is_lapacks_in_double_precision(solver):
    a, b = np.random.default_rng(0).normal(size=(2, 90, 90))
    np.save("a.npy", a)
    np.save("b.npy", b[0])
    options = "--matrix a.npy --rhs b.npy --solution x.npy --grid 1x2"
    result = result_of(f"run --solver {solver} --precision mixed {options}")
    assert (result["precision"], result["factor_precision"]) == ("mixed", "single")
    assert 1 <= result["refinement_steps"] <= 4
    np.testing.assert_allclose(np.load("x.npy"), np.linalg.solve(a, b[0]), rtol=0, atol=1e-11)


@pytest.mark.slow
def test_a_fallback_is_told():
    text = solvemeter("run --precision mixed --size 150 --condition 1e13 --grid 1x2").stdout
    assert "x is from factors in double precision" in text
    assert "refinement stalled" in text


def test_scalapack_has_none():
    assert "mixed precision" in refusal("run --solver scalapack --precision mixed")


@pytest.mark.slow
def test_it_is_a_dimension_of_a_campaign():
    path = write_campaign('size = 60\ncompute_ranks = 1\nprecision = ["double", "mixed"]')
    solvemeter("campaign submit", path)
    jobs = collected(path)["jobs"].sort("precision")
    assert jobs["precision", "factor_precision"].rows() == [("double",) * 2, ("mixed", "single")]
    assert (jobs["refinement_steps"] > 0).to_list() == [False, True]
