import errno
import shutil

import numpy as np
import pytest

from solvemeter import (
    Checkpointing,
    GeneratedSystem,
    InputError,
    Observer,
    StoredSystem,
    UnrecoverableError,
    locks,
    solve,
    verify,
)
from solvemeter.harness.faults.injection import FaultInjector
from solvemeter.harness.faults.schedule import parse_fault
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.resilience import disk
from solvemeter.solvers.resilience.disk import checkpoints_in

from support.commands import FIXTURES
from support.definite_matrices import laplacian
from support.observers import RecordingObserver, spoil_recoveries

both_solvers = pytest.mark.parametrize("solver", ["lu", "ime"])
all_solvers = pytest.mark.parametrize("solver", ["lu", "ime", "cg"])


class ReadOnce(GeneratedSystem):
    """Its input is gone once the first step is reached."""

    is_gone = False

    def entries(self, rows, columns):
        assert not self.is_gone
        return super().entries(rows, columns)

    def known_solution(self):
        assert not self.is_gone
        return super().known_solution()


def solve_with_faults(comm, faults, **options):
    system = ReadOnce(83, nrhs=2)

    class Injector(FaultInjector):
        def reach_step(self, step, steps):
            system.is_gone = True
            super().reach_step(step, steps)

    injector = Injector([parse_fault(text) for text in faults], comm.Barrier)
    x = solve(system, comm, block=7, observer=injector, verified=False, **options).x
    system.is_gone = False
    assert verify(system, x, comm).passed
    assert not injector.log.pending
    return x, injector.log.losses


@both_solvers
@pytest.mark.parametrize("precision", ["single", "double", "mixed"])
@pytest.mark.parametrize(
    ("grid", "tolerance"), [((1, 1), 1), ((1, 3), 1), ((2, 1), 2), ((1, 2), 4)]
)
def test_any_ranks_are_recovered_at_any_step_without_the_input(
    first_ranks, solver, precision, grid, tolerance
):
    ranks = grid[0] * grid[1] + METHODS[solver].spare_ranks(grid, tolerance)
    options = {"solver": solver, "precision": precision, "grid": grid, "tolerance": tolerance}
    with first_ranks(ranks) as comm:
        if comm is None:
            return
        fault_free, _ = solve_with_faults(comm, [], **options)
        for first in range(ranks):
            victims = ",".join(str((first + i) % ranks) for i in range(tolerance))
            faults = [f"{victims}@{when}" for when in ("0", "step:2", "step:7", "step:7", "1")]
            x, losses = solve_with_faults(comm, faults, **options)
            if solver == "lu":
                np.testing.assert_array_equal(x, fault_free)
            resumed_steps = {"lu": [0, 0, 6, 6, 9], "ime": [0, 2, 7, 7, 12]}
            assert [loss.resumed_step for loss in losses] == resumed_steps[solver]


@pytest.mark.parametrize(
    ("grid", "tolerance"), [((1, 1), 1), ((1, 3), 2), ((2, 2), 1), ((3, 1), 1)]
)
def test_ime_redoes_no_step_after_a_loss_before_in_or_after_a_catch_up(
    first_ranks, grid, tolerance
):
    ranks, step = grid[0] * (grid[1] + tolerance), 3 * grid[1]
    with first_ranks(ranks) as comm:
        for first in range(ranks) if comm else ():
            victims = ",".join(str((first + i) % ranks) for i in range(tolerance))
            faults = [
                f"{victims}@{when}" for when in (f"step:{step - 1}", "catch-up:3", f"step:{step}")
            ]
            _, losses = solve_with_faults(
                comm, faults, solver="ime", grid=grid, tolerance=tolerance
            )
            assert [loss.step for loss in losses] == [step - 1, step, step]
            assert [loss.resumed_step for loss in losses] == [step - 1, step, step]
            assert [loss.redone_seconds > 0 for loss in losses] == [False, True, False]


