"""Finding ScaLAPACK, which is optional."""

import ctypes
import os
from functools import cache

from solvemeter.benchmarks import mpi
from solvemeter.solvers.errors import InputError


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
