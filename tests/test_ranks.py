"""Starts the tests that need several ranks."""

import os
import sys

import pytest

from support.commands import ROOT, execute, python_on_ranks, shared_data

PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")


@pytest.mark.parametrize("ranks", [1, 2, 4, 6])
def test_suite(ranks):
    done = python_on_ranks(ranks, *PYTEST, "--only-mpi", ROOT / "tests/ranks", timeout=400)
    assert done.returncode == 0, done.stderr + done.stdout
    assert " passed" in done.stdout
    # Where the kernel lets perf count, and PAPI has a libpfm for this CPU, PAPI must count too.
    if os.environ.get("SOLVEMETER_LIBPFM") and "perf:" not in done.stdout:
        assert "papi:" not in done.stdout


@pytest.mark.parametrize("with_real_matrices", [False, True])
def test_a_slice_of_the_soak(with_real_matrices):
    matrices = shared_data("matrices").glob("[cw]*.mtx") if with_real_matrices else ()
    soak = ("-m", "mpi4py", "-m", "solvemeter.benchmarks.figures.soak", "--schedules", 30)
    done = python_on_ranks(
        10, *soak, "--first-seed", 100 * with_real_matrices, *matrices, timeout=300
    )
    assert done.stdout.startswith("30 passed"), done.stdout + done.stderr


def test_the_examples_in_docstrings():
    done = execute(
        sys.executable, *PYTEST, "--doctest-modules", "--pyargs", "solvemeter", "-k", "not __main__"
    )
    assert done.returncode == 0, done.stdout
