"""The parallel efficiencies defined by the Performance Optimisation and Productivity (POP) centre.

With u the time that a rank spends outside MPI and T the elapsed time, load balance is
mean(u)/max(u), communication efficiency is max(u)/T, and parallel efficiency is their product.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict


class Efficiencies(TypedDict, total=False):
    """The POP efficiencies of a parallel run, each between 0 and 1."""

    load_balance: float
    communication_efficiency: float
    parallel_efficiency: float


def pop_efficiencies(useful_seconds: Sequence[float], seconds: float) -> Efficiencies:
    """Compute the POP efficiencies from each rank's time outside MPI and the run's elapsed time.

    The result is empty if no rank spent any time outside MPI.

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
