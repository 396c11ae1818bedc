"""LU with blocks so wide that its process rows divide each triangular solve among them."""

import numpy as np
import pytest

from solvemeter import GeneratedSystem, StoredSystem, solve
from solvemeter.harness.faults.injection import FaultInjector
from solvemeter.harness.faults.schedule import parse_fault

from support.oracles import assert_like_lapack, dense

SIZE, BLOCK = 701, 150


@pytest.mark.parametrize("precision", ["double", "mixed"])
def test_sliced_pivot_rows_give_lapacks_solution(comm, grids, precision):
    a = dense(GeneratedSystem(SIZE))[0]
    # With a heavy diagonal, one process row has all the pivot rows of a step.
    for system in GeneratedSystem(SIZE, nrhs=2), StoredSystem(a + SIZE * np.identity(SIZE)):
        for grid in grids:
            options = {"grid": grid, "block": BLOCK, "precision": precision, "verified": False}
            assert_like_lapack(system, solve(system, comm, **options).x)


def test_a_recovery_among_sliced_steps_gives_the_same_bits(first_ranks):
    with first_ranks(3) as comm:
        if comm:
            options = {"grid": (2, 1), "block": BLOCK, "tolerance": 1, "verified": False}
            fault_free = solve(GeneratedSystem(SIZE), comm, **options).x
            injector = FaultInjector([parse_fault("1@step:1")], comm.Barrier)
            recovered = solve(GeneratedSystem(SIZE), comm, observer=injector, **options)
            assert recovered.was_recovered
            np.testing.assert_array_equal(recovered.x, fault_free)
