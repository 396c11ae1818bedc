"""The one way to start ranks: for runs, campaigns' jobs, peers and the nodes' agents."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from solvemeter.errors import InputError
from solvemeter.harness.launch import library, mpich, openmpi, srun
from solvemeter.harness.launch.placement import Placement

LAUNCHERS = {"openmpi": openmpi.options, "mpich": mpich.options, "srun": srun.options}


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str]

    def require_program(self) -> "Launch":
        """For one that starts from here. A job script finds its own, after its set-up lines."""
        if not shutil.which(self.command[0]):
            raise InputError(f"{self.command[0]} was not found; {library.INSTALL_MPI}")
        return self


def plan_launch(job: Placement, launcher: str | None = None, program: Sequence[str] = ()) -> Launch:
    """Ranks get cores of their own where there are enough, and yield them where there are not.

    `launcher` is by default that of the MPI which Python loads.
    """
    program = program or shlex.split(os.environ.get("SOLVEMETER_MPIEXEC", ""))
    if program and Path(program[0]).name == "srun":
        launcher = "srun"
    elif launcher == "srun" or not program:
        program = ["srun" if launcher == "srun" else _mpiexec()]
    launcher = launcher or ("openmpi" if library.vendor() == library.OPEN_MPI else "mpich")
    environment = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), str(job.threads))
    if os.geteuid() == 0:
        environment |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return Launch([*program, *LAUNCHERS[launcher](job)], environment)


def _mpiexec() -> str:
    """A wheel's lies beside Python. The system's there would hide that of a loaded module."""
    beside = Path(sys.executable).with_name("mpiexec")
    if sys.prefix != "/usr" and beside.exists():
        return str(beside)
    return "mpirun" if shutil.which("mpirun") and not shutil.which("mpiexec") else "mpiexec"
