"""The parallel efficiencies defined by the Performance Optimisation and Productivity (POP) centre.

Let u be the time that a rank spends outside MPI, f its time in MPI's file I/O, and T the elapsed
time. Load balance is mean(u + f)/max(u + f), communication efficiency is max(u + f)/T, and file I/O
efficiency is mean(u)/mean(u + f). Parallel efficiency is their product, mean(u)/T.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict


class Efficiencies(TypedDict, total=False):
    """The POP efficiencies of a parallel run, each between 0 and 1."""

    load_balance: float
    communication_efficiency: float
    file_io_efficiency: float
    mpi_parallel_efficiency: float
    parallel_efficiency: float


def pop_efficiencies(
    useful_seconds: Sequence[float], seconds: float, io_seconds: Sequence[float] = ()
) -> Efficiencies:
    """Compute the POP efficiencies from each rank's time outside MPI and the run's elapsed time.

    `io_seconds` has each rank's time in file I/O, and is empty if that is unknown. The result is
    empty if no rank spent any time outside MPI.

    >>> list(pop_efficiencies([2, 3], 5, io_seconds=[0, 1]).values())
    [0.75, 0.8, 0.5, 0.5, 0.8333333333333334]
    """
    if not any(useful_seconds):
        return {}
    busy_seconds = [*map(sum, zip(useful_seconds, io_seconds, strict=False))] or useful_seconds
    useful, busy, longest = fmean(useful_seconds), fmean(busy_seconds), max(busy_seconds)
    seconds = max(seconds, longest)  # The ranks enter a phase at slightly different times.
    efficiencies: Efficiencies = {
        "load_balance": busy / longest,
        "communication_efficiency": longest / seconds,
        "mpi_parallel_efficiency": useful / seconds,
        "parallel_efficiency": useful / seconds,
    }
    if len(io_seconds):
        efficiencies["file_io_efficiency"] = useful / busy
    return efficiencies