def test_a_loss_during_a_checkpoint_falls_back_on_the_one_before(comm):
    if comm.size < 2:
        pytest.skip("it needs a spare")
    fault_free, _ = solve_with_faults(comm, [], tolerance=1)
    for victim in range(comm.size):
        x, (loss,) = solve_with_faults(comm, [f"{victim}@checkpoint:2"], tolerance=1)
        assert (loss.step, loss.resumed_step, loss.during_checkpoint) == (6, 3, True)
        np.testing.assert_array_equal(x, fault_free)


def test_ime_survives_its_tolerance_in_every_process_row_at_once(first_ranks):
    with first_ranks(6) as comm:
        if comm:
            _, (loss,) = solve_with_faults(
                comm, ["0,3@0.5"], solver="ime", grid=(2, 2), tolerance=1
            )
            assert loss.resumed_step == loss.step


@both_solvers
def test_more_losses_than_the_tolerance_are_unrecoverable(first_ranks, solver):
    with first_ranks(3) as comm:
        if comm:
            with pytest.raises(UnrecoverableError, match="tolerance is 1"):
                solve_with_faults(comm, ["0,1@0.5"], solver=solver, grid=(1, 2), tolerance=1)


class Resumption(Observer):
    step = None

    def resume_at(self, step):
        self.step = step


def in_six_steps(solver, seed=0):
    """Return a system and the options with which a solver takes six steps for it."""
    if solver == "cg":
        return StoredSystem(laplacian(6), seed=seed), {"solver": solver}
    return GeneratedSystem(24, seed=seed), {"solver": solver, "block": 4}


def resume(comm, solver, folder, system=None):
    observer, saved = Resumption(), Checkpointing(2, directory=folder, resume=True)
    usual, options = in_six_steps(solver)
    system = system or usual
    solution = solve(system, comm, checkpointing=saved, observer=observer, **options)
    assert verify(system, solution.x, comm).passed
    assert system.is_benchmark or solution.verification.error_estimate < 1e-12
    assert solution.refinement_steps == 0
    return solution.x, observer.step


@all_solvers
@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "missing", "manifest"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(comm, shared_folder, solver, damage):
    whole, step = resume(comm, solver, shared_folder)
    assert step is None
    assert resume(comm, solver, shared_folder)[1] == 4
    if comm.rank == 0:
        name = "manifest.json" if damage == "manifest" else "ledger.bin"
        newest = checkpoints_in(shared_folder)[0]
        largest = max(newest.glob("rank-*"), key=lambda path: path.stat().st_size)
        is_of_rank = damage in ("flipped bit", "cut short") or (solver, name) == (
            "cg",
            "ledger.bin",
        )
        path = largest if is_of_rank else newest / name
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= damage != "cut short"
        path.write_bytes(content[:-1] if damage == "cut short" else content)
        if damage == "missing":
            path.unlink()
    comm.Barrier()
    x, step = resume(comm, solver, shared_folder)
    assert step == 2
    np.testing.assert_array_equal(x, whole)


@all_solvers
def test_a_checkpoint_that_one_rank_cannot_write_leaves_the_solve_and_the_one_before(
    comm, shared_folder, solver, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Filling(RecordingObserver):
        def reach_step(self, step, steps):
            if step == 3 and comm.rank == comm.size - 1:
                patch.setattr(disk, "_write", full)

    observer, saving = Filling(), Checkpointing(2, directory=shared_folder)
    with monkeypatch.context() as patch:
        system, options = in_six_steps(solver)
        x = solve(system, comm, checkpointing=saving, observer=observer, **options).x
    cause = f"cannot write in {shared_folder}: No space left on device"
    assert observer.notes == [f"the checkpoint after step 4 was not written: {cause}"]
    assert not (shared_folder / "step-partial").exists()
    comm.Barrier()
    resumed, step = resume(comm, solver, shared_folder)
    assert step == 2
    np.testing.assert_array_equal(resumed, x)


@pytest.mark.parametrize("solver", ["lu", "cg"])
def test_a_folder_that_another_solve_is_using_is_refused(comm, shared_folder, monkeypatch, solver):
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 0)
    other = disk.locking_checkpoints(shared_folder if comm.rank == 0 else None)
    with other, pytest.raises(InputError, match="another run is using"):
        resume(comm, solver, shared_folder)


