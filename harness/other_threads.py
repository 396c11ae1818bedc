"""Finding the threads that compute outside OpenMP, such as those of pthreads or of a BLAS.

Their runtimes say nothing of what they do, so this is an estimate from samples of their code. Those
samples also show the threads that only spin, such as MPI's helpers and an idle pool.
"""

import math
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.records.result import SiteRow
from solvemeter.harness.records.samples import (
    BLAS_LIBRARY,
    BLAS_WAITING,
    IN_KERNEL,
    MPI_LIBRARY,
    NOT_SAMPLED,
    OPENMP_LIBRARY,
    YIELDING,
)
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.thread_times import Intervals, Regions, rows_by_thread

Mask = NDArray[np.bool_]

#: The end of the note on ranks for which `are_too_brief` is true.
THREADS_TOO_BRIEF = "threads ended too soon to be counted, so no parallel efficiency is given"

_PROGRAM, _RUNTIME, _WAITING, _KERNEL, _UNSAMPLED = range(5)
# A thread belongs to MPI or to OpenMP if this share of its samples outside regions is in those.
_HELPER_FRACTION = 0.1
# A spin may run code that has no name. So a sample counts as waiting if that many of the thread's
# samples around it are in a function that waits.
_NEIGHBOURS, _WAITING_NEIGHBOURS = 9, 3
# Threads that are too brief to be sampled count only if they turn up this often. A pool that spins
# for a moment after its start does not.
_LEAST_OCCASIONS = 8
# Other threads are ignored below this much CPU time, or this share of the elapsed time.
_LEAST_SECONDS, _LEAST_FRACTION = 0.02, 0.05
# A thread is not counted if it computed less than this share of what the busiest one did.
_LEAST_FRACTION_OF_BUSIEST = 0.05
# Thread 0 is counted beside the others if it computed during this share of their work.
_LEAST_TOGETHER = 0.25


def kinds_of(sites: Sequence[SiteRow]) -> NDArray[np.int8]:
    """Return what kind of code each site is, in the form that `computation_outside` needs."""

    def kind(site: SiteRow) -> int:
        library = PurePosixPath(site.library).name
        if MPI_LIBRARY.match(library) or OPENMP_LIBRARY.match(library):
            return _RUNTIME
        is_idle_blas = BLAS_LIBRARY.match(library) and BLAS_WAITING.match(site.function)
        if is_idle_blas or YIELDING.match(site.function):
            return _WAITING
        return {IN_KERNEL: _KERNEL, NOT_SAMPLED: _UNSAMPLED}.get(site.function, _PROGRAM)

    return np.array(list(map(kind, sites)), np.int8)


def computation_outside(
    regions: Regions, bursts: Intervals, samples: Table, kinds: NDArray[np.int8]
) -> Table:
    """Return a rank's rows of `code_samples` that are computation outside its parallel regions.

    `bursts` are the intervals in which thread 0 was outside MPI, and `kinds` comes from `kinds_of`.
    Both tables have no columns if they have no rows.
    """
    if not samples:
        return {}
    times, threads, of_sample = samples["time_seconds"], samples["thread"], kinds[samples["site"]]
    is_kept = ~regions.contain(times) & ((threads != 0) | bursts.contain(times))
    is_brief = np.zeros(len(times), bool)
    for rows in rows_by_thread(samples):
        own = of_sample[rows]
        known = np.flatnonzero(own < _KERNEL)
        if not len(known):
            is_brief[rows] = threads[rows[0]] != 0
            continue
        # Time in the kernel, or without samples, is taken to be like the thread's next sample.
        own = own[known[np.searchsorted(known, np.arange(len(own))).clip(max=len(known) - 1)]]
        in_runtime = own[is_kept[rows]] == _RUNTIME
        is_helper = threads[rows[0]] and in_runtime.sum() > _HELPER_FRACTION * len(in_runtime)
        waiting = np.convolve(own == _WAITING, np.ones(_NEIGHBOURS))[_NEIGHBOURS // 2 :][: len(own)]
        is_kept[rows] &= (own == _PROGRAM) & (waiting < _WAITING_NEIGHBOURS) & (not is_helper)
    # Beside OpenMP, brief threads are those of nested teams.
    if len(regions.starts) or len(np.unique(times[is_brief])) < _LEAST_OCCASIONS:
        is_kept &= ~is_brief
    return {name: column[is_kept] for name, column in samples.items()} if is_kept.any() else {}


def may_have_other_threads(blocks: Sequence[Table], seconds: float) -> bool:
    """Return whether other threads than 0 ran long enough to count, in a rank's blocks of samples.

    The rank ran for `seconds`.
    """
    of_others = sum(block["seconds"][block["thread"] != 0].sum() for block in blocks)
    return bool(of_others >= max(_LEAST_SECONDS, _LEAST_FRACTION * seconds))


def count_other_threads(samples: Table, seconds: float) -> int:
    """Return the most threads that computed at once outside OpenMP, or 0 if only thread 0 did.

    `samples` comes from `computation_outside`, for a rank that ran for `seconds`.
    """
    if not (samples and may_have_other_threads([samples], seconds)):
        return 0
    is_other, weights = samples["thread"] != 0, samples["seconds"]
    at_once = _most_alive({name: column[samples["thread"] > 0] for name, column in samples.items()})
    is_together = are_accompanied(samples, ~is_other, at_once + 1)[is_other]
    at_once += int(np.average(is_together, weights=weights[is_other]) >= _LEAST_TOGETHER)
    # Thread -1 stands for any number of threads that ended before they were noticed.
    return max(at_once, math.ceil(weights.sum() / seconds - _LEAST_FRACTION))


def are_too_brief(samples: Table) -> bool:
    """Return whether most of the other threads' computation was by threads that were never seen.

    Their CPU time is known, but not how many of them shared it.
    """
    threads, seconds = samples["thread"], samples["seconds"]
    return bool(seconds[threads < 0].sum() > seconds[threads > 0].sum())


def are_accompanied(samples: Table, is_company: Mask, threads: int) -> Mask:
    """Return whether each of a rank's samples was taken at about the time of one of certain others.

    Threads that share a core take turns, so this allows for one sample of each of the `threads`.
    """
    times, reach = samples["time_seconds"], threads * float(np.median(samples["seconds"]))
    company = np.sort(times[is_company])
    return np.searchsorted(company, times + reach) > np.searchsorted(company, times - reach)


def _most_alive(samples: Table) -> int:
    """Return the most busy threads that were between their first and last samples at once."""
    if not len(samples["thread"]):
        return 1
    threads, times = rows_by_thread(samples), samples["time_seconds"]
    busy = np.array([samples["seconds"][rows].sum() for rows in threads])
    lives = np.array([(times[rows].min(), times[rows].max()) for rows in threads])
    starts, ends = np.sort(lives[busy >= _LEAST_FRACTION_OF_BUSIEST * busy.max()], axis=0).T
    return int((np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts)).max())
