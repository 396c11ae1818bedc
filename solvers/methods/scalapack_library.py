"""Finding ScaLAPACK, and calling it."""

import ctypes
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from solvemeter.errors import InputError
from solvemeter.solvers.distribution.mpi import MPI

_MKL = "libmkl_scalapack_lp64.so"


@cache
def load_scalapack() -> ctypes.CDLL:
    """The build for the MPI library that Python has loaded. One for another MPI would crash."""
    flavour = "openmpi" if MPI.get_vendor()[0] == "Open MPI" else "mpich"
    names = [f"libscalapack-{flavour}.so", "libscalapack.so"]
    if mkl_root := os.environ.get("MKLROOT"):
        names += map(str, sorted(Path(mkl_root, "lib").rglob(f"{_MKL}*"))[:1])
    given, causes = os.environ.get("SOLVEMETER_SCALAPACK"), []
    for name in [given] if given else names:
        try:
            return _load(name, flavour)
        except (OSError, AttributeError) as error:
            causes.append(str(error))
    raise InputError(
        f"ScaLAPACK cannot be loaded ({'; '.join(causes)}); install "
        f"libscalapack-{flavour}-dev, or set SOLVEMETER_SCALAPACK to the shared library"
    )


def is_mkl() -> bool:
    return hasattr(load_scalapack(), "MKL_Get_Version")


def call(routine: str, *arguments: int | bytes | NDArray[Any]) -> None:
    """Fortran takes everything by address."""

    def address(argument: int | bytes | NDArray[Any]) -> Any:
        if isinstance(argument, np.ndarray):
            return ctypes.c_void_p(argument.ctypes.data)
        return argument if isinstance(argument, bytes) else ctypes.byref(ctypes.c_int(argument))

    getattr(load_scalapack(), routine)(*map(address, arguments))


def _load(name: str, flavour: str) -> ctypes.CDLL:
    path = Path(name)
    library = _load_mkl(path, flavour) if "mkl_scalapack" in path.name else ctypes.CDLL(name)
    if _has_64_bit_integers(library):
        raise OSError(f"{name} has 64-bit integers, and the LP64 build is needed")
    return library


def _load_mkl(path: Path, flavour: str) -> ctypes.CDLL:
    """Its parts need each other without saying so, so they are bound lazily, in one namespace."""
    integers = "ilp64" if "ilp64" in path.name else "lp64"
    blacs = f"blacs_{'openmpi' if flavour == 'openmpi' else 'intelmpi'}_{integers}"
    parts = []
    for part in ("core", "sequential", f"intel_{integers}", blacs):
        name = f"libmkl_{part}.so"
        parts.append(str(min(path.parent.glob(f"{name}*"), default=name)))
    process = ctypes.CDLL(None)
    process.dlopen.restype, process.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
    for file in (MPI.__file__, *parts, str(path)):
        if not process.dlopen(os.fsencode(file), os.RTLD_LAZY | os.RTLD_GLOBAL):
            raise OSError(os.fsdecode(process.dlerror()))
    return process


def _has_64_bit_integers(library: ctypes.CDLL) -> bool:
    """NUMROC counts the rows of process 0 of 2. Only such a build sees the block's upper half."""
    arguments = (ctypes.c_int64(value) for value in (2, 2**32 + 1, 0, 0, 2))
    return bool(library.numroc_(*map(ctypes.byref, arguments)) == 2)
