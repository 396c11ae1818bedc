import numpy as np
import pytest

from solvemeter import Checkpointing, StoredSystem, UnrecoverableError, solve
from solvemeter.harness.faults.injection import FaultInjector
from solvemeter.harness.faults.schedule import parse_fault

from support.definite_matrices import diffusion, laplacian, scattered

both_protections = pytest.mark.parametrize("protection", ["checkpoints", "reconstruction"])
MATRICES = {
    "line": laplacian(90),
    "plane": diffusion(11, 1, np.random.default_rng(0)),
    "scattered": scattered(83, np.random.default_rng(0)),
}


class ReadOnce(StoredSystem):
    """Its input is gone once the first step is reached."""

    is_gone = False

    def sparse_rows(self, comm):
        assert not self.is_gone
        return super().sparse_rows(comm)

    def known_rows(self, rows):
        assert not self.is_gone
        return super().known_rows(rows)


def solve_with_faults(comm, faults, matrix="plane", **options):
    system = ReadOnce(MATRICES[matrix])

    class Injector(FaultInjector):
        def reach_step(self, step, steps):
            system.is_gone = True
            super().reach_step(step, steps)

    injector = Injector(
        [parse_fault(text) for text in faults], comm.Barrier, steps_are_estimated=True
    )
    solution = solve(system, comm, solver="cg", observer=injector, verified=False, **options)
    system.is_gone = False
    b = MATRICES[matrix] @ system.known_solution()
    assert np.linalg.norm(b - MATRICES[matrix] @ solution.x) <= 1e-8 * np.linalg.norm(b)
    assert not (injector.log.pending or injector.log.alarms)
    return solution, injector.log


@both_protections
@pytest.mark.parametrize("matrix", ["plane", "scattered"])
@pytest.mark.parametrize(("compute_ranks", "tolerance"), [(1, 1), (3, 1), (2, 2), (2, 4), (4, 2)])
def test_any_ranks_are_recovered_at_any_step_without_the_input(
    first_ranks, protection, matrix, compute_ranks, tolerance
):
    ranks, rolls_back = compute_ranks + tolerance, protection == "checkpoints"
    options = {"matrix": matrix, "tolerance": tolerance, "protection": protection}
    options["checkpointing"] = Checkpointing(3 if rolls_back else None)
    with first_ranks(ranks) as comm:
        if comm is None:
            return
        fault_free, _ = solve_with_faults(comm, [], **options)
        for first in range(ranks):
            victims = ",".join(str((first + i) % ranks) for i in range(tolerance))
            faults = [f"{victims}@{when}" for when in ("0", "step:2", "step:7", "step:7", "1")]
            solution, log = solve_with_faults(comm, faults, **options)
            resumed = [loss.resumed_step for loss in log.losses]
            assert resumed[:4] == ([0, 0, 6, 6] if rolls_back else [0, 2, 7, 7])
            assert solution.iterations <= fault_free.iterations + 2
            if rolls_back:
                np.testing.assert_array_equal(solution.x, fault_free.x)


@pytest.mark.parametrize("step", [30, 31, 32, 33, 34])
def test_reconstruction_redoes_no_step_after_a_loss_before_in_or_after_a_copy(comm, step):
    if comm.size < 2:
        pytest.skip("it needs a spare")
    options = {"tolerance": 1, "protection": "reconstruction"}
    fault_free, _ = solve_with_faults(comm, [], **options)
    for victim in {0, comm.size - 2, comm.size - 1}:
        solution, log = solve_with_faults(comm, [f"{victim}@step:{step}"], **options)
        assert [(loss.step, loss.resumed_step) for loss in log.losses] == [(step, step)]
        assert solution.iterations <= fault_free.iterations + 2


def test_a_loss_during_a_checkpoint_falls_back_on_the_one_before(comm):
    if comm.size < 2:
        pytest.skip("it needs a spare")
    options = {"tolerance": 1, "checkpointing": Checkpointing(3)}
    fault_free, _ = solve_with_faults(comm, [], **options)
    for victim in range(comm.size):
        solution, log = solve_with_faults(comm, [f"{victim}@checkpoint:2"], **options)
        (loss,) = log.losses
        assert (loss.step, loss.resumed_step, loss.during_checkpoint) == (6, 3, True)
        np.testing.assert_array_equal(solution.x, fault_free.x)


@both_protections
def test_more_losses_than_the_tolerance_are_unrecoverable(first_ranks, protection):
    with first_ranks(3) as comm:
        if comm:
            with pytest.raises(UnrecoverableError, match="tolerance is 1"):
                solve_with_faults(comm, ["0,1@0.5"], tolerance=1, protection=protection)


@both_protections
def test_a_resumed_solve_recovers(comm, shared_folder, protection):
    if comm.size < 2:
        pytest.skip("it needs a spare")
    saved = Checkpointing(40, directory=shared_folder, resume=True)
    options = {"tolerance": 1, "protection": protection, "checkpointing": saved}
    solve_with_faults(comm, [], **options)
    _, log = solve_with_faults(comm, ["0@step:43"], **options)
    assert (log.resumed_from_step, len(log.losses)) == (40, 1)


def test_a_reconstruction_after_a_sudden_convergence_raises_no_alarm(comm):
    if comm.size < 2:
        pytest.skip("it needs a spare")
    solution, _ = solve_with_faults(comm, ["0@1"], "line", tolerance=1, protection="reconstruction")
    assert solution.iterations <= 90 + 2
