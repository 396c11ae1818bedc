import gc
import os
import signal
import sys

import mpi4py
import pytest
from hypothesis import settings

from support.sysfs import Sysfs

pytest.register_assert_rewrite("support.cluster")

# Only the files named *_on_ranks.py may start MPI, and only under mpiexec with such an option.
IS_RANK = mpi4py.rc.initialize = bool({"--with-mpi", "--only-mpi"} & set(sys.argv))
# Tests run side by side, so neither an idle rank nor an idle thread may hold on to a core.
os.environ.update(OMPI_MCA_mpi_yield_when_idle="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
# Open MPI would spend a second of every start looking for networks.
os.environ.update(OMPI_MCA_pml="ob1", OMPI_MCA_btl="^ofi,uct")
# Collecting the objects that imports make would take a quarter of each worker's start.
gc.set_threshold(100_000)
# A suite started with `&` ignores SIGINT, and so would the commands that it signals.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    config.pluginmanager.import_plugin("support.ranks" if IS_RANK else "support.rank_tests")


@pytest.fixture(autouse=True)
def _own_folder_and_no_real_meters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOLVEMETER_SYSFS", str(tmp_path / "sys"))
    monkeypatch.delenv("SOLVEMETER_REDFISH", raising=False)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_", "LSB_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def sysfs(tmp_path):
    return Sysfs(tmp_path / "sys")
