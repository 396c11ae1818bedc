import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from solvemeter import GeneratedSystem, InputError
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.solvers.distribution.cost_model import Algorithm, Costs, elimination_seconds
from solvemeter.solvers.distribution.shapes import Shape, choose_block
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.workload import Request


def shape_of(size, ranks, solver="lu", saved=None, **options):
    plan = METHODS[solver].plan(GeneratedSystem(size), ranks, Request(**options), saved)
    return plan.grid, plan.block


@given(st.integers(1, 10**7), st.integers(1, 600))
def test_the_default_shape_uses_every_rank_and_is_the_same_for_every_solver(size, ranks):
    (rows, columns), block = shape = shape_of(size, ranks)
    assert rows * columns == ranks
    assert rows <= columns
    assert 1 <= block <= min(384, math.ceil(size / 4))
    assert shape == shape_of(size, ranks, "ime") == shape_of(size, ranks, "scalapack")
    assert shape == shape_of(size, ranks + 2, tolerance=2, precision="single")


def test_the_block_grows_with_the_size_and_shrinks_with_the_ranks():
    by_size = [choose_block(size, (8, 8)) for size in (10_000, 100_000, 1_000_000)]
    assert by_size == sorted(by_size)
    assert by_size[-1] == 384
    assert choose_block(40_000, (24, 24)) < choose_block(40_000, (1, 2))


@given(st.sampled_from(["lu", "ime"]), st.integers(1, 10**5), st.integers(1, 64), st.integers(1, 2))
def test_a_tolerance_does_not_change_the_shape_of_a_run(solver, size, cores, tolerance):
    plain, protected = (
        Problem.of(RunConfig(solver=solver, size=size, tolerance=each), cores=cores).plan
        for each in (0, tolerance)
    )
    assert (protected.grid, protected.block) == (plain.grid, plain.block)


def test_a_flat_grid_is_chosen_for_few_ranks_but_takes_no_spares_away():
    assert shape_of(2000, 4, "ime")[0] == shape_of(2000, 5, "ime", tolerance=1)[0] == (1, 4)
    assert shape_of(2000, 6, "ime", tolerance=1)[0] == (2, 2)


def test_saved_checkpoints_decide_what_the_user_leaves_open():
    saved = Shape((64, 1), 7)
    assert shape_of(5000, 64, saved=saved) == saved
    assert shape_of(5000, 64, saved=saved, grid=(8, 8), block=9) == ((8, 8), 9)
    assert math.prod(shape_of(5000, 16, saved=saved)[0]) == 16


@pytest.mark.parametrize("has_catch_ups", [False, True])
def test_the_model_of_a_huge_solve_is_its_operations_over_the_ranks(has_catch_ups):
    size, costs = 10**7, Costs(updated_entry=0)
    seconds = elimination_seconds(size, (4, 6), 256, Algorithm(has_catch_ups), costs)
    assert seconds == pytest.approx(2 / 3 * size**3 * costs.flop / 24, rel=0.01)


def test_scalapack_has_no_tournament():
    with pytest.raises(InputError, match="only partial pivoting"):
        shape_of(9, 1, "scalapack", pivoting="tournament")
