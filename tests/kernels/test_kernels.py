import sys

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from solvemeter.kernels._dense import solve_triangle, subtract_product
from solvemeter.kernels._panel import PanelFactorer
from solvemeter.kernels._parity import STRIPE_BYTES, scale_stripes
from solvemeter.kernels._products import Multiplier
from solvemeter.kernels._rows import find_largest, swap_rows
from solvemeter.kernels.arrays import allocate_bytes
from solvemeter.kernels.products import choose_gemm
from solvemeter.solvers.distribution.layout import Axis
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


@given(dtypes, lengths, st.integers(1, 5), st.booleans(), st.booleans(), st.sampled_from("CF"))
def test_a_triangular_solve_reads_only_its_triangle(dtype, size, nrhs, is_lower, is_unit, order):
    entries = (uniform(dtype, size, size) / size + np.identity(size, dtype) * 2).copy(order)
    b = uniform(dtype, size, nrhs)
    expected = scipy.linalg.solve_triangular(entries, b, lower=is_lower, unit_diagonal=is_unit)
    solve_triangle(entries, b, is_lower, is_unit)
    np.testing.assert_allclose(b, expected, atol=100 * np.finfo(dtype).eps)


@given(dtypes, lengths, lengths)
def test_the_largest_entries_of_a_view_are_found(dtype, rows, columns):
    view = uniform(dtype, rows + 2, columns + 3)[1:-1, 2:-1]
    in_row, in_column = np.empty(rows, dtype), np.empty(columns, dtype)
    find_largest(view, in_row, in_column)
    assert [*in_row, *in_column] == [*abs(view).max(axis=1), *abs(view).max(axis=0)]


@given(st.lists(st.integers(0, 3 * 2**20), max_size=8))
def test_buffers_are_zeroed_aligned_and_apart(counts):
    buffers = [allocate_bytes(count) for count in counts]
    for number, buffer in enumerate(buffers, 1):
        assert not buffer.any()
        assert buffer.ctypes.data % 64 == 0 or not buffer.size
        buffer[:] = number
    assert list(map(len, buffers)) == counts
    assert all((buffer == number).all() for number, buffer in enumerate(buffers, 1))


def factor_panel(panel):
    multiplier = Multiplier(panel.dtype, *choose_gemm())
    return PanelFactorer(len(panel), panel.dtype, multiplier).factor_array(panel)


@given(lengths, st.integers(0, 400))
def test_a_panel_has_lapacks_pivots_and_factors(width, more_rows):
    panel = uniform(np.float64, width + more_rows, width)
    factors, expected_pivots, _ = scipy.linalg.lapack.dgetrf(panel)
    np.testing.assert_array_equal(factor_panel(panel), expected_pivots)
    np.testing.assert_allclose(panel, factors, atol=1e-11)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_panel_keeps_a_zero_pivot_divides_by_a_tiny_one_and_takes_the_first_of_a_tie(dtype):
    panel, tiny = np.zeros((300, 3), dtype), np.finfo(dtype).smallest_subnormal
    panel[[7, 200], 1], panel[[140, 290], 2] = (2 * tiny, 4 * tiny), (-3, 3)
    assert factor_panel(panel).tolist() == [0, 200, 140]
    assert (panel[0, 0], panel[7, 1], panel[290, 2]) == (0, 0.5, -1)


@given(st.integers(2, 150), lengths, st.booleans())
def test_forward_substitution_is_backward_stable(width, columns, has_huge_inverse):
    entries = (
        -np.ones((width, width)) if has_huge_inverse else uniform(np.float64, width, width) / 3
    )
    lower = np.tril(entries, -1) + np.identity(width)
    b = lower @ uniform(np.float64, width, columns)
    x = np.ascontiguousarray(b).copy()
    Multiplier(float, *choose_gemm()).solve_arrays(lower, x)
    assert abs(lower @ x - b).max() < 1e-13 * width * abs(x).max()


def test_offsets_pass_two_to_the_31_elements(tmp_path):
    # The file is sparse: only the pages touched are ever stored.
    a = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(2**16 + 2, 2**15))[:, :4]
    last = len(a) - 1
    a[last] = 7
    swap_rows(a, np.array([last]))
    assert (a[0, 0], a[last, 0]) == (7, 0)
    a[last] = 7
    subtract_product(a[-2:], np.ones((2, 1), np.float32), a[:1])
    assert a[-2:, 0].tolist() == [-7, 0]


def test_an_array_may_name_its_byte_order_as_those_of_h5py_do():
    own, foreign = (np.dtype(float).newbyteorder(order) for order in "<>")
    if sys.byteorder == "big":
        own, foreign = foreign, own
    a = np.arange(4).reshape(2, 2).astype(own)
    swap_rows(a, np.array([1]))
    subtract_product(a, np.ones((2, 1), own), np.ones((1, 2), own))
    assert a.tolist() == [[1, 2], [-1, 0]]
    with pytest.raises(ValueError, match="floats or doubles"):
        swap_rows(a.astype(foreign), np.array([1]))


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
def test_swaps_are_taken_in_turn_and_undone_backwards(distances):
    pivots, expected = np.arange(len(distances)) + distances, np.arange(30.0)[:, None]
    rows = expected.copy()
    for row, pivot in enumerate(pivots):
        expected[[row, pivot]] = expected[[pivot, row]]
    swap_rows(rows, pivots)
    np.testing.assert_array_equal(rows, expected)
    swap_rows(rows, pivots, backwards=True)
    assert rows[:, 0].tolist() == list(range(30))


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
    combine(shares, parity_combinations(compute_ranks, spares, (*range(compute_ranks, ranks),)))
    damaged, lost = shares.copy(), sorted(random.sample(range(ranks), random.randint(1, spares)))
    damaged[lost] = 255
    combine(damaged, parity_combinations(compute_ranks, spares, tuple(lost)))
    np.testing.assert_array_equal(damaged, shares)


@pytest.mark.parametrize(("cost", "mtbf"), [(1, 10_000), (60, 3600), (300, 900)])
def test_dalys_interval_minimises_the_expected_time(cost, mtbf):
    intervals = np.linspace(1, mtbf, 100_000)
    expected_time = np.expm1((intervals + cost) / mtbf) / intervals
    assert daly_interval_seconds(cost, mtbf) == pytest.approx(
        intervals[expected_time.argmin()], rel=0.01
    )
