"""The verdict on hard systems, against their exact solutions and LAPACK's xGESVX."""

import copy

import numpy as np
import pytest
import scipy.linalg

from solvemeter import (
    DistributedSystem,
    InputError,
    SingularMatrixError,
    StoredSystem,
    VerificationError,
    factor,
    solve,
)
from solvemeter.solvers.diagnosis import diagnose
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.solving import solve_on
from solvemeter.solvers.workload import Request

from support import hard_matrices as hard
from support.hard_matrices import CLASSICS, exact_solution, lapack_error, relative_error
from support.observers import RecordingObserver

SOLVERS = [(solver, "mixed") for solver in ("lu", "ime")]
SOLVERS += [(solver, precision) for solver in METHODS for precision in ("single", "double")]


@pytest.fixture(autouse=True)
def _few_ranks(comm):
    if comm.size > 4:
        pytest.skip("four ranks have every kind of message")


def available_solvers():
    try:
        METHODS["scalapack"].require_library()
    except InputError:
        return [pair for pair in SOLVERS if pair[0] != "scalapack"]
    return SOLVERS


def solve_directly(a, b, comm, **options):
    return solve(StoredSystem(a, b), comm, block=8, **options)


def solve_with_factors(a, b, comm, **options):
    factors = factor(StoredSystem(a), comm, block=8, **options)
    factors.solve(b)
    return factors.solution


