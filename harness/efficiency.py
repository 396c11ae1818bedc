"""The POP centre's efficiencies, which say how well a parallel run used its ranks."""

from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict


class Efficiencies(TypedDict, total=False):
    load_balance: float
    communication_efficiency: float
    parallel_efficiency: float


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
