import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import scipy.sparse.linalg

from solvemeter import (
    GeneratedSystem,
    InputError,
    PoissonSystem,
    StoredSystem,
    VerificationError,
    solve,
)

from support.commands import shared_data
from support.definite_matrices import draw_definite, laplacian, poisson


def scipys_iterations(a, b, rtol):
    steps, jacobi = [], sp.diags_array(1 / a.diagonal())
    scipy.sparse.linalg.cg(a, b, rtol=rtol, M=jacobi, callback=steps.append)
    return len(steps)


@pytest.mark.parametrize("side", [1, 2, 5, 12, 21])
def test_poisson_is_hpcgs_matrix_and_takes_scipys_iterations(comm, side):
    system, a = PoissonSystem(side), poisson(side)
    rows = system.own_rows(comm)
    assert (system.sparse_rows(comm) != a[rows]).nnz == 0
    np.testing.assert_array_equal(system.entries(rows[:9], rows), a[rows[:9]][:, rows].toarray())
    solution = solve(system, comm, solver="cg")
    assert solution.iterations == scipys_iterations(a, a @ np.ones(side**3), 1e-8)
    assert solution.nonzeros == a.nnz
    np.testing.assert_allclose(solution.x, 1, atol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_x_agrees_with_lapacks_and_its_error_is_estimated(comm, seed):
    draw = np.random.default_rng(seed)
    _, a = draw_definite(draw)
    b = draw.normal(size=a.shape[0])
    solution = solve(StoredSystem(a, b), comm, solver="cg", rtol=1e-6, blas_threads=1 + seed % 2)
    check, exact, x = solution.verification, np.linalg.solve(a.toarray(), b), solution.x[:, 0]
    residual = np.linalg.norm(b - a @ x) / np.linalg.norm(b)
    assert check.relative_residual == pytest.approx(residual, rel=1e-3, abs=1e-11)
    assert residual <= 1e-6
    error = abs(x - exact).max() / abs(exact).max()
    assert check.error_estimate == pytest.approx(error, rel=0.1, abs=1e-11)


def test_banded_rows_beside_irregular_ones_and_threads_change_no_result(comm):
    draw, size = np.random.default_rng(0), 40_003
    offsets = [1, 2, 700, 20_001]
    upper = sp.diags_array([draw.random(size - k) for k in offsets], offsets=offsets)
    upper += sp.random_array((size, size), density=0.1 / size, rng=draw)
    a = sp.csr_array(upper + upper.T + 12 * sp.eye_array(size))
    x, threaded = (solve(StoredSystem(a), comm, solver="cg", blas_threads=n) for n in (1, 3))
    assert x.verification.relative_error < 1e-7
    np.testing.assert_allclose(x.x, threaded.x, atol=1e-13)


@pytest.mark.parametrize(
    "form", ["general.mtx", "symmetric.mtx", "csr.npz", "coo.npz", "dense.npy"]
)
def test_every_kind_of_file_gives_the_same_x(comm, shared_folder, form):
    a, path = poisson(4), shared_folder / form
    if comm.rank == 0 and path.suffix == ".mtx":
        scipy.io.mmwrite(path, a, symmetry=path.stem)
    elif comm.rank == 0 and path.suffix == ".npz":
        sp.save_npz(path, a.asformat(path.stem))
    elif comm.rank == 0:
        np.save(path, a.toarray())
    comm.Barrier()
    x, expected = (solve(StoredSystem(each), comm, solver="cg").x for each in (path, a))
    np.testing.assert_array_equal(x, expected)


def test_a_real_matrix(comm):
    system = StoredSystem(shared_data("matrices/494_bus.anon.mtx"))
    assert solve(system, comm, solver="cg", rtol=1e-11).verification.relative_error < 1e-7


def test_a_million_rows_stay_sparse(first_ranks):
    with first_ranks(2) as comm:
        if comm:
            a = laplacian(10**6) + 4 * sp.eye_array(10**6)
            assert solve(StoredSystem(a), comm, solver="cg").verification.relative_error < 1e-7


@pytest.mark.parametrize(
    ("a", "message"),
    [
        ([[2, 1, 0], [1, 2, 0], [0.5, 0, 2]], "not symmetric: it has .* in row [13], column [13]"),
        ([[2, 1], [1, -3]], "-3 on the diagonal in row 2"),
        ([[2, 1], [1, 0]], "0 on the diagonal in row 2"),
        ([[1, 3, 0], [3, 1, 3], [0, 3, 1]], "not positive definite: in iteration"),
        ([[1, np.inf], [np.inf, 1]], "finite"),
    ],
)
def test_a_matrix_that_is_not_definite_is_refused(comm, a, message):
    with pytest.raises(InputError, match=message):
        solve(StoredSystem(sp.csr_array(np.array(a, float))), comm, solver="cg")


@pytest.mark.parametrize(
    ("system", "options", "message"),
    [
        (GeneratedSystem(9), {}, "--poisson"),
        (PoissonSystem(3), {"precision": "single"}, "only double"),
        (PoissonSystem(3), {"block": 4}, "--block does not apply"),
        (PoissonSystem(3), {"protection": "reconstruction"}, "needs a tolerance"),
        (PoissonSystem(3), {"rtol": float("nan")}, "rtol must be"),
        (StoredSystem(laplacian(9), nrhs=2), {}, "one right-hand side"),
    ],
)
def test_a_setting_that_cg_lacks_is_refused(comm, system, options, message):
    with pytest.raises(InputError, match=message):
        solve(system, comm, solver="cg", **options)


@pytest.mark.parametrize("verified", [False, True])
def test_an_x_that_has_not_converged_fails(comm, verified):
    with pytest.raises(VerificationError, match="had not converged after 3 iterations"):
        solve(PoissonSystem(8), comm, solver="cg", max_iterations=3, verified=verified)


def test_a_small_residual_does_not_pass_an_x_without_a_right_digit(comm):
    a = laplacian(200) @ laplacian(200)
    with pytest.raises(VerificationError, match="no right digit"):
        solve(StoredSystem(a, a @ (1 + np.cos(np.arange(200) * 3))), comm, solver="cg", rtol=1e-3)


@pytest.mark.parametrize("scale", [0, 1e-250, 1e250])
def test_b_may_have_any_magnitude(comm, scale):
    x = solve(StoredSystem(laplacian(9), laplacian(9) @ np.full(9, scale)), comm, solver="cg").x
    np.testing.assert_allclose(x, scale)


@pytest.mark.parametrize("b", [None, np.cos(np.arange(100.0)) + 1, np.arange(100.0) - 49.5])
def test_a_semidefinite_matrix_is_refused(comm, b):
    line = laplacian(10) - sp.diags_array([1.0, *[0] * 8, 1])
    neumann = sp.csr_array(sp.kronsum(line, line))
    with pytest.raises(InputError, match=r"singular to double precision|not positive definite"):
        solve(StoredSystem(neumann, b), comm, solver="cg")
