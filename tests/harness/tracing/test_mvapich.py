"""MVAPICH, whose installation directory SOLVEMETER_TEST_MVAPICH names."""

import os
import sys
from collections import Counter
from pathlib import Path

import pytest

from solvemeter.harness.storage.run_file import TABLES, read_run

from support.commands import ROOT, SOLVEMETER, execute
from support.programs import IMBALANCE, Mpi

PREFIX = os.environ.get("SOLVEMETER_TEST_MVAPICH", "")
MVAPICH = Mpi("mvapich", f"{PREFIX}/bin/{{}}")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PREFIX, reason="SOLVEMETER_TEST_MVAPICH does not name an MVAPICH"),
]


@pytest.fixture(autouse=True)
def _mvapich(monkeypatch):
    monkeypatch.setenv("MPICH_CC", "cc")
    monkeypatch.setenv("MPI4PY_LIBMPI", f"{PREFIX}/lib/libmpi.so")
    monkeypatch.setenv("SOLVEMETER_MPIEXEC", MVAPICH.program("mpiexec"))


def test_a_program_is_traced():
    result = MVAPICH.trace(2, MVAPICH.build(IMBALANCE.with_suffix(".c")), 0.001)
    assert result["mpi_calls"]["MPI_Allreduce"]["calls"] == 20
    assert result["parallel_efficiency"] > 0
    assert read_run(Path("t.h5")).provenance.mpi.startswith("MVAPICH")


def test_run_and_session_record_bursts(monkeypatch, tmp_path):
    # mpi4py's wheel needs the library under MPICH's name, which MVAPICH 4 does not use.
    Path("libmpi.so.12").symlink_to(f"{PREFIX}/lib/libmpi.so")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{PREFIX}/lib")
    done = execute(*MVAPICH.launcher(2), sys.executable, ROOT / "docs/examples/heat.py")
    assert done.returncode == 0, done.stderr
    session = read_run(Path("heat.h5"), TABLES)
    assert Counter(session.tables["bursts"]["call"])["MPI_Sendrecv"] == 2 * 2 * 200

    done = execute(*SOLVEMETER, "run", "--size=200", "--grid=1x2", "-o", "run.h5")
    assert done.returncode == 0, done.stderr
    assert read_run(Path("run.h5")).result.parallel_efficiency > 0
    for path in ("heat.h5", "run.h5"):
        assert read_run(Path(path)).provenance.mpi.startswith("MVAPICH")
