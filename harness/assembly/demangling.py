"""Turning the symbols of C++ and Fortran into the names that their programmers wrote."""

import ctypes
import re
from functools import cache, lru_cache

# Compilers add these to a function's copies and parts, and linkers add versions.
_SUFFIXES = re.compile(r"(\.(cold|constprop|isra|llvm|localalias|lto_priv|part)|\.\d+|@.*)+$")
_FORTRAN_FILE = re.compile(r"\.f(or|pp|tn|\d\d)?$", re.IGNORECASE)
# These are the symbols of a module's procedure from gfortran, Intel's compilers, and Flang.
_MODULE_PROCEDURE = re.compile(
    r"__([a-z][a-z0-9_.]*)_MOD_(\w+)|([a-z][a-z0-9_]*)_mp_([a-z0-9_]+)_|_QM([a-z0-9_]+)P(\w+)"
)


@lru_cache(4096)
def demangled(symbol: str, file: str = "") -> str:
    """Return the readable name of a function. `file` is its source file, if that is known.

    >>> demangled("_ZN4mesh4Halo4swapEi.cold"), demangled("__halo_MOD_swap._omp_fn.0")
    ('mesh::Halo::swap(int)', 'halo::swap._omp_fn.0')
    """
    name, outlined, number = symbol.partition("._omp_fn.")
    name = _SUFFIXES.sub("", name) or name
    if procedure := _MODULE_PROCEDURE.fullmatch(name):
        name = "::".join(filter(None, procedure.groups()))
    elif name.startswith("_Z"):
        name = _demangled_cxx(name)
    elif _FORTRAN_FILE.search(file) and name != "MAIN__":
        name = name.removeprefix("_QP").removesuffix("_")
    return name + outlined + number.partition(".")[0]


def _demangled_cxx(symbol: str) -> str:
    runtime = _cxx_runtime()
    if not runtime:
        return symbol
    text = runtime["__cxa_demangle"]
    text.restype = ctypes.c_void_p
    if not (address := text(symbol.encode(errors="replace"), None, None, None)):
        return symbol
    name = ctypes.string_at(address).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return name


@cache
def _cxx_runtime() -> ctypes.CDLL | None:
    """Return the C++ runtime library, which NumPy has usually loaded already."""
    try:
        return ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
