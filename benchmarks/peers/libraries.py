"""Finding ScaLAPACK and HPL, which are optional."""

import ctypes
import os
import shutil
from functools import cache
from pathlib import Path

from solvemeter.harness.launch import library as mpi
from solvemeter.solvers.errors import InputError


def find_hpl(given: str | None = None) -> str:
    for name in [given] if given else ["xhpl", "hpcc"]:
        if found := shutil.which(name):
            return str(Path(found).absolute())
    raise InputError(
        f"HPL was not found{f' at {given}' if given else ''}; install hpcc, "
        "or give compare the path of xhpl with --hpl"
    )


@cache
def load_scalapack() -> ctypes.CDLL:
    """The build for the MPI library that Python has loaded. One for another MPI would crash."""
    flavour = "openmpi" if mpi.vendor() == mpi.OPEN_MPI else "mpich"
    given = os.environ.get("SOLVEMETER_SCALAPACK")
    for name in [given] if given else [f"libscalapack-{flavour}.so", "libscalapack.so"]:
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        if hasattr(library, "pdgesv_"):
            return library
    raise InputError(
        f"ScaLAPACK was not found{f' in {given}' if given else ''}; install "
        f"libscalapack-{flavour}-dev, or set SOLVEMETER_SCALAPACK to the shared library"
    )
