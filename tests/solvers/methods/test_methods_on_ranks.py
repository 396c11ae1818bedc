import gc
import random

import numpy as np
import pytest
import scipy.io

from solvemeter import (
    GeneratedSystem,
    InputError,
    Observer,
    SingularMatrixError,
    StoredSystem,
    solve,
    verify,
)
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.methods.ime import Ime

from support.commands import shared_data
from support.oracles import assert_like_lapack, textbook_ime

both_solvers = pytest.mark.parametrize("solver", ["lu", "ime"])


@pytest.mark.parametrize("precision", ["single", "double", "mixed"])
@both_solvers
def test_any_shape_gives_lapacks_answer(comm, grids, solver, precision):
    draw = random.Random(1)
    shapes = [(1, 1), (2, 64), (5, 1), (64, 16), (203, 70)]
    shapes += [(draw.randint(1, 90), draw.randint(1, 30)) for _ in range(6)]
    for grid in grids:
        for size, block in shapes:
            system = GeneratedSystem(size, seed=size, nrhs=draw.choice([1, 2, 9]))
            x = solve(system, comm, solver=solver, precision=precision, grid=grid, block=block).x
            assert x.dtype == (np.float32 if precision == "single" else np.float64)
            assert_like_lapack(system, x)
            assert verify(system, x, comm).passed


def test_ime_has_the_textbook_methods_x_after_every_step(comm):
    draw, block, after_steps = np.random.default_rng(2), 11, []
    a, b = draw.uniform(-1, 1, (44, 44)) + 30 * np.identity(44), draw.uniform(-1, 1, 44)
    # The textbook takes its levels from the last to the first.
    after_levels = [x[::-1] for x in textbook_ime(a[::-1, ::-1], b[::-1])]

    class Watched(Ime):
        def eliminate(self, matrix, pipeline):
            def keep_x():
                x = comm.allreduce(self.solve_carried(matrix, pipeline.grid))
                after_steps.append(x * matrix.state.unknown_scales[:, None])

            pipeline.before_step = keep_x
            super().eliminate(matrix, pipeline)
            keep_x()

    Watched().solve_unprotected(StoredSystem(a, b), comm, "double")
    assert len(after_steps) == 1 + 44 // block
    for known, x in zip(range(block, 45, block), after_steps[1:], strict=True):
        np.testing.assert_allclose(x[:known, 0], after_levels[known - 1][:known], atol=1e-15)


@both_solvers
@pytest.mark.parametrize("precision", ["double", "mixed"])
def test_real_matrices_pass(comm, solver, precision):
    for path in sorted(shared_data("matrices").glob("*.mtx")):
        system = StoredSystem(path)
        if path.name.startswith("GD97_b"):
            with pytest.raises(SingularMatrixError):
                solve(system, comm, solver=solver, precision=precision)
            continue
        x = solve(system, comm, solver=solver, precision=precision).x
        assert verify(system, x, comm).passed, path.name
        a = scipy.io.mmread(path)
        b = a @ system.known_solution()
        assert abs(a @ x - b).max() < 1e-12 * abs(a).sum(axis=1).max() * abs(x).max(), path.name


@both_solvers
def test_an_entry_that_one_rank_finds_bad_is_refused_on_all(comm, solver):
    a = np.identity(12)
    a[11, 2] = np.nan
    with pytest.raises(InputError, match="row 12, column 3"):
        solve(StoredSystem(a), comm, solver=solver)


@both_solvers
def test_messages_past_the_count_limit_travel_in_pieces(comm, grids, solver, monkeypatch):
    monkeypatch.setattr(messages, "largest_piece_bytes", 200)
    system = GeneratedSystem(50, nrhs=2)
    for grid in grids:
        assert_like_lapack(system, solve(system, comm, solver=solver, grid=grid, block=8).x)


@both_solvers
def test_threads_share_a_solve(comm, solver):
    if comm.size > 2:
        pytest.skip("it would only crowd the cores")
    system = GeneratedSystem(900, nrhs=2)
    options = {"solver": solver, "grid": (1, comm.size), "block": 160, "verified": False}
    alone, shared = (solve(system, comm, blas_threads=count, **options).x for count in (1, 3))
    np.testing.assert_allclose(shared, alone, atol=1e-10)
    np.testing.assert_allclose(shared, system.known_solution(), atol=1e-9)


@pytest.mark.parametrize("threads", [0, 2.5, 2**31])
def test_a_bad_number_of_threads_is_refused(comm, threads):
    with pytest.raises(InputError, match="number of threads"):
        solve(GeneratedSystem(9), comm, blas_threads=threads)


@both_solvers
def test_no_garbage_is_collected_during_the_steps(comm, solver):
    states = []

    class Watching(Observer):
        def reach_step(self, step, steps):
            states.append(gc.isenabled())

    solve(GeneratedSystem(20), comm, solver=solver, observer=Watching())
    assert (set(states), gc.isenabled()) == ({False}, True)


@both_solvers
def test_two_communicators_solve_different_systems_at_once(comm, solver):
    half = comm.Split(comm.rank % 2, -comm.rank)
    system = GeneratedSystem(40 + comm.rank % 2)
    assert_like_lapack(system, solve(system, half, solver=solver).x)
    half.Free()


def test_scalapack_is_a_solver_like_the_others(comm, grids):
    try:
        METHODS["scalapack"].require_library()
    except InputError as absence:
        pytest.skip(str(absence))
    for grid in grids:
        for size, block, nrhs in [(1, 1, 1), (23, 5, 11), (40, 8, 1)]:
            system = GeneratedSystem(size, nrhs=nrhs)
            x = solve(system, comm, solver="scalapack", grid=grid, block=block).x
            assert_like_lapack(system, x)