@pytest.mark.parametrize("solver", ["lu", "cg"])
@pytest.mark.parametrize("resumes", [False, True])
def test_another_problems_checkpoints_are_refused_and_kept(comm, shared_folder, resumes, solver):
    resume(comm, solver, shared_folder)
    saving = Checkpointing(1, directory=shared_folder, resume=resumes)
    for system, options in (in_six_steps(solver, seed=1), in_six_steps("ime")):
        with pytest.raises(InputError, match="another problem"):
            solve(system, comm, checkpointing=saving, **options)
    assert resume(comm, solver, shared_folder)[1] == 4


@pytest.mark.parametrize("solver", ["lu", "cg"])
def test_force_discards_them_once_the_input_is_known_to_be_good(comm, shared_folder, solver):
    resume(comm, solver, shared_folder)
    forced = Checkpointing(100, directory=shared_folder, force=True)
    with pytest.raises(InputError, match="finite"):
        solve(StoredSystem([[np.nan]]), comm, solver=solver, checkpointing=forced)
    assert len(checkpoints_in(shared_folder)) == 2
    solve(StoredSystem(laplacian(9)), comm, solver=solver, checkpointing=forced)
    assert checkpoints_in(shared_folder) == []


@pytest.mark.parametrize(
    "name", sorted(path.name.removeprefix("checkpoint-") for path in FIXTURES.glob("checkpoint-*"))
)
def test_a_checkpoint_of_every_format_resumes(first_ranks, shared_folder, name):
    with first_ranks(2) as comm:
        if not comm:
            return
        if comm.rank == 0:
            shutil.copytree(FIXTURES / f"checkpoint-{name}", shared_folder / "saved")
        comm.Barrier()
        a, solver = np.random.RandomState(0).uniform(-1, 1, (24, 24)), name.partition("-")[2]
        if solver != "stored":
            assert resume(comm, solver, shared_folder / "saved")[1] == 4
            return
        assert resume(comm, "lu", shared_folder / "saved", StoredSystem(a))[1] == 4
        a[23, 5] += 1e-9
        with pytest.raises(InputError, match="another problem"):
            resume(comm, "lu", shared_folder / "saved", StoredSystem(a))


def test_a_checkpoint_resumes_with_its_own_block_size_if_none_is_given(comm, shared_folder):
    whole, _ = resume(comm, "lu", shared_folder)
    observer, saved = Resumption(), Checkpointing(directory=shared_folder, resume=True)
    x = solve(GeneratedSystem(24), comm, checkpointing=saved, observer=observer).x
    assert observer.step == 4
    np.testing.assert_array_equal(x, whole)


@pytest.mark.parametrize("name", ["v1-ime", "v3-ime"])
def test_a_resumed_ime_recovers_and_refines(first_ranks, shared_folder, monkeypatch, name):
    """Version 1 lacks the retired rows, and so the factors."""
    spoil_recoveries(monkeypatch)
    with first_ranks(3) as comm:
        if not comm:
            return
        if comm.rank == 0:
            shutil.copytree(FIXTURES / f"checkpoint-{name}", shared_folder / "saved")
        comm.Barrier()
        injector = FaultInjector([parse_fault("1@step:5")], comm.Barrier)
        saved = Checkpointing(1, directory=shared_folder / "saved", resume=True)
        options = {"block": 4, "tolerance": 1, "checkpointing": saved, "observer": injector}
        solution = solve(GeneratedSystem(24), comm, solver="ime", **options)
        assert (injector.log.resumed_from_step, len(injector.log.losses)) == (4, 1)
        assert (solution.verification.passed, solution.refinement_steps) == (True, 1)
