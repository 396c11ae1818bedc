"""The parallel efficiencies of the POP centre of excellence."""

from collections.abc import Sequence
from statistics import fmean


def pop_efficiencies(useful_seconds: Sequence[float], seconds: float) -> dict[str, float | None]:
    """From each rank's time outside MPI, and the time that the run took.

    >>> pop_efficiencies([2, 4], 5)
    {'load_balance': 0.75, 'communication_efficiency': 0.8, 'parallel_efficiency': 0.6}
    """
    if not any(useful_seconds):
        return dict.fromkeys(("load_balance", "communication_efficiency", "parallel_efficiency"))
    mean, longest = fmean(useful_seconds), max(useful_seconds)
    seconds = max(seconds, longest)  # The ranks enter a phase at slightly different times.
    return {
        "load_balance": mean / longest,
        "communication_efficiency": longest / seconds,
        "parallel_efficiency": mean / seconds,
    }
