"""Starts the tests that need several ranks."""

import os
import sys

import pytest

from support.commands import ROOT, SUITE_RANKS, execute, python_on_ranks, shared_data

PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")
SUITE_MARKS = {2: pytest.mark.alone, 4: pytest.mark.crowded, 6: pytest.mark.crowded}


@pytest.mark.parametrize(
    "ranks", [pytest.param(ranks, marks=SUITE_MARKS.get(ranks, ())) for ranks in SUITE_RANKS]
)
def test_suite(ranks):
    files = sorted(ROOT.glob("tests/**/*_on_ranks.py"))
    options = ("--only-mpi", "-p", "support.ranks", "-p", "no:xdist", "-p", "no:hypothesispytest")
    done = python_on_ranks(ranks, *PYTEST, *options, *files, timeout=400)
    assert done.returncode == 0, done.stderr + done.stdout
    assert " passed" in done.stdout
    # Where the kernel lets perf count, and PAPI has a libpfm for this CPU, PAPI must count too.
    if os.environ.get("SOLVEMETER_LIBPFM") and "perf:" not in done.stdout:
        assert "papi:" not in done.stdout


@pytest.mark.crowded
@pytest.mark.parametrize("with_real_matrices", [False, True])
def test_a_slice_of_the_soak(with_real_matrices):
    matrices = shared_data("matrices").glob("[cw]*.mtx") if with_real_matrices else ()
    soak = ("-m", "mpi4py", "-m", "solvemeter.benchmarks.figures.soak", "--schedules", 30)
    done = python_on_ranks(
        10, *soak, "--first-seed", 100 * with_real_matrices, *matrices, timeout=300
    )
    assert done.stdout.startswith("30 passed"), done.stdout + done.stderr


@pytest.mark.crowded
def test_real_and_ill_conditioned_systems_pass_with_losses_around_a_catch_up():
    matrices = shared_data("matrices").glob("[Gc]*.mtx")
    figure = ("-m", "mpi4py", "-m", "solvemeter.benchmarks.figures.accuracy", "--size", 60)
    done = python_on_ranks(4, *figure, *matrices, env={"COLUMNS": "200"}, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    singular = [line.split(".")[0] for line in done.stdout.splitlines() if "singular" in line]
    assert singular == ["GD97_b"]


def test_the_parts_of_an_elimination_add_up_and_only_ime_catches_up():
    figure = ("-m", "mpi4py", "-m", "solvemeter.benchmarks.figures.parts", "--size", 600)
    done = python_on_ranks(2, *figure, "--rounds", 1)
    rows = [line.rsplit(maxsplit=2) for line in done.stdout.splitlines()[2:]]
    lu, ime = ({row[0].strip(): float(row[column]) for row in rows} for column in (1, 2))
    assert lu.pop("All") == pytest.approx(sum(lu.values()), abs=0.5) == 100
    assert lu.pop("Catch-ups") == 0
    assert min(*lu.values(), *ime.values()) > 0


def test_ranks_load_no_analysis_library():
    program = "import sys, mpi4py; mpi4py.rc.initialize = False"
    program += "; import solvemeter.benchmarks.cli.commands.run, solvemeter.benchmarks.run.rank"
    loaded = execute(sys.executable, "-c", f"{program}; print(*sys.modules)").stdout.split()
    assert {"h5py", "polars", "matplotlib", "sklearn", "xgboost"} & set(loaded) == {"h5py"}


def test_the_examples_in_docstrings():
    done = execute(
        sys.executable, *PYTEST, "--doctest-modules", "--pyargs", "solvemeter", "-k", "not __main__"
    )
    assert done.returncode == 0, done.stdout
