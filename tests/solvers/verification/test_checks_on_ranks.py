from fractions import Fraction

import numpy as np
import pytest
import scipy.linalg

from solvemeter import (
    DistributedSystem,
    GeneratedSystem,
    InputError,
    SingularMatrixError,
    StoredSystem,
    factor,
    solve,
    verify,
)
from solvemeter.solvers.verification.residuals import Scales, compute_residuals

from support.hard_matrices import conditioned, exact_solution, relative_error
from support.observers import RecordingObserver, spoil_recoveries
from support.oracles import dense

both_solvers = pytest.mark.parametrize("solver", ["lu", "ime"])


def test_the_figures_are_those_of_their_formulas_and_nan_fails(comm):
    system = GeneratedSystem(45)
    (a, b), x = dense(system), system.known_solution() + 1e-9
    r_norm, a_norm, x_norm, b_norm = (np.linalg.norm(m, np.inf) for m in (a @ x - b, a, x, b))
    check, backward_error = verify(system, x, comm), r_norm / (a_norm * x_norm + b_norm)
    assert check.backward_error == pytest.approx(backward_error, rel=1e-4)
    assert check.residual == pytest.approx(backward_error / (2**-53 * 45), rel=1e-4)
    by_rows = (abs(a @ x - b) / (abs(a) @ abs(x) + abs(b))).max()
    assert check.row_backward_error == pytest.approx(by_rows, rel=1e-4)
    assert check.relative_error == pytest.approx(1e-9, rel=0.05)
    assert "scaled residual" in check.failure
    x[7] = np.nan
    assert not verify(system, x, comm).passed


def test_at_a_size_of_the_study_garbage_passes_hpls_test_and_fails_ours(comm):
    if comm.size != 2:
        pytest.skip("once is enough")
    system = GeneratedSystem(26_400)
    x = system.known_solution().astype(np.float32)
    x[1000:1032] = 0
    check = verify(system, x, comm)
    assert check.residual < 16
    assert "backward error" in check.failure


@pytest.mark.parametrize("kind", ["generated", "stored", "stored with b"])
def test_one_flipped_sign_fails_in_single_precision(comm, kind):
    if comm.size > 1:
        pytest.skip("once is enough")
    system = GeneratedSystem(2500)
    (a, b), x = dense(system), system.known_solution().astype(np.float32)
    if kind != "generated":
        system = StoredSystem(a, b if kind == "stored with b" else None)
    assert verify(system, x, comm).passed
    x[np.argmin(abs(abs(x) - 0.06))] *= -1
    check = verify(system, x, comm)
    assert check.backward_error < check.backward_error_limit
    assert (check.passed, check.caveat) == (False, None)


def test_verify_estimates_the_error_of_an_x_from_elsewhere(comm):
    draw = np.random.default_rng(0)
    a, b = conditioned(30, 1e9, draw), draw.normal(size=30)
    exact = exact_solution(a, b)
    for dtype, passes in ((np.float64, True), (np.float32, False)):
        x = scipy.linalg.lu_solve(scipy.linalg.lu_factor(a.astype(dtype)), b.astype(dtype))
        check = verify(StoredSystem(a, b), x, comm)
        assert (check.backward_failure, check.passed) == (None, passes)
        assert 1 <= check.error_estimate / relative_error(exact, x) < 100
    assert "singular" in verify(StoredSystem(np.ones((3, 3)), [3] * 3), np.ones(3), comm).failure


def test_verify_takes_any_real_x_of_the_right_size(comm):
    system = StoredSystem(2 * np.identity(3), [2, 4, 6])
    assert verify(system, [1, 2, 3], comm).passed
    for x, cause in (([1, 2], "needs 3 rows"), ([1, 2, 3 + 1j], "complex")):
        with pytest.raises(InputError, match=cause):
            verify(system, x, comm)
    with pytest.raises(InputError, match=r"shape \(2, 3\)"):
        verify(StoredSystem(np.identity(3), np.ones((3, 2))), np.ones((2, 3)), comm)


def test_a_generated_system_is_judged_by_its_backward_errors(comm):
    for condition, has_few_digits in [(10, False), (1e9, True)]:
        system = GeneratedSystem(60, condition=condition)
        check = solve(system, comm, precision="single").verification
        assert (check.passed, "digits" in (check.caveat or "")) == (True, has_few_digits)
        assert check.error_estimate is None


