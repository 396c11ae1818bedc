import random

import numpy as np
import pytest

from solvemeter import (
    Checkpointing,
    GeneratedSystem,
    InputError,
    SingularMatrixError,
    StoredSystem,
    VerificationError,
    factor,
)
from solvemeter.harness.faults.injection import FaultInjector
from solvemeter.harness.faults.schedule import parse_fault
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.workload import Request

from support.hard_matrices import exact_solution, wilkinson
from support.observers import RecordingObserver, spoil_recoveries
from support.oracles import assert_solves, dense

both_solvers = pytest.mark.parametrize("solver", ["lu", "ime"])
every_precision = pytest.mark.parametrize("precision", ["single", "double", "mixed"])


class Vanishing(GeneratedSystem):
    """Its entries can be taken away."""

    def vanish(self):
        self.entries = None


@both_solvers
@every_precision
def test_further_right_hand_sides_need_only_the_factors(comm, grids, solver, precision):
    draw, normal = random.Random(4), np.random.default_rng(4).normal
    for grid in grids:
        for size, block in [(1, 1), (64, 16), (draw.randint(2, 90), draw.randint(1, 20)), (47, 5)]:
            system = Vanishing(size, seed=size)
            a, _ = dense(system)
            options = {"solver": solver, "precision": precision, "grid": grid, "block": block}
            factors = factor(system, comm, **options)
            system.vanish()
            for b in (normal(size=size), normal(size=(size, 3)), np.zeros(size)):
                assert_solves(a, b, factors.solve(b))


@both_solvers
@every_precision
def test_scaled_systems_are_solved_for_any_size_of_b(comm, solver, precision):
    draw = np.random.default_rng(5)
    a, b = draw.uniform(-1, 1, (30, 30)) + 9 * np.identity(30), draw.uniform(-1, 1, (30, 2))
    rows, columns = 2.0 ** draw.integers(-4, 4, (2, 30, 1))
    b *= [1e-25, 1e25] if precision == "single" else [1e-200, 1e200]
    system = StoredSystem(rows * a * columns.T)
    x = factor(system, comm, solver=solver, precision=precision, block=4).solve(rows * b)
    for column in range(2):
        assert_solves(a, b[:, column], (x * columns).astype(x.dtype)[:, column])


@both_solvers
@every_precision
@pytest.mark.parametrize(("grid", "tolerance"), [((1, 1), 1), ((1, 2), 2), ((2, 2), 1)])
def test_factors_are_whole_after_losses(first_ranks, solver, precision, grid, tolerance):
    ranks = grid[0] * grid[1] + METHODS[solver].spare_ranks(grid, tolerance)
    system = GeneratedSystem(61)
    options = {"solver": solver, "precision": precision, "grid": grid, "tolerance": tolerance}
    with first_ranks(ranks) as comm:
        for first in range(ranks) if comm else ():
            victims = ",".join(str((first + i) % ranks) for i in range(tolerance))
            faults = [parse_fault(f"{victims}@{when}") for when in (0.6, 1)]
            observer = FaultInjector(faults, comm.Barrier)
            factors = factor(system, comm, block=5, observer=observer, **options)
            assert factors.solution.was_recovered
            assert_solves(*dense(system), factors.solve(dense(system)[1]))


@both_solvers
@every_precision
def test_factors_are_whole_after_a_resumption(comm, shared_folder, solver, precision):
    system, answers = GeneratedSystem(40, condition=100), []
    saved = Checkpointing(3, directory=shared_folder, resume=True)
    for resumed_step in (None, 9):
        observer = FaultInjector([], comm.Barrier)
        options = {"precision": precision, "checkpointing": saved, "observer": observer}
        factors = factor(system, comm, solver=solver, block=4, **options)
        answers.append(factors.solve(dense(system)[1]))
        assert observer.log.resumed_from_step == resumed_step
    assert_solves(*dense(system), answers[0])
    np.testing.assert_array_equal(*answers)


def test_verified_factors_check_each_x_and_refine_it_after_a_recovery(comm, monkeypatch):
    if comm.size < 2:
        pytest.skip("it needs a spare")
    spoil_recoveries(monkeypatch)
    system = GeneratedSystem(60)
    for victims in ([], [0]):
        options = {"block": 8, "tolerance": 1, "observer": RecordingObserver(victims)}
        factors = factor(system, comm, solver="ime", **options)
        assert_solves(dense(system)[0], np.ones(60), factors.solve(np.ones(60)))
        assert factors.solution.verification.passed
        assert factors.solution.refinement_steps == len(victims)


def test_a_matrix_that_changes_after_it_is_factored_does_not_change_x(comm):
    a, b = wilkinson(50), np.random.default_rng(0).normal(size=50)
    factors = factor(StoredSystem(a), comm, block=8)
    np.testing.assert_allclose(factors.solve(b), exact_solution(a, b), atol=1e-13)
    assert factors.solution.refinement_steps > 0
    a[0, 1] = 1e-3
    with pytest.raises(VerificationError, match=r"pivot growth.*has changed"):
        factors.solve(b)


@both_solvers
@every_precision
def test_a_singular_matrix_has_no_factors(comm, solver, precision):
    a = np.random.default_rng(3).uniform(-1, 1, (30, 30))
    with pytest.raises(SingularMatrixError):
        factor(StoredSystem(a[:, :20] @ a[:20]), comm, solver=solver, precision=precision)


def test_a_bad_b_is_refused_on_every_rank_and_the_factors_stay(comm):
    factors = factor(StoredSystem(2 * np.identity(6)), comm)
    for b, cause in [
        (np.ones(5), "has 5 rows"),
        (np.full(6, np.nan if comm.rank == comm.size - 1 else 1), "finite"),
        (np.ones(6, complex), "complex"),
        (np.ones((6, 0)), "number of right-hand sides"),
        *([(np.ones((6, 1 + comm.rank)), "different numbers")] if comm.size > 1 else []),
    ]:
        with pytest.raises(InputError, match=cause):
            factors.solve(b)
    assert factors.solve([2] * 6).tolist() == [1] * 6


def test_scalapack_keeps_no_factors_and_has_no_mixed_precision(comm):
    with pytest.raises(InputError, match="use lu or ime"):
        factor(GeneratedSystem(8), comm, solver="scalapack")
    with pytest.raises(InputError, match="mixed precision"):
        METHODS["scalapack"].plan(GeneratedSystem(8), comm.size, Request("mixed"))
