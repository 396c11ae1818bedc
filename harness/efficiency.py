"""The parallel efficiencies defined by the Performance Optimisation and Productivity (POP) centre.

Let u be the time that a rank spends outside MPI, f its time in MPI's file I/O, and T the elapsed
time. Load balance is mean(u + f)/max(u + f), communication efficiency is max(u + f)/T, and file I/O
efficiency is mean(u)/mean(u + f). Parallel efficiency is their product, mean(u)/T.

With threads, that product is the MPI parallel efficiency, and parallel efficiency is the useful
time over the time of all threads. OpenMP's three factors make up the difference between the two.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, TypedDict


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


class ThreadSeconds(NamedTuple):
    """How one rank's threads spent their time.

    `outside_mpi` is the time of thread 0 alone, and the other times are sums over the threads.
    `serial` is the time for which threads were in no team, and `imbalance` that by which they
    worked less than their team's busiest. `is_estimate` says that `useful` comes from samples.
    """

    threads: int
    outside_mpi: float
    useful: float
    serial: float = 0
    imbalance: float = 0
    is_estimate: bool = False


def hybrid_efficiencies(ranks: Sequence[ThreadSeconds], seconds: float) -> dict[str, float]:
    """Compute the parallel efficiency of ranks with threads, and OpenMP's factors of it.

    `seconds` is the elapsed time. The result is empty if nothing was computed. It lacks the factors
    if some threads computed outside OpenMP.

    >>> rank = ThreadSeconds(threads=4, outside_mpi=0.5, useful=0.8, serial=1.2)
    >>> [round(value, 2) for value in hybrid_efficiencies([rank], 1).values()]
    [0.2, 0.4, 0.4, 1.0, 1.0]
    """
    useful, outside_mpi = sum(rank.useful for rank in ranks), [rank.outside_mpi for rank in ranks]
    if not useful:
        return {}
    seconds = max(seconds, *outside_mpi)
    hybrid = min(useful / sum(rank.threads for rank in ranks) / seconds, 1)
    if any(rank.is_estimate for rank in ranks) or not any(outside_mpi):
        return {"parallel_efficiency": hybrid}
    openmp = hybrid / (fmean(outside_mpi) / seconds)
    available = sum(rank.threads * rank.outside_mpi for rank in ranks)
    serial = 1 - sum(rank.serial for rank in ranks) / available
    balance = useful / (useful + sum(rank.imbalance for rank in ranks))
    return {
        "parallel_efficiency": hybrid,
        "openmp_parallel_efficiency": openmp,
        "openmp_serial_efficiency": serial,
        "openmp_load_balance": balance,
        "openmp_scheduling_efficiency": openmp / serial / balance,
    }