def test_a_residual_is_exact_where_plain_arithmetic_cancels(comm):
    """Each rank has some columns, so the ranks' sums cancel too."""
    draw = np.random.default_rng(1)
    a, x = draw.normal(size=(21, 21)) * 2.0 ** draw.integers(-9, 9, 21), draw.normal(size=(21, 2))
    b, columns = a @ x, np.arange(comm.rank, 21, comm.size)
    descriptor, grid = [1, 0, 21, 21, 1, 1, 0, 0, 21], (1, comm.size)
    system = DistributedSystem(a[:, columns], descriptor, comm, grid=grid, rhs=b)
    fractions = np.vectorize(Fraction, [object])
    exact = (fractions(b) - fractions(a) @ fractions(x)).astype(float)
    found = compute_residuals(system, Scales.ones(21), x, comm).residual
    np.testing.assert_allclose(found, exact, rtol=1e-9)

    system = StoredSystem([[1 / 3, 1e-60], [0, 1]], [1 / 3, 1])
    assert compute_residuals(system, Scales.ones(2), np.ones((2, 1)), comm).residual[0] == -1e-60


@pytest.mark.parametrize("flaw", ["zero column", "equal rows", "low rank", "all zero"])
@both_solvers
@pytest.mark.parametrize("precision", ["single", "double", "mixed"])
def test_a_singular_matrix_is_reported_on_every_rank(comm, grids, solver, flaw, precision):
    a = np.random.default_rng(3).uniform(-1, 1, (30, 30))
    if flaw == "zero column":
        a[:, 17] = 0
    elif flaw == "equal rows":
        a[21] = a[4]
    else:
        a = a[:, :20] @ a[:20] * (flaw == "low rank")
    for grid in grids:
        with pytest.raises(SingularMatrixError):
            solve(StoredSystem(a), comm, solver=solver, precision=precision, grid=grid, block=4)


@both_solvers
def test_an_ill_conditioned_matrix_is_not_called_singular(comm, solver):
    system = StoredSystem(*dense(GeneratedSystem(60, condition=1e13)))
    assert verify(system, solve(system, comm, solver=solver).x, comm).passed


@both_solvers
@pytest.mark.parametrize("verified", [False, True])
def test_a_singular_matrix_is_reported_even_if_x_solves_it_exactly(comm, solver, verified):
    for b in ([6, 15, 24], [0, 0, 0]):
        system = StoredSystem(np.arange(1, 10).reshape(3, 3), b)
        with pytest.raises(SingularMatrixError):
            solve(system, comm, solver=solver, verified=verified)


@both_solvers
def test_a_sound_single_precision_matrix_is_solved_once(comm, solver):
    a, b = np.split(np.random.default_rng(0).uniform(-1, 1, (1000, 1001)), [1000], axis=1)
    observer = RecordingObserver()
    check = solve(StoredSystem(a, b), comm, solver=solver, precision="single", observer=observer)
    assert ({*observer.phases}, observer.notes) == ({"generate", "solve", "verify"}, [])
    error = relative_error(check.x, np.linalg.solve(a, b)[:, 0])
    assert check.verification.error_estimate == pytest.approx(error, rel=0.1)


def test_ranks_that_pass_different_systems_get_an_error(comm):
    if comm.size == 1:
        pytest.skip("it needs two ranks")
    a, b, is_last = np.identity(6) + 0.1, np.arange(6.0), comm.rank == comm.size - 1
    grid, descriptor = (1, 1), [1, 0, 6, 6, 6, 6, 0, 0, 6]
    for attempt, cause in [
        (lambda: solve(StoredSystem(a, b + 1e-9 * is_last), comm), "different right-hand sides"),
        (lambda: solve(StoredSystem(a, None if is_last else b), comm), "only some ranks"),
        (lambda: solve(StoredSystem(a + is_last, b), comm), "different matrices"),
        (lambda: solve(GeneratedSystem(6 + is_last), comm), "different sizes"),
        (lambda: solve(GeneratedSystem(6, seed=int(is_last)), comm), "different matrices"),
        (lambda: factor(StoredSystem(a), comm).solve(b * is_last), "different right-hand sides"),
        (lambda: DistributedSystem(a, descriptor, comm, grid=grid, rhs=b + is_last), "different"),
    ]:
        with pytest.raises(InputError, match=cause):
            attempt()
    assert solve(StoredSystem(a, b * (1 + 2**-52 * is_last)), comm).verification.passed


@pytest.mark.parametrize("verified", [False, True])
def test_a_verified_solve_refines_what_a_recovery_has_spoilt(comm, monkeypatch, verified):
    if comm.size < 2:
        pytest.skip("it needs a spare")
    spoil_recoveries(monkeypatch)
    system, observer = GeneratedSystem(60, nrhs=2), RecordingObserver(victims=[0])
    options = {"solver": "ime", "block": 8, "tolerance": 1, "verified": verified}
    x = solve(system, comm, observer=observer, **options).x
    assert ("refine" in observer.phases, bool(observer.notes)) == (verified, verified)
    assert (abs(x - np.linalg.solve(*dense(system))).max() < 1e-11) == verified
