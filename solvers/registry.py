"""Finding the workload that a solver's name refers to, whether it is built in or the user's."""

from functools import cache
from typing import Any

from solvemeter.errors import InputError
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.own.finding import FORMS, installed_names
from solvemeter.solvers.own.workload import OwnWorkload
from solvemeter.solvers.sparse.workload import ConjugateGradients
from solvemeter.solvers.workload import Workload

BUILT_IN: dict[str, Workload[Any]] = {**METHODS, "cg": ConjugateGradients()}


def solver_name(text: str) -> str:
    """Return the name of a solver in its canonical spelling, or raise `InputError`.

    Nothing is imported. The name of a built-in solver may be in any case.
    """
    if isinstance(text, str) and text.lower() in BUILT_IN:
        return text.lower()
    if isinstance(text, str) and (all(text.rpartition(":")) or text in installed_names()):
        return text
    names = ", ".join([*BUILT_IN, *installed_names()])
    raise InputError(f"the solver must be one of {names}, or your own as {FORMS}, not {text!r}")


@cache
def workload_named(name: str) -> Workload[Any]:
    """Return the workload with this name, or raise `InputError`."""
    name = solver_name(name)
    return BUILT_IN.get(name) or OwnWorkload(name)
