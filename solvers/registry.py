"""Finding the workload that a solver's name refers to."""

from typing import Any

from solvemeter.errors import InputError
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.workload import Workload

BUILT_IN: dict[str, Workload[Any]] = {**METHODS}


def workload_named(name: str) -> Workload[Any]:
    """Return the workload with this name, or raise `InputError`."""
    if name not in BUILT_IN:
        raise InputError(f"the solver must be one of {', '.join(BUILT_IN)}, not {name!r}")
    return BUILT_IN[name]
