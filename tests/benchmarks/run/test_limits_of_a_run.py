from pathlib import Path

import pytest

from support.commands import SOLVEMETER, execute, on_ranks, refusal, solvemeter, strict_json
from support.sysfs import UNLIMITED

LOOKING = """
import os, pathlib
import numpy as np

def solve(system, comm, observer):
    limits = pathlib.Path(os.environ["SOLVEMETER_SYSFS"]).glob("devices/**/scaling_m*_freq")
    assert {path.read_text().strip() for path in limits} == {"1200000"}
    return np.linalg.solve(system.entries(range(9), range(9)), system.rhs(range(9)))
"""
RUN = "run --solver looking.py:solve --size 9 --cpu-frequency 1200 --power-cap 90 --json"


@pytest.mark.parametrize("has_launcher", [False, True])
def test_the_limits_hold_during_the_solve_and_are_restored(sysfs, has_launcher):
    sysfs.adjustable()
    Path("looking.py").write_text(LOOKING)
    done = on_ranks(2, *SOLVEMETER, *RUN.split()) if has_launcher else solvemeter(RUN)
    expected = {"status": "passed", "cpu_frequency_mhz": 1200, "power_cap_watts": 90}
    assert {name: strict_json(done.stdout)[name] for name in expected} == expected
    assert sysfs.limits() == UNLIMITED


def test_a_limit_that_cannot_be_set_stops_the_run_and_leaves_nothing(sysfs):
    sysfs.adjustable()
    assert "800 to 3000 MHz" in refusal("run --size 9 --cpu-frequency 4000 -o a.h5")
    assert not list(Path().glob("*a.h5*"))


def test_under_measure_the_limits_belong_to_measure(sysfs):
    sysfs.adjustable()
    inner = *SOLVEMETER, "run", "--size=9", "--power-cap=90", "-o", "a.h5"
    done = execute(*SOLVEMETER, "measure", "-o", "a.h5", "--", *inner)
    assert (done.returncode, "to the measure around" in done.stderr) == (2, True)
