import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from solvemeter.kernels._products import Multiplier

from support.commands import execute, result_of

CPU_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
with_each_gemm = pytest.mark.parametrize(
    ("gemm", "flag"), [("avx512", "avx512f"), ("avx2", "avx2"), ("blas", "fpu")]
)


def require_instructions(flag):
    if flag not in CPU_FLAGS:
        pytest.skip(f"this CPU has no {flag}")


@with_each_gemm
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(st.integers(0, 30), st.integers(0, 120), st.integers(0, 60), st.booleans())
@example(17, 1500, 200, True)  # Several packed parts.
@example(17, 200, 1000, False)  # Several passes.
@example(9, 900, 800, True)
def test_a_product_is_exact_and_stays_in_its_view(gemm, flag, dtype, m, n, k, triangle):
    require_instructions(flag)
    draw = np.random.default_rng([m, n, k])
    whole, a, b = (
        draw.integers(-9, 10, shape).astype(dtype) for shape in ((m + 2, n + 3), (m, k), (k, n))
    )
    if triangle := triangle and k <= n:
        b[:, n - k :] = np.tril(b[:, n - k :])
    expected = whole.copy()
    expected[1:-1, 2:-1] -= a @ b
    Multiplier(dtype, gemm).subtract_arrays(whole[1:-1, 2:-1], a, b, triangle)
    np.testing.assert_array_equal(whole, expected)


@pytest.mark.parametrize(("gemm", "flag"), [("avx512", "avx512f"), ("avx2", "avx2")])
@pytest.mark.parametrize(("rows", "depth", "width"), [(700, 70, 900), (500, 900, 40), (5, 99, 999)])
def test_any_number_of_threads_gives_the_same_bits(gemm, flag, rows, depth, width):
    require_instructions(flag)
    draw = np.random.default_rng(0)
    a, b = draw.normal(size=(rows, depth)), draw.normal(size=(depth, width))
    lower, results = draw.normal(size=(depth, depth)) / depth, []
    for threads in (1, 2, 5):
        c, x, multiplier = np.ones((rows, width)), b.copy(), Multiplier(float, gemm, threads)
        multiplier.subtract_arrays(c, a, b)
        multiplier.solve_arrays(lower, x)
        results.append((c.tobytes(), x.tobytes()))
    assert len(set(results)) == 1
    np.testing.assert_allclose(c, 1 - a @ b, atol=1e-11)
    np.testing.assert_allclose(x + np.tril(lower, -1) @ x, b, atol=1e-12)


def test_the_other_threads_finish_a_product_while_the_first_pauses():
    require_instructions("avx2")
    multiplier = Multiplier(float, "avx2", threads=3)
    c, (a, b) = np.zeros((600, 600)), np.ones((2, 600, 600))

    def wait_for_the_others():
        deadline = time.monotonic() + 30
        while not c.all():
            assert time.monotonic() < deadline

    multiplier.subtract_arrays(c, a[:, :100], b[:100], pause=wait_for_the_others)
    assert (c == -100).all()


def test_a_product_that_a_pause_interrupts_leaves_the_threads_ready_for_the_next():
    require_instructions("avx2")
    c, (a, b) = np.zeros((600, 600)), np.ones((2, 600, 600))
    multiplier = Multiplier(float, "avx2", threads=2)
    with pytest.raises(ZeroDivisionError):
        multiplier.subtract_arrays(c, a, b, pause=lambda: 1 / 0)
    c[:] = 0
    multiplier.subtract_arrays(c, a, b)
    assert (c == -600).all()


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


def test_our_kernel_has_as_many_threads_as_blas_may_use():
    require_instructions("avx2")
    program = "from solvemeter.kernels.products import choose_gemm; import scipy.linalg"
    program += "; import threadpoolctl; threadpoolctl.threadpool_limits(2); print(*choose_gemm())"
    done = execute(sys.executable, "-c", program, env={"OPENBLAS_CORETYPE": "Haswell"})
    assert done.stdout == "avx2 2\n"


@with_each_gemm
@pytest.mark.parametrize(("m", "k", "n"), [(5000, 64, 64), (300, 2000, 50), (99, 256, 999)])
def test_a_long_product_of_any_shape_pauses_a_few_times_on_its_way(gemm, flag, m, k, n):
    require_instructions(flag)
    a, b = np.ones((m, k)), np.ones((k, n))
    c, sums_at_pauses = np.zeros((m, n)), []
    Multiplier(float, gemm).subtract_arrays(c, a, b, pause=lambda: sums_at_pauses.append(c.sum()))
    assert (c == -k).all()
    assert 2 <= len(set(sums_at_pauses)) == len(sums_at_pauses) <= 7
