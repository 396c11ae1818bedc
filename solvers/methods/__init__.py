"""The solvers. A new one is a module with a `Method`, and its entry here."""

from solvemeter.errors import InputError
from solvemeter.solvers.methods import ime, lu, scalapack
from solvemeter.solvers.methods.base import Method

METHODS = {method.name: method for method in (lu.Lu(), ime.Ime(), scalapack.Scalapack())}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise InputError(f"the solver must be one of {', '.join(METHODS)}, not {name!r}")
    return METHODS[name]
