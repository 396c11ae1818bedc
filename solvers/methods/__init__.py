"""The solvers LU, IMe and ScaLAPACK, and the driver that runs the first two.

Start with `lu.py` for an algorithm, and with `driver.py` for the sequence of loading, elimination
and recovery. To add a solver, write a subclass of `base.Method` and list it in `METHODS`.
"""

from solvemeter.errors import InputError
from solvemeter.solvers.methods import ime, lu, scalapack
from solvemeter.solvers.methods.base import Method

METHODS = {method.name: method for method in (lu.Lu(), ime.Ime(), scalapack.Scalapack())}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise InputError(f"the solver must be one of {', '.join(METHODS)}, not {name!r}")
    return METHODS[name]
