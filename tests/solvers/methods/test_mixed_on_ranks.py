import numpy as np
import pytest

from solvemeter import (
    Checkpointing,
    GeneratedSystem,
    SimulatedLoss,
    StoredSystem,
    factor,
    solve,
    verify,
)
from solvemeter.harness.faults.injection import FaultInjector
from solvemeter.solvers.methods.refinement import Refinement

from support.observers import RecordingObserver
from support.oracles import assert_like_lapack, assert_solves, dense

pytestmark = pytest.mark.parametrize("solver", ["lu", "ime"])


def solve_mixed(system, comm, solver, **options):
    solution = solve(system, comm, solver=solver, precision="mixed", block=16, **options)
    assert solution.x.dtype == np.float64
    assert verify(system, solution.x, comm).passed
    return solution


def with_few_tiny_singular_values(size, tiny):
    draw = np.random.default_rng(6)
    left, right = (np.linalg.qr(draw.normal(size=(size, size)))[0] for _ in range(2))
    a = left * np.r_[np.ones(size - 3), tiny, 2 * tiny, 5 * tiny] @ right
    return StoredSystem(a, np.c_[a @ draw.normal(size=size), np.zeros(size)])


@pytest.mark.parametrize(
    ("condition", "steps"), [(10, (1, 2)), (1e4, (2, 4)), (1e7, (4, 60)), (1e13, None)]
)
def test_harder_systems_take_more_steps_and_at_last_double_precision(
    comm, solver, condition, steps
):
    system, observer = GeneratedSystem(150, condition=condition, nrhs=2), RecordingObserver()
    solution = solve_mixed(system, comm, solver, observer=observer)
    assert_like_lapack(system, solution.x)
    assert solution.has_single_factors == bool(steps)
    if steps:
        assert steps[0] <= solution.refinement_steps <= steps[1]
        assert not observer.notes
    else:
        assert observer.notes == [
            f"refinement stalled after {solution.refinement_steps} steps, "
            "so the matrix was factored again in double precision"
        ]


def test_gmres_succeeds_where_plain_refinement_stalls(comm, solver, monkeypatch):
    system = with_few_tiny_singular_values(120, 1e-10)
    assert solve_mixed(system, comm, solver).has_single_factors
    monkeypatch.setattr(Refinement, "_gmres", lambda self, residual, _: self._step(residual))
    assert not solve_mixed(system, comm, solver).has_single_factors


def test_entries_past_the_range_of_single_precision_need_no_fallback(comm, solver):
    draw = np.random.default_rng(7)
    a = draw.uniform(-1, 1, (50, 50)) * 10.0 ** draw.integers(-150, 150, (50, 1))
    assert solve_mixed(StoredSystem(a), comm, solver).has_single_factors


def test_a_pivot_that_vanishes_in_single_precision_is_no_singularity(comm, solver):
    system, observer = StoredSystem([[1, 1], [1, 1 + 2**-30]], [2, 2 + 2**-30]), RecordingObserver()
    assert solve_mixed(system, comm, solver, observer=observer).x.tolist() == [[1], [1]]
    assert "pivot vanished" in observer.notes[0]


def test_a_pivot_that_a_recovery_rounded_to_zero_leads_to_the_fallback(comm, solver):
    if solver == "lu":
        pytest.skip("its recovery is exact")
    system = GeneratedSystem(50)
    factors = factor(system, comm, solver=solver, precision="mixed", block=16)
    if (u11 := factors._driver.factorisation.matrix.diagonal_block(16, 32)) is not None:
        u11[2, 2] = 0
    factors._driver._solve.was_recovered = True  # Otherwise the zero counts as a silent error.
    assert_solves(*dense(system), factors.solve(dense(system)[1]))
    assert not factors.solution.has_single_factors


def test_factors_fall_back_when_a_later_b_needs_it(comm, solver):
    system = GeneratedSystem(150, condition=1e13)
    factors = factor(system, comm, solver=solver, precision="mixed")
    assert factors.solution.has_single_factors
    for _ in range(2):
        assert_solves(*dense(system), factors.solve(dense(system)[1]))
        assert not factors.solution.has_single_factors


def test_losses_before_and_after_a_fallback_are_recovered(comm, solver):
    if comm.size < 2:
        pytest.skip("it needs a spare")
    system = GeneratedSystem(150, condition=1e13)

    class InBothEliminations(RecordingObserver):
        def __init__(self, victim):
            super().__init__()
            self.victim, self.struck = victim, set()

        def reach_step(self, step, steps):
            if step in (0, 7) and (moment := (step, len(self.notes))) not in self.struck:
                self.struck.add(moment)
                raise SimulatedLoss([self.victim])

    for victim in (0, comm.size - 1):
        observer = InBothEliminations(victim)
        solution = solve_mixed(system, comm, solver, tolerance=1, observer=observer)
        assert len(observer.struck) == 4
        assert f"after {solution.refinement_steps} steps" in observer.notes[0]


@pytest.mark.parametrize("condition", [100, 1e13])
def test_it_resumes_in_the_precision_that_it_had_reached(comm, shared_folder, solver, condition):
    system, saved = GeneratedSystem(150, condition=condition), {"directory": shared_folder}
    whole = solve_mixed(system, comm, solver, checkpointing=Checkpointing(4, **saved))
    observer, resuming = FaultInjector([], comm.Barrier), Checkpointing(4, resume=True, **saved)
    resumed = solve_mixed(system, comm, solver, checkpointing=resuming, observer=observer)
    assert sorted(observer.log.step_times_seconds) == [8, 9, 10]
    assert resumed.refinement_steps == whole.refinement_steps
    assert not any("factored again" in note for note in observer.log.notes)
    np.testing.assert_array_equal(resumed.x, whole.x)

    forced = Checkpointing(100, force=True, **saved)
    solve_mixed(GeneratedSystem(20), comm, solver, checkpointing=forced)
    assert not list(shared_folder.rglob("manifest.json"))
