import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from solvemeter.kernels import _dense
from solvemeter.kernels.products import Multiplier

from support.commands import execute, result_of

CPU_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
with_each_gemm = pytest.mark.parametrize(
    ("gemm", "flag"), [("avx512", "avx512f"), ("avx2", "avx2"), ("blas", "fpu")]
)


def require_instructions(flag):
    if flag not in CPU_FLAGS:
        pytest.skip(f"this CPU has no {flag}")


@pytest.mark.parametrize("flag", ["avx512f", "avx2"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(st.integers(0, 30), st.integers(0, 120), st.integers(0, 60), st.booleans())
@example(17, 1500, 200, True)  # Several packed parts.
@example(17, 200, 1000, False)  # Several passes.
@example(9, 900, 800, True)
def test_the_streamed_product_is_exact_and_stays_in_its_view(flag, dtype, m, n, k, triangle):
    require_instructions(flag)
    draw = np.random.default_rng([m, n, k])
    whole, a, b = (
        draw.integers(-9, 10, shape).astype(dtype) for shape in ((m + 2, n + 3), (m, k), (k, n))
    )
    if triangle := triangle and k <= n:
        b[:, n - k :] = np.tril(b[:, n - k :])
    expected = whole.copy()
    expected[1:-1, 2:-1] -= a @ b
    scratch = np.full(_dense.PACKED_BYTES // a.itemsize + 64, np.nan, dtype)
    _dense.subtract_streamed(whole[1:-1, 2:-1], a, b, triangle, scratch[:-64], flag == "avx512f")
    np.testing.assert_array_equal(whole, expected)
    assert np.isnan(scratch[-64:]).all()


@with_each_gemm
@pytest.mark.parametrize("columns", [20, 21, 75])
def test_blas_and_our_kernel_share_a_product_that_ends_in_a_triangle(gemm, flag, columns):
    require_instructions(flag)
    a, b = np.arange(260.0).reshape(13, 20), np.arange(20.0 * columns).reshape(20, columns)
    b[:, -20:] = np.tril(b[:, -20:])
    c, multiplier = np.ones((13, columns)), Multiplier(float)
    multiplier.gemm = gemm
    multiplier.subtract(c, a, b, ends_in_triangle=True)
    np.testing.assert_array_equal(c, 1 - a @ b)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "flag", "gemm"),
    [("SkylakeX", "avx512f", "avx512"), ("Haswell", "avx2", "avx2"), ("Nehalem", "sse4_2", "blas")],
)
def test_a_run_follows_the_kernel_of_openblas_and_says_so(kernel, flag, gemm):
    require_instructions(flag)
    environment = {"OPENBLAS_CORETYPE": kernel}
    result = result_of("run --solver ime --size 700 --block 50 --grid 1x2", env=environment)
    assert (result["gemm"], result["relative_error"] < 1e-9) == (gemm, True)


def test_several_threads_are_left_to_blas():
    program = "from solvemeter.kernels.products import choose_gemm; import threadpoolctl"
    program += "; threadpoolctl.threadpool_limits(2); print(choose_gemm())"
    assert execute(sys.executable, "-c", program).stdout == "blas\n"


@with_each_gemm
@given(st.integers(100, 300), st.integers(1, 1100), st.integers(1, 300), st.booleans())
@example(5000, 30, 20, False)  # Strips for the cache.
@example(100, 300, 280, False)  # A cut through the triangle.
def test_a_product_of_any_shape_pauses_on_its_way(gemm, flag, rows, long, short, is_deep):
    require_instructions(flag)
    depth, width = (long, short) if is_deep else (short, long)
    draw = np.random.default_rng([rows, long, short])
    a, b = draw.integers(1, 9, (rows, depth)) * 1.0, draw.integers(1, 9, (depth, width)) * 1.0
    if triangle := depth <= width:
        b[:, -depth:] = np.tril(b[:, -depth:])
    c, multiplier, sums_at_pauses = np.zeros((rows, width)), Multiplier(float), set()
    multiplier.gemm = gemm
    multiplier.subtract(c, a, b, triangle, lambda: sums_at_pauses.add(c.sum()))
    np.testing.assert_array_equal(c, -a @ b)
    assert len(sums_at_pauses) >= 3
