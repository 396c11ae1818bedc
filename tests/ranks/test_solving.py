import random

import numpy as np
import pytest
import scipy.io
import scipy.linalg

from solvemeter import GeneratedSystem, InputError, SingularMatrixError, StoredSystem, solve, verify
from solvemeter.solvers.checks.refinement import refine
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.plan import make_plan

from support.commands import shared_data
from support.oracles import dense, textbook_ime

pytestmark = pytest.mark.parametrize("solver", ["lu", "ime"])


def assert_like_lapack(system, x):
    a, b = dense(system)
    expected = scipy.linalg.solve(a, b)
    allowed = 20 * np.linalg.cond(a) * np.finfo(x.dtype).eps * abs(expected).max()
    np.testing.assert_allclose(x, expected, rtol=0, atol=allowed)


@pytest.mark.parametrize("precision", ["single", "double"])
def test_any_shape_gives_lapacks_answer(comm, grids, solver, precision):
    draw = random.Random(1)
    shapes = [(1, 1), (2, 64), (5, 1), (64, 16), (203, 70)]
    shapes += [(draw.randint(1, 90), draw.randint(1, 30)) for _ in range(6)]
    for grid in grids:
        for size, block in shapes:
            system = GeneratedSystem(size, seed=size, nrhs=draw.choice([1, 2, 9]))
            x = solve(system, comm, solver=solver, precision=precision, grid=grid, block=block).x
            assert x.dtype == {"single": np.float32, "double": np.float64}[precision]
            assert_like_lapack(system, x)
            assert verify(system, x, comm).passed


def test_it_agrees_with_the_textbook_inhibition_method(comm, solver):
    np.testing.assert_allclose(
        textbook_ime(np.array([[4.0, 1, 2], [2, 5, 1], [1, 2, 6]]), [12, 15, 23]), [1, 2, 3]
    )
    draw = np.random.default_rng(2)
    a, b = draw.uniform(-1, 1, (40, 40)) + 12 * np.identity(40), draw.uniform(-1, 1, 40)
    x = solve(StoredSystem(a, b), comm, solver=solver, block=7).x
    np.testing.assert_allclose(x[:, 0], textbook_ime(a, b), atol=1e-14)


def test_real_matrices_pass(comm, solver):
    for path in sorted(shared_data("matrices").glob("*.mtx")):
        system = StoredSystem(path)
        if path.name.startswith("GD97_b"):
            with pytest.raises(SingularMatrixError):
                solve(system, comm, solver=solver)
            continue
        x = solve(system, comm, solver=solver).x
        assert verify(system, x, comm).passed, path.name
        a = scipy.io.mmread(path)
        b = a @ system.known_solution()
        assert abs(a @ x - b).max() < 1e-12 * abs(a).sum(axis=1).max() * abs(x).max(), path.name


@pytest.mark.parametrize("flaw", ["zero column", "equal rows", "low rank", "all zero"])
def test_a_singular_matrix_is_reported_on_every_rank(comm, grids, solver, flaw):
    a = np.random.default_rng(3).uniform(-1, 1, (30, 30))
    if flaw == "zero column":
        a[:, 17] = 0
    elif flaw == "equal rows":
        a[21] = a[4]
    else:
        a = a[:, :20] @ a[:20] * (flaw == "low rank")
    for grid in grids:
        with pytest.raises(SingularMatrixError):
            solve(StoredSystem(a), comm, solver=solver, grid=grid, block=4)


def test_an_ill_conditioned_matrix_is_not_called_singular(comm, solver):
    system = StoredSystem(*dense(GeneratedSystem(60, condition=1e13)))
    assert verify(system, solve(system, comm, solver=solver).x, comm).passed


def test_an_entry_that_one_rank_finds_bad_is_refused_on_all(comm, solver):
    a = np.identity(12)
    a[11, 2] = np.nan
    with pytest.raises(InputError, match="row 12, column 3"):
        solve(StoredSystem(a), comm, solver=solver)


def test_messages_past_the_count_limit_travel_in_pieces(comm, grids, solver, monkeypatch):
    monkeypatch.setattr(messages, "largest_piece_bytes", 200)
    system = GeneratedSystem(50, nrhs=2)
    for grid in grids:
        assert_like_lapack(system, solve(system, comm, solver=solver, grid=grid, block=8).x)


def test_two_communicators_solve_different_systems_at_once(comm, solver):
    half = comm.Split(comm.rank % 2, -comm.rank)
    system = GeneratedSystem(40 + comm.rank % 2)
    assert_like_lapack(system, solve(system, half, solver=solver).x)
    half.Free()


def test_verification_is_hpls_formula_and_fails_nan(comm, solver):
    system = GeneratedSystem(45)
    (a, b), x = dense(system), solve(system, comm, solver=solver).x + 1e-9
    norms = [np.linalg.norm(term, np.inf) for term in (a @ x - b, a, x, b)]
    expected = norms[0] / (2**-53 * 45 * (norms[1] * norms[2] + norms[3]))
    check = verify(system, x, comm)
    assert check.residual == pytest.approx(expected, rel=1e-4)
    assert not check.passed
    assert verify(system, refine(system, x, make_plan(solver, 45, 1, 1), comm), comm).passed
    x[7] = np.nan
    assert not verify(system, x, comm).passed
