"""Both kinds of pivoting, against LAPACK and against a tournament that is played with it."""

import numpy as np
import pytest
import scipy.linalg

from solvemeter import GeneratedSystem, InputError, SingularMatrixError, StoredSystem, factor, solve

from support import hard_matrices as hard
from support.oracles import assert_like_lapack, dense, tournament_winners

both_solvers = pytest.mark.parametrize("solver", ["lu", "ime"])


def factored(a, comm, **options):
    """Returns the scaled matrix, the order of its rows, and the largest multiplier of its LU."""
    matrix = factor(StoredSystem(a), comm, verified=False, **options)._driver.factorisation.matrix
    state, is_below = matrix.state, matrix.rows.owned()[:, None] > matrix.columns.owned()
    largest = comm.allreduce(float(abs(matrix.local[is_below]).max(initial=0)), max)
    return state.equation_scales[:, None] * a * state.unknown_scales, state.row_order, largest


def lapacks_order(a):
    return np.argsort(scipy.linalg.lu(a, p_indices=True)[0])


def test_partial_pivoting_has_lapacks_pivots_on_every_grid(comm, grids):
    for grid in grids:
        for size, block in [(61, 7), (150, 70)]:
            a = dense(GeneratedSystem(size))[0]
            scaled, order, largest = factored(a, comm, grid=grid, block=block, pivoting="partial")
            np.testing.assert_array_equal(order, lapacks_order(scaled))
            assert largest <= 1


def test_the_default_chooses_the_winners_of_a_tournament(comm):
    a = dense(GeneratedSystem(400))[0]
    scaled, order, largest = factored(a, comm, grid=(comm.size, 1), block=24)
    np.testing.assert_array_equal(order[:24], tournament_winners(scaled[:, :24], comm.size))
    assert 1 < largest < 8 if comm.size > 1 else largest <= 1


def test_a_panel_whose_tournament_gives_large_multipliers_is_factored_again(first_ranks):
    # The first rank's rows are Wilkinson's, so those that it leaves out are far from its winners.
    draw, width = np.random.default_rng(0), 16
    a = draw.uniform(-1, 1, (4 * width, 4 * width))
    a[:, :width] *= 1e-6
    a[:width, :width] = np.identity(width) - 0.99 * np.tril(np.ones((width, width)), -1)
    a[2 * width, :width], a[width, :width] = -0.98, np.r_[1.01, 0.9 * np.ones(width - 1)]
    a[:, -1] = 1.5
    a[-1, width:] = 1.5
    with first_ranks(2) as comm:
        if comm:
            for seed in range(50):
                a[width, 1:width] = np.random.default_rng(seed).uniform(-1, 1, width - 1)
                scaled, order, largest = factored(a, comm, grid=(2, 1), block=width)
                panel = scaled[:, :width]
                upper = scipy.linalg.lu(panel[tournament_winners(panel, 2)])[2]
                assert largest <= 8
                if abs(panel @ np.linalg.inv(upper)).max() > 8:
                    np.testing.assert_array_equal(order[:width], lapacks_order(scaled)[:width])
                    return
            pytest.fail("no tournament had large multipliers")


@both_solvers
@pytest.mark.parametrize("pivoting", ["tournament", "partial"])
def test_either_pivoting_solves_ragged_and_sparse_systems(comm, grids, solver, pivoting):
    draw = np.random.default_rng(3)
    permuted = draw.permutation(hard.graded(130, 0, 0, draw, density=0.02))
    for grid in grids:
        for system, block in [(GeneratedSystem(139, nrhs=3), 45), (StoredSystem(permuted), 9)]:
            options = {"grid": grid, "block": block, "pivoting": pivoting, "verified": False}
            assert_like_lapack(system, solve(system, comm, solver=solver, **options).x)


@both_solvers
def test_a_tournament_finds_a_singular_matrix(comm, solver):
    a = dense(GeneratedSystem(40))[0]
    a[:, 13] = a[13] = 0
    with pytest.raises(SingularMatrixError):
        solve(StoredSystem(a), comm, solver=solver, grid=(comm.size, 1), block=8)


@both_solvers
def test_a_tournament_is_as_stable_as_partial_pivoting_on_the_hard_matrices(first_ranks, solver):
    with first_ranks(3) as comm:
        for name, a in hard.CLASSICS.items() if comm else ():
            tournament, partial = hard.errors_by_pivoting(a, comm, solver, block=4)
            assert tournament <= max(4 * partial, 1e-15), name


def test_ranks_that_differ_in_their_pivoting_are_refused(first_ranks):
    with first_ranks(2) as comm, pytest.raises(InputError, match="differ in their pivoting"):
        solve(GeneratedSystem(9), comm, pivoting="partial" if comm.rank else None)


def test_an_unknown_pivoting_is_refused(comm):
    with pytest.raises(InputError, match="tournament or partial, not 'rook'"):
        solve(GeneratedSystem(9), comm, pivoting="rook")