def solve_in_place(a, b, comm, **options):
    size, dtype = len(a), np.float32 if options.get("precision") == "single" else float
    local = np.array(a[:, np.arange(size) // 8 % comm.size == comm.rank], dtype, order="F")
    descriptor = [1, 0, size, size, 8, 8, 0, 0, size]
    system = DistributedSystem(local, descriptor, comm, grid=(1, comm.size), rhs=b)
    return solve(system, comm, in_place=True, **options)


def assert_verdicts_are_right(name, a, b, comm, ways):
    """A passed x is about as good as its estimate, and a failure is one that LAPACK shares."""
    exact = exact_solution(a, b)
    for way in ways:
        for solver, precision in available_solvers():
            is_offered = way is solve_directly or solver != "scalapack"
            # In place in single precision, the system is that of the rounded array.
            if not is_offered or (way is solve_in_place and precision == "single"):
                continue
            dtype = np.float32 if precision == "single" else np.float64
            case = name, way.__name__, solver, precision
            try:
                solution = way(a, b, comm, solver=solver, precision=precision)
            except SingularMatrixError:
                assert np.linalg.cond(a) > 1e15, case
                assert lapack_error(a, b, exact, np.float64) > 1e-6, case
            except VerificationError as error:
                # Without A, only a normwise estimate is left.
                is_excused = way is solve_in_place and np.linalg.cond(a) > 1e14
                is_excused |= "pivot growth" in str(error)
                # LAPACK only substitutes with a triangle, whose transpose IMe has to eliminate.
                if solver == "ime" and name.startswith("triangular"):
                    is_excused |= np.linalg.cond(a) * np.finfo(dtype).eps > 1
                assert is_excused or lapack_error(a, b, exact, dtype) > 1e-6, (*case, error)
            else:
                estimate = solution.verification.error_estimate
                allowed = min(0.2, 30 * max(estimate, np.finfo(dtype).eps))
                assert relative_error(solution.x, exact) < allowed, (*case, estimate)


@pytest.mark.slow
def test_random_hard_systems(comm):
    first, count = {1: (0, 40), 2: (40, 12), 4: (52, 3)}[comm.size]
    for seed in range(first, first + count):
        draw = np.random.default_rng(seed)
        name, a = hard.draw_matrix(draw)
        ways = solve_directly, (solve_with_factors, solve_in_place)[seed % 2]
        assert_verdicts_are_right(f"{name}, seed {seed}", a, hard.draw_rhs(a, draw), comm, ways)


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSICS)
def test_classic_hard_systems(comm, name):
    if comm.size > 1:
        pytest.skip("once is enough")
    a = CLASSICS[name]
    x = np.random.default_rng(1).uniform(-1, 1, len(a))
    if name == "graded columns":
        x /= abs(a).max(axis=0)
    ways = solve_directly, solve_with_factors, solve_in_place
    assert_verdicts_are_right(name, a, a @ x, comm, ways)


@pytest.mark.parametrize("way", [solve_directly, solve_with_factors, solve_in_place])
def test_a_wrong_x_raises_an_error_that_names_the_pivot_growth(comm, way):
    a = scipy.linalg.block_diag(hard.wilkinson(150), hard.wilkinson(150).T)
    b = np.random.default_rng(2).normal(size=300)
    with pytest.raises(VerificationError, match="pivot growth") as caught:
        way(a, b, comm)
    error = copy.deepcopy(caught.value)  # A pool of processes rebuilds it in the same way.
    assert str(error) == error.verification.failure
    assert "use the solver" not in str(error)
    unchecked = way(a, b, comm, verified=False)
    assert unchecked.verification is None
    assert abs(a @ unchecked.x[:, 0] - b).max() > 0.1


def test_a_pivot_that_rounding_made_zero_is_no_singularity(comm):
    system = StoredSystem([[1, 1], [1, 1 + 2**-30]], [2, 2 + 2**-30])
    for verified in (False, True):
        for action in (solve, factor):
            with pytest.raises(VerificationError, match=r"pivot of zero; use double precision"):
                action(system, comm, precision="single", verified=verified)


@pytest.mark.parametrize("solver", ["lu", "ime"])
def test_mixed_precision_does_not_vouch_for_what_it_cannot_invert(comm, solver):
    vandermonde = np.vander(np.linspace(0, 1, 24))
    for a in (np.array([[3.0, 6, 9], [6, -1, 5], [2, -4, -2]]), vandermonde):
        with pytest.raises(SingularMatrixError):
            solve_directly(a, a.sum(axis=1), comm, solver=solver, precision="mixed")


def test_a_matrix_that_one_solver_can_solve_is_not_singular(comm):
    draw = np.random.default_rng(0)
    a, b = np.triu(draw.normal(size=(100, 100))), draw.normal(size=100)
    assert relative_error(solve_directly(a, b, comm).x, exact_solution(a, b)) < 1e-12
    with pytest.raises(VerificationError, match="use the solver lu"):
        solve_directly(a, b, comm, solver="ime")


def test_a_huge_solution_does_not_hide_a_singular_block(comm):
    regular = np.identity(110) - np.triu(np.ones((110, 110)), 1)
    a = scipy.linalg.block_diag(regular, [[3.0, 6, 9], [6, -1, 5], [2, -4, -2]])
    with pytest.raises((SingularMatrixError, VerificationError)):
        solve_directly(a, a.sum(axis=1), comm)


def test_a_wrong_known_solution_is_named(comm):
    class Mistaken(StoredSystem):
        def known_solution(self):
            return np.full((3, 1), 1.3)

    with pytest.raises(VerificationError, match="known_solution must be wrong"):
        solve(Mistaken(np.identity(3) + 0.1, [1.3] * 3), comm)


def test_kept_factors_see_an_x_that_underflows(comm):
    factors = factor(StoredSystem(np.identity(3) + 0.1), comm, precision="single")
    with pytest.raises(VerificationError, match="use double precision"):
        factors.solve([1e-300] * 3)


def test_ime_passes_on_kahans_matrix_after_a_refinement(comm):
    a, observer = hard.kahan(50), RecordingObserver()
    b = a @ np.random.default_rng(3).uniform(-1, 1, 50)
    solution = solve_directly(a, b, comm, solver="ime", observer=observer)
    assert solution.refinement_steps == 1
    assert "x was refined" in observer.notes[0]
    assert relative_error(solution.x, exact_solution(a, b)) < 1e-12


@pytest.mark.parametrize("solver", ["lu", "ime"])
@pytest.mark.parametrize("verified", [False, True])
def test_mixed_precision_is_accurate_in_every_unknown(comm, solver, verified):
    draw = np.random.default_rng(4)
    for decades, density in ((6, 1), (100, 1), (6, 0.1)):
        a = hard.graded(30, 0, decades, draw, density)
        b = a @ (draw.uniform(0.5, 1, 30) / abs(a).max(axis=0))
        x = solve_directly(a, b, comm, solver=solver, precision="mixed", verified=verified).x
        np.testing.assert_allclose(x[:, 0], exact_solution(a, b), rtol=1e-12)


@pytest.mark.parametrize("solver", ["lu", "ime"])
@pytest.mark.parametrize("scale", [1e-310, 1e307])
def test_entries_at_the_ends_of_the_range_are_solved(comm, solver, scale):
    draw = np.random.default_rng(5)
    a, b = scale * draw.uniform(-1, 1, (40, 40)), scale * draw.uniform(-1, 1, 40)
    x = solve_directly(a, b, comm, solver=solver).x
    assert relative_error(x, exact_solution(a, b)) < 1e-12


def test_an_x_that_overflows_is_called_so(comm):
    with pytest.raises(VerificationError, match="overflows"):
        solve(StoredSystem(1e-300 * np.identity(3), [1e300] * 3), comm)


def test_an_exact_x_passes_however_large_the_condition_number_is(comm):
    a = np.identity(80) - np.triu(np.ones((80, 80)), 1)
    assert solve_directly(a, a.sum(axis=1), comm).x.tolist() == [[1]] * 80
    a, b = np.array([[1, 1], [1, 1 + 2**-52]]), np.array([-1.17, 0.85])
    assert relative_error(solve_directly(a, b, comm).x, exact_solution(a, b)) < 1e-15


def test_without_memory_for_a_second_solve_the_failure_says_so(comm):
    a = hard.conditioned(20, 1e10, np.random.default_rng(6))
    system, observer = StoredSystem(a, np.ones(20)), RecordingObserver()
    group = ProcessGroup(comm, METHODS["lu"].plan(system, comm.size, Request("single")))
    solution = solve_on(METHODS["lu"], group, system, observer, verified=True)
    check = diagnose(
        system, solution, METHODS["lu"], observer, comm, lambda plan: False
    ).verification
    assert "no memory to try double precision" in check.failure
