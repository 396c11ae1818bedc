import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from solvemeter.kernels._dense import solve_unit_lower, subtract_product
from solvemeter.kernels._panel import Pivoting
from solvemeter.kernels._parity import STRIPE_BYTES, scale_stripes
from solvemeter.kernels._rows import (
    copy_block,
    copy_rows,
    find_largest,
    subtract_rows,
    swap_rows,
    zero_rows,
)
from solvemeter.kernels.panels import PanelFactorer
from solvemeter.kernels.products import Multiplier
from solvemeter.solvers.distribution.layout import Axis
from solvemeter.solvers.elimination.swaps import net_moves
from solvemeter.solvers.resilience.schedule import daly_interval_seconds
from solvemeter.solvers.resilience.weights import parity_combinations

dtypes = st.sampled_from([np.float32, np.float64])
lengths = st.integers(1, 90)


def uniform(dtype, *shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(dtype)


@given(dtypes, st.integers(0, 20), st.integers(0, 20), st.integers(0, 20), st.sampled_from("CF"))
def test_a_product_changes_only_its_view(dtype, m, n, k, order):
    whole, a, b = (
        uniform(dtype, m + 2, n + 3),
        uniform(dtype, m, k).copy(order),
        uniform(dtype, k, n),
    )
    expected = whole.copy()
    expected[1:-1, 2:-1] -= a @ b
    subtract_product(whole[1:-1, 2:-1], a, b)
    np.testing.assert_allclose(whole, expected, atol=100 * np.finfo(dtype).eps)


@given(dtypes, lengths, lengths)
def test_operations_on_rows_change_only_their_view(dtype, rows, columns):
    whole, other = uniform(dtype, rows + 2, columns + 3), uniform(dtype, rows, columns)
    view, expected = whole[1:-1, 2:-1], whole.copy()
    in_row, in_column = np.empty(rows, dtype), np.empty(columns, dtype)
    find_largest(view, in_row, in_column)
    assert [*in_row, *in_column] == [*abs(view).max(axis=1), *abs(view).max(axis=0)]
    subtract_rows(view, other)
    expected[1:-1, 2:-1] -= other
    np.testing.assert_array_equal(whole, expected)
    copy_block(view, other)
    expected[1:-1, 2:-1] = other
    np.testing.assert_array_equal(whole, expected)
    zero_rows(view)
    expected[1:-1, 2:-1] = 0
    np.testing.assert_array_equal(whole, expected)


@given(lengths, lengths)
def test_a_panel_has_lapacks_pivots_and_factors(width, more_rows):
    panel = uniform(np.float64, width + more_rows, width)
    factors, expected_pivots, _ = scipy.linalg.lapack.dgetrf(panel)
    pivots = np.zeros(width, np.int64)
    PanelFactorer(len(panel), panel.dtype, Multiplier(panel.dtype)).factor(
        panel,
        slice(0, width),
        lambda strip: Pivoting(np.arange(strip.start, len(panel)), pivots[strip]),
    )
    np.testing.assert_array_equal(pivots, expected_pivots)
    np.testing.assert_allclose(panel, factors, atol=1e-11)


@given(st.integers(2, 150), lengths, st.booleans())
def test_forward_substitution_is_backward_stable(width, columns, has_huge_inverse):
    entries = (
        -np.ones((width, width)) if has_huge_inverse else uniform(np.float64, width, width) / 3
    )
    lower = np.tril(entries, -1) + np.identity(width)
    b = lower @ uniform(np.float64, width, columns)
    x = np.ascontiguousarray(b).copy()
    solve_unit_lower(lower, x)
    assert abs(lower @ x - b).max() < 1e-13 * width * abs(x).max()


def test_offsets_pass_two_to_the_31_elements(tmp_path):
    # The file is sparse: only the pages touched are ever stored.
    a = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(2**16 + 2, 2**15))[:, :4]
    last = len(a) - 1
    a[last] = 7
    swap_rows(a, np.array([last]))
    assert (a[0, 0], a[last, 0]) == (7, 0)
    copy_rows(a, np.array([last]), a, np.array([0]))
    subtract_product(a[-2:], np.ones((2, 1), np.float32), a[:1])
    assert a[-2:, 0].tolist() == [-7, 0]


def test_a_row_outside_the_matrix_is_refused():
    with pytest.raises(IndexError):
        swap_rows(np.zeros((3, 3)), np.array([3]))


@given(st.integers(0, 200), st.integers(1, 20), st.integers(1, 6))
def test_every_index_has_one_owner(length, block, processes):
    for process in range(processes):
        axis = Axis(length, block, processes, process)
        mine = [index for index in range(length) if index // block % processes == process]
        assert axis.owned().tolist() == mine
        assert [axis.before(index) for index in mine] == list(range(axis.count))
        assert axis.locate(axis.owned())[1].tolist() == list(range(axis.count))


@given(st.lists(st.integers(0, 12), min_size=1, max_size=10))
def test_net_moves_equal_the_swaps_in_turn(distances):
    pivots, swapped, moved = np.arange(len(distances)) + distances, np.arange(30), np.arange(30)
    for row, pivot in enumerate(pivots):
        swapped[[row, pivot]] = swapped[[pivot, row]]
    rising, sinking, vacated = net_moves(0, pivots)
    moved[: len(pivots)], moved[vacated] = rising, sinking
    np.testing.assert_array_equal(moved, swapped)


@given(st.integers(1, 40), st.integers(1, 8), st.randoms())
def test_parity_restores_any_losses_up_to_the_tolerance(compute_ranks, spares, random):
    def combine(shares, combinations):
        for target, coefficients in combinations.items():
            terms = np.zeros_like(shares)
            for term, share, factor in zip(terms, shares, coefficients, strict=True):
                scale_stripes(term, share, factor)
            shares[target] = np.bitwise_xor.reduce(terms)

    ranks = compute_ranks + spares
    shares = np.random.default_rng(ranks).integers(256, size=(ranks, STRIPE_BYTES), dtype=np.uint8)
    combine(shares, parity_combinations(compute_ranks, spares, range(compute_ranks, ranks)))
    damaged, lost = shares.copy(), sorted(random.sample(range(ranks), random.randint(1, spares)))
    damaged[lost] = 255
    combine(damaged, parity_combinations(compute_ranks, spares, lost))
    np.testing.assert_array_equal(damaged, shares)


@pytest.mark.parametrize(("cost", "mtbf"), [(1, 10_000), (60, 3600), (300, 900)])
def test_dalys_interval_minimises_the_expected_time(cost, mtbf):
    intervals = np.linspace(1, mtbf, 100_000)
    expected_time = np.expm1((intervals + cost) / mtbf) / intervals
    assert daly_interval_seconds(cost, mtbf) == pytest.approx(
        intervals[expected_time.argmin()], rel=0.01
    )
