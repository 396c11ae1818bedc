import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from solvemeter import GeneratedSystem, load

from support.campaigns import collected, write_campaign
from support.commands import (
    ROOT,
    SOLVEMETER,
    execute,
    needs_ulfm,
    refusal,
    result_of,
    solvemeter,
    strict_json,
)

EXAMPLES = ROOT / "docs/examples"
LAPACK = """
import numpy as np

def lapack(system, comm, observer):
    rows = np.arange(system.size)
    print("this is not JSON")
    return np.linalg.solve(system.entries(rows, rows), system.rhs(rows))
"""


def write_solver(body, name="mine.py"):
    Path(name).write_text(f"{LAPACK}\ndef solve(system, comm, observer):\n    {body}\n")
    return f"{name}:solve"


def test_the_manuals_solver_is_short_and_gets_a_verdict_phases_and_bursts():
    assert len((EXAMPLES / "column_lu.py").read_text().splitlines()) < 60
    options = "--size 301 --nrhs 2 --grid 1x3 --solution x.npy -o a.h5"
    result = result_of(f"run --solver {EXAMPLES}/column_lu.py:solve {options}")
    np.testing.assert_allclose(
        np.load("x.npy"), GeneratedSystem(301, nrhs=2).known_solution(), 1e-7
    )
    tables = load("a.h5").tables
    solving = tables["phases"].filter(pl.col("phase").is_in(["solve", "factor", "substitute"]))
    seconds = solving["end_seconds"] - solving["start_seconds"]
    assert result["solve_seconds"] == pytest.approx(seconds.sum())
    assert (result["status"], result["gflops"] > 0) == ("passed", True)
    assert "MPI_Bcast" in tables["bursts"].filter(phase="factor")["call"]
    assert 0 < result["parallel_efficiency"] <= 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1.001 * lapack(system, comm, observer)", "scaled residual"),
        ("return lapack(system, comm, observer) * (1 + comm.rank)", "another x on rank 1"),
        ("return None if comm.rank else lapack(system, comm, observer)", "returned None"),
        ("return system.known_solution()", "returned None"),
        ("return lapack(system, comm, observer), 0", "a tuple of 2 items"),
        ("return np.ones(3)", "an array of shape (3,)"),
        ("comm.Barrier() if comm.rank else 1 / 0", "division by zero (mine.py, line 10)"),
        ("comm.Barrier() if comm.rank else exit(3)", "called exit(3)"),
    ],
)
def test_a_wrong_solver_fails_with_its_cause_and_has_no_rate(body, message):
    result = result_of(f"run --solver {write_solver(body)} --size 50 --grid 1x2", exit_code=1)
    assert (result["status"], result["gflops"], message in result["error"]) == (
        "failed",
        None,
        True,
    )


@pytest.mark.parametrize("phase", ["generate", "verify"])
def test_work_in_a_phase_of_solvemeters_cannot_escape_the_solve_time(phase):
    body = f"observer.enter_phase('{phase}'); __import__('time').sleep(0.3); "
    name = write_solver(f"{body}return lapack(system, comm, observer)")
    assert result_of(f"run --solver {name} --size 50 --grid 1x1")["solve_seconds"] > 0.3


def test_a_result_that_is_kept_between_repetitions_is_pointed_out():
    cached = "import time; hasattr(np, 'seen') or time.sleep(0.5); np.seen = True; "
    name = write_solver(f"{cached}return lapack(system, comm, observer)")
    notes = result_of(f"run --solver {name} --size 50 --grid 1x1 --repeat 3")["notes"]
    assert any("keeps work between" in note for note in notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("absent.py:solve", "No such file"),
        ("mine.py:slove", "it defines lapack, solve"),
        ("mine.py:np", "is a module"),
        ("mine.py", "FILE.py:NAME"),
        ("no_such_module:solve", "No module named"),
        ("broken.py:solve", "SyntaxError"),
        ("mine.py:solve --tolerance 1", "ProtectedSolver"),
        ("mine.py:solve --fault 0@0.5", "ProtectedSolver"),
        ("mine.py:solve -o mine.py --force", "input"),
    ],
)
def test_a_solver_that_cannot_be_used_is_refused(options, message):
    write_solver("return lapack(system, comm, observer)")
    write_solver("return (", "broken.py")
    assert message in refusal(f"run --size 50 --solver {options}")


def test_an_installed_package_offers_a_class_by_its_entry_point():
    Path("site/mine-1.dist-info").mkdir(parents=True)
    Path("site/mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    Path("site/mine-1.dist-info/entry_points.txt").write_text(
        "[solvemeter.solvers]\nbuddy = buddy_jacobi:BuddyJacobi\n"
    )
    shutil.copy(EXAMPLES / "buddy_jacobi.py", "site")
    environment = {"PYTHONPATH": str(Path("site").absolute())}
    done = execute(
        *SOLVEMETER, "run", "--solver=buddy", "--poisson=5", "--grid=1x2", "--json", env=environment
    )
    expected = {"solver": "buddy", "status": "passed", "iterations": 400, "gflops": None}
    assert strict_json(done.stdout).items() >= expected.items()


@pytest.mark.parametrize(
    "mode", ["wipe", pytest.param("kill", marks=[needs_ulfm, pytest.mark.slow])]
)
def test_a_protected_solver_gets_fault_injection(mode):
    options = f"--poisson 6 --grid 1x3 --tolerance 1 --fault 0@0.02 --fault-mode {mode} -o a.h5"
    result = result_of(f"run --solver {EXAMPLES}/buddy_jacobi.py:BuddyJacobi {options}")
    assert (result["status"], result["ranks"], result["faults_recovered"]) == ("passed", 3, 1)
    assert load("a.h5").tables["faults"]["step", "redone_steps"].rows() == [(8, 0)]


@pytest.mark.slow
def test_a_campaign_compares_it_with_lu_and_its_results_never_import_it():
    Path("study").mkdir()
    write_solver("return lapack(system, comm, observer)", "study/my solver.py")
    sweep = "solver = ['lu', 'my solver.py:solve']\nsize = 60\ncompute_ranks = 1\nrepetitions = 2"
    solvemeter("campaign submit", path := write_campaign(sweep, folder="study"))
    Path("study/my solver.py").write_text("open('/imported/by/a/reader', 'w')")
    jobs = collected(path)["jobs"]
    assert sorted(jobs["solver"]) == ["lu", "lu", "my solver.py:solve", "my solver.py:solve"]
    assert set(jobs["status"]) == {"passed"}
    run = next(Path("study").glob("*/jobs/solve-*/*/run.h5"))
    assert "solve, n = 60" in solvemeter("show", run).stdout
    assert len(result_of("table all.h5")) == 2
    solvemeter("diff all.h5 all.h5")
    solvemeter("report all.h5 -o report.html", run)
    assert "my solver.py:solve / lu" in Path("report.html").read_text()
