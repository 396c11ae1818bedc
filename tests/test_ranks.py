"""Scripts that run on several ranks, and what a rank loads."""

import os
import sys

import pytest

from support.commands import ROOT, execute, python_on_ranks, shared_data, strict_json

PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")


@pytest.fixture
def checkout(monkeypatch):
    """Let the scripts that are not installed be imported from the checkout."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@pytest.mark.crowded
@pytest.mark.parametrize("with_real_matrices", [False, True])
def test_a_slice_of_the_soak(checkout, with_real_matrices):
    matrices = shared_data("matrices").glob("[cw]*.mtx") if with_real_matrices else ()
    soak = ("-m", "mpi4py", "-m", "tests.soaks.simulated_faults", "--schedules", 30)
    done = python_on_ranks(
        10, *soak, "--first-seed", 100 * with_real_matrices, *matrices, timeout=300
    )
    assert done.stdout.startswith("30 passed"), done.stdout + done.stderr


@pytest.mark.crowded
def test_real_and_ill_conditioned_systems_pass_with_losses_around_a_catch_up(checkout):
    matrices = shared_data("matrices").glob("[Gc]*.mtx")
    figure = ("-m", "mpi4py", "-m", "benchmarks.figures.accuracy", "--size", 60)
    done = python_on_ranks(4, *figure, *matrices, env={"COLUMNS": "200"}, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    singular = [line.split(".")[0] for line in done.stdout.splitlines() if "singular" in line]
    assert singular == ["GD97_b"]


def test_the_figure_of_parts_gives_each_part_the_time_that_it_slept(checkout):
    program = """
import json, time
from pathlib import Path
from solvemeter import Session
from benchmarks.figures.parts import seconds_by_part
with Session("parts.h5") as session:
    time.sleep(0.1)
    with session.phase("solve"):
        began, slept = time.perf_counter(), {}
        for title, part, seconds in [
            ("The rest", None, 0.05), ("Panels", "panel", 0.1), ("Updates", "update", 0.2)
        ]:
            if part:
                session.enter_part(part, 0)
            time.sleep(seconds)
            slept[title] = time.perf_counter() - began - sum(slept.values())
print(json.dumps([slept, seconds_by_part(Path("parts.h5"))]))
"""
    slept, reported = strict_json(execute(sys.executable, "-c", program).stdout)
    idle = dict.fromkeys(["Catch-ups", "Triangular solves", "Row swaps", "In MPI"], 0)
    assert reported == pytest.approx(slept | idle | {"All": sum(slept.values())}, abs=0.02)


@pytest.mark.slow
def test_the_figure_of_parts_finds_catch_ups_only_in_ime(checkout):
    figure = ("-m", "mpi4py", "-m", "benchmarks.figures.parts", "--size", 600)
    done = python_on_ranks(2, *figure, "--rounds", 1)
    rows = [line.rsplit(maxsplit=2) for line in done.stdout.splitlines()[2:]]
    lu, ime = ({row[0].strip(): float(row[column]) for row in rows} for column in (1, 2))
    assert lu["Catch-ups"] == 0 < min(ime["Catch-ups"], lu["Updates"], lu["Panels"])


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


@pytest.mark.crowded
def test_a_slice_of_the_soak_of_flips(checkout):
    soak = "-m", "mpi4py", "-m", "tests.soaks.flips", "--flips", 192, "--clean", 45
    done = python_on_ranks(4, *soak, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"{solver} repaired" in done.stdout for solver in ("lu", "ime", "cg"))


@pytest.mark.crowded
def test_a_slice_of_the_soak_for_cg(checkout):
    soak = "-m", "mpi4py", "-m", "tests.soaks.simulated_faults", "--cg", "--schedules", 20
    done = python_on_ranks(7, *soak, timeout=300)
    assert done.stdout.startswith("20 passed"), done.stdout + done.stderr
