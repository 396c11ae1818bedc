"""How well a machine was used: a solve's operations, and the POP centre's efficiencies."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, TypedDict


class Efficiencies(TypedDict, total=False):
    load_balance: float
    communication_efficiency: float
    parallel_efficiency: float


def nominal_flops(size: Any, nrhs: Any = 1) -> Any:
    """Count the operations of LU and of two triangular solves for each right-hand side.

    For one right-hand side this is HPL's count. Every solver is given the same count, so that their
    rates compare. The arguments may be columns of a table.
    """
    return 2 * size**3 / 3 - size**2 / 2 + 2 * size**2 * nrhs


def pop_efficiencies(useful_seconds: Sequence[float], seconds: float) -> Efficiencies:
    """From each rank's time outside MPI, and the time that the run took.

    >>> pop_efficiencies([2, 4], 5)
    {'load_balance': 0.75, 'communication_efficiency': 0.8, 'parallel_efficiency': 0.6}
    """
    if not any(useful_seconds):
        return {}
    mean, longest = fmean(useful_seconds), max(useful_seconds)
    seconds = max(seconds, longest)  # The ranks enter a phase at slightly different times.
    return {
        "load_balance": mean / longest,
        "communication_efficiency": longest / seconds,
        "parallel_efficiency": mean / seconds,
    }
