import os
import sys

import mpi4py
import pytest
from hypothesis import settings

from support.sysfs import Sysfs

IS_RANK = "--only-mpi" in sys.argv
# The tests in ranks/ run under mpiexec, started by test_ranks.py. This process must not start MPI.
collect_ignore = [] if IS_RANK else ["ranks"]
mpi4py.rc.initialize = IS_RANK

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folder_and_no_real_meters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOLVEMETER_SYSFS", str(tmp_path / "sys"))
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_", "LSB_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def sysfs(tmp_path):
    return Sysfs(tmp_path / "sys")
