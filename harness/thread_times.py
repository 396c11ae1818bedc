"""Dividing the time of one rank's threads into useful work and the ways in which it was lost.

The assembler does this for a whole run, and the analysis for any part of one.
docs/explanation/threads.md defines the terms.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.efficiency import ThreadSeconds
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.storage.hdf5 import Table


@dataclass(frozen=True)
class Intervals:
    """Intervals of time that are in order and do not overlap."""

    starts: Floats
    ends: Floats

    def seconds_until(self, times: Floats) -> Floats:
        """Return how much of the intervals lies before each of some times.

        >>> Intervals(np.array([1, 5]), np.array([2, 7])).seconds_until(np.array([0, 3, 6, 9]))
        array([0., 1., 2., 3.])
        """
        if not len(self.starts):
            return np.zeros(len(times))
        last = np.maximum(np.searchsorted(self.starts, times, "right") - 1, 0)
        within = np.clip(times, self.starts[last], self.ends[last]) - self.starts[last]
        return np.asarray(self._seconds_before[last] + within)

    def overlap(self, starts: Floats, ends: Floats) -> Floats:
        """Return how many seconds of each of some other intervals lie in these."""
        return self.seconds_until(ends) - self.seconds_until(starts)

    def contain(self, times: Floats) -> NDArray[np.bool_]:
        started, ended = (np.searchsorted(t, times, "right") for t in (self.starts, self.ends))
        return np.asarray(started > ended)

    @property
    def seconds(self) -> float:
        return float(self._seconds_before[-1])

    @cached_property
    def _seconds_before(self) -> Floats:
        return np.append(0.0, np.cumsum(self.ends - self.starts))


@dataclass(frozen=True)
class Regions(Intervals):
    """A rank's outermost parallel regions, with the site of each and its most threads at once."""

    sites: NDArray[np.int32]
    threads: NDArray[np.int64]

    @classmethod
    def of(cls, table: Table) -> "Regions":
        """Merge the rank's rows of `parallel_regions` that overlap. `table` may have no columns."""
        if not table:
            return cls(np.empty(0), np.empty(0), np.empty(0, np.int32), np.empty(0, np.int64))
        starts, ends = table["start_seconds"], table["end_seconds"]
        reached = np.maximum.accumulate(ends)
        firsts = np.flatnonzero(np.append(True, starts[1:] >= reached[:-1]))
        added = table["threads"] - (table["level"] > 1)  # A nested team's first thread is not new.
        order = np.argsort(ends)
        gone = np.append(0, np.cumsum(added[order]))[np.searchsorted(ends[order], starts, "right")]
        at_once = np.maximum(np.cumsum(added) - gone, table["threads"])
        last_ends, threads = (np.maximum.reduceat(each, firsts) for each in (ends, at_once))
        return cls(starts[firsts], last_ends, table["site"][firsts], threads)


@dataclass(frozen=True)
class RankThreads:
    """What one rank's threads did, to be summed within the intervals `span`.

    `bursts` are the intervals in which thread 0 was outside MPI. `work` has the rank's rows of the
    table `thread_work`, and `samples` those of `code_samples` that are computation outside regions.
    Either may have no columns. `threads` is the rank's number of threads in the whole run.
    `is_estimate` says that some computed outside OpenMP, so the samples stand for the work there.

    The properties that are arrays have a value for each of the `regions`.
    """

    span: Intervals
    bursts: Intervals
    regions: Regions
    work: Table
    samples: Table
    threads: int
    is_estimate: bool

    def outside_mpi(self, starts: Floats, ends: Floats) -> Floats:
        """Return how many seconds of each interval thread 0 spent in the span, and outside MPI."""
        return self._bursts_in_span.overlap(*map(self.span.seconds_until, (starts, ends)))

    @cached_property
    def serial_seconds(self) -> Floats:
        """The time outside MPI and outside regions, before each region and after the last."""
        starts, ends = np.append(-np.inf, self.regions.ends), np.append(self.regions.starts, np.inf)
        return self.outside_mpi(starts, ends)

    @property
    def left_out_seconds(self) -> Floats:
        """The time of the threads that were not in the region's team."""
        return (self.threads - self.regions.threads) * self._region_seconds

    @property
    def imbalance_seconds(self) -> Floats:
        """The time by which the team's threads worked less than the busiest one."""
        total, longest = self._work_seconds
        in_mpi = np.maximum(longest - self._region_seconds, 0)  # Thread 0 could not work then.
        return np.maximum(self.regions.threads * longest - total - in_mpi, 0)

    @property
    def scheduling_seconds(self) -> Floats:
        """The team's time for as long as the region outlasted its busiest thread's work."""
        beyond = np.maximum(self._region_seconds - self._work_seconds[1], 0)
        return np.asarray(self.regions.threads * beyond, float)

    @cached_property
    def region_of_work(self) -> NDArray[np.intp]:
        """The index of the region in which each row of `work` lies."""
        starts = self.work["start_seconds"]
        return np.maximum(np.searchsorted(self.regions.starts, starts, "right") - 1, 0)

    @cached_property
    def samples_in_span(self) -> Table:
        is_inside = self.span.contain(self.samples.get("time_seconds", np.empty(0)))
        return {name: column[is_inside] for name, column in self.samples.items() if is_inside.any()}

    def totals(self) -> ThreadSeconds:
        serial = useful = float(self.serial_seconds.sum())
        if self.is_estimate:
            sampled = self.samples_in_span
            useful = float(sampled["seconds"].sum()) if sampled else 0
        return ThreadSeconds(
            threads=self.threads,
            outside_mpi=self._bursts_in_span.seconds,
            useful=useful + float(self._work_seconds[0].sum()),
            serial=(self.threads - 1) * serial + float(self.left_out_seconds.sum()),
            imbalance=float(self.imbalance_seconds.sum()),
            is_estimate=self.is_estimate,
        )

    @cached_property
    def _bursts_in_span(self) -> Intervals:
        """The bursts on a clock that runs only within the span."""
        return Intervals(*map(self.span.seconds_until, (self.bursts.starts, self.bursts.ends)))

    @cached_property
    def _region_seconds(self) -> Floats:
        return self.outside_mpi(self.regions.starts, self.regions.ends)

    @cached_property
    def _work_seconds(self) -> tuple[Floats, Floats]:
        """The work of all threads in each region, and that of its busiest thread."""
        total, longest = np.zeros((2, len(self.regions.starts)))
        if self.work:
            seconds = self.span.overlap(self.work["start_seconds"], self.work["end_seconds"])
            for rows in rows_by_thread(self.work):
                own = np.bincount(self.region_of_work[rows], seconds[rows], len(total))
                total, longest = total + own, np.maximum(longest, own)
        return total, longest


def rows_by_thread(table: Table) -> list[NDArray[np.intp]]:
    """Return the numbers of each thread's rows of a table, in order."""
    order = np.argsort(table["thread"], kind="stable")
    return np.split(order, np.flatnonzero(np.diff(table["thread"][order])) + 1)
