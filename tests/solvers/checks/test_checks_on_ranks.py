import numpy as np
import pytest

from solvemeter import GeneratedSystem, SingularMatrixError, StoredSystem, solve, verify
from solvemeter.solvers.checks.verification import verify_each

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
    assert check.relative_error == pytest.approx(1e-9, rel=0.05)
    assert "scaled residual" in check.failure
    x[7] = np.nan
    assert not verify(system, x, comm).passed


def test_at_a_size_of_the_study_garbage_passes_hpls_test_and_fails_ours(comm):
    if comm.size != 2:
        pytest.skip("once is enough")
    system = GeneratedSystem(26_400, nrhs=3)
    x = system.known_solution().astype(np.float32)
    x[:, 0] *= 1 + 1e-6 * np.random.default_rng(0).uniform(-1, 1, system.size)
    x[:, 1] = np.random.default_rng(1).uniform(-1, 1, system.size)
    x[1000:1032, 2] = 0
    checks = verify_each(system, x, comm)
    assert [check.residual < 16 for check in checks] == [True, True, True]
    assert [check.passed for check in checks] == [True, False, False]
    assert "backward error" in checks[2].failure


@pytest.mark.parametrize("knows_x", [True, False])
@pytest.mark.parametrize(("condition", "has_few_digits"), [(10, False), (1e9, True)])
def test_a_sound_solve_with_few_right_digits_has_a_caveat(comm, knows_x, condition, has_few_digits):
    system = GeneratedSystem(60, condition=condition)
    if not knows_x:
        system = StoredSystem(dense(system)[0], np.random.default_rng(0).uniform(-1, 1, 60))
    check = solve(system, comm, precision="single", verified=True).verification
    assert (check.passed, "digits" in (check.caveat or "")) == (True, has_few_digits)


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
def test_a_sound_single_precision_matrix_is_solved_once(comm, solver):
    # 1000·n·ε is 0.12 here, and the pivots of a random matrix span much more than that.
    a, b = np.split(np.random.default_rng(0).uniform(-1, 1, (1000, 1001)), [1000], axis=1)
    reads = []

    class Counted(StoredSystem):
        def entries(self, rows, columns):
            reads.append(len(rows) * len(columns))
            return super().entries(rows, columns)

    assert solve(Counted(a, b), comm, solver=solver, precision="single").pivot_ratio < 0.12
    assert comm.allreduce(sum(reads)) == a.size


def test_a_tiny_pivot_is_diagnosed_in_the_open_unless_x_is_known_to_be_right(comm):
    a = np.diag(np.geomspace(1, 1e-9, 20))
    for rhs, is_diagnosed in ((None, False), (np.ones(20), True)):
        observer = RecordingObserver()
        solve(StoredSystem(a, rhs), comm, precision="single", observer=observer)
        assert ("diagnose" in observer.phases, bool(observer.notes)) == (is_diagnosed, is_diagnosed)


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
