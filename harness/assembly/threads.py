"""Counting the threads of a trace's ranks, and computing the efficiencies that cover them all."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.assembly.logs import ProcessLogs
from solvemeter.harness.assembly.sites import Sites
from solvemeter.harness.assembly.thread_work import OpenMpLogs
from solvemeter.harness.efficiency import ThreadSeconds, hybrid_efficiencies
from solvemeter.harness.other_threads import (
    THREADS_TOO_BRIEF,
    are_too_brief,
    computation_outside,
    count_other_threads,
    kinds_of,
    may_have_other_threads,
)
from solvemeter.harness.records.rank_lists import name_ranks
from solvemeter.harness.records.result import THREADS_LOST
from solvemeter.harness.spool import events
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.run_file import RunWriter
from solvemeter.harness.thread_times import Intervals, RankThreads, Regions

_ESTIMATED = (
    "threads computed outside OpenMP, so their number and the parallel efficiency are estimates "
    "from samples of CPU time"
)
_UNCOUNTED = (
    "several threads used CPU time outside OpenMP; without samples of their code they cannot be "
    "counted, so the efficiencies leave them out"
)
# A process has such threads if they used this share of a core, beyond the CPU time for which a
# BLAS's idle pool may spin.
_BUSY_FRACTION, _SPINNING_SECONDS = 0.05, 0.3


class Threads:
    """The threads of a trace's ranks. For any other kind of run, no rank is added."""

    def __init__(self) -> None:
        self._ranks: dict[int, ThreadSeconds] = {}
        self._ranks_by_note: dict[str, list[int]] = defaultdict(list)
        self._kinds = kinds_of([])

    def add(
        self,
        writer: RunWriter,
        ranks: Mapping[int, ProcessLogs],
        sites: Sites,
        rank: int,
        blocks: Sequence[Table],
    ) -> None:
        """Write a rank's rows of `parallel_regions` and `thread_work`, and sum its threads' time.

        `blocks` has the rank's rows of `code_samples`, and is empty if it was not sampled.
        """
        logs, openmp = ranks[rank], OpenMpLogs(ranks[rank])
        started = logs.process.last(events.Started)
        if not (started and 0 in logs.bursts and logs.bursts[0].rows):
            return
        if not (openmp or may_have_other_threads(blocks, _lifetime_seconds(logs, started))):
            self._add_single(logs, rank, started, is_sampled=bool(blocks))
            return
        bursts, calls = _bursts_and_calls(logs)
        start, end = logs.process.seconds(started.time_ns), _end_of(logs, openmp, bursts)
        all_regions: Table = {}
        work: Table = {}
        if openmp:
            all_regions, work = openmp.tables(rank, sites.rows_of(logs), calls, end)
            writer.append("parallel_regions", all_regions)
            writer.append("thread_work", work)
        regions, samples = Regions.of(all_regions), {}
        if any(block["thread"].any() for block in blocks):
            samples = {name: np.concatenate([each[name] for each in blocks]) for name in blocks[0]}
            samples = computation_outside(regions, bursts, samples, self._kinds_of(sites))
        others = count_other_threads(samples, end - start)
        count = max(int(regions.threads.max(initial=1)), others)
        span, is_estimate = Intervals(np.array([start]), np.array([end])), others > 0 and count > 1
        threads = RankThreads(span, bursts, regions, work, samples, count, is_estimate)
        self._ranks[rank] = threads.totals()
        is_too_brief = others > 0 and are_too_brief(samples)
        notes = {_ESTIMATED: is_estimate and not is_too_brief, THREADS_TOO_BRIEF: is_too_brief}
        notes[THREADS_LOST] = not openmp.is_whole
        for note in filter(notes.get, notes):
            self._ranks_by_note[note].append(rank)

    def _add_single(
        self, logs: ProcessLogs, rank: int, started: events.Started, is_sampled: bool
    ) -> None:
        """Add a rank of which only thread 0 is known to compute. Its bursts are not kept."""
        useful_ns = cpu_ns = 0
        for block in logs.bursts[0].blocks():
            useful_ns += (block["end_ns"] - block["start_ns"]).sum()
            cpu_ns += block["cpu_ns"].sum()
        self._ranks[rank] = ThreadSeconds(1, useful_ns / 1e9, useful_ns / 1e9)
        if not is_sampled and _has_busy_threads(logs, started, (useful_ns - cpu_ns) / 1e9):
            self._ranks_by_note[_UNCOUNTED].append(rank)

    def count_of(self, *ranks: int) -> dict[str, Any]:
        """Return the fields `threads` and `threads_estimated` for some ranks, if they are known."""
        known = [self._ranks[rank] for rank in ranks if rank in self._ranks]
        uncounted = (self._ranks_by_note.get(note, ()) for note in (_UNCOUNTED, THREADS_TOO_BRIEF))
        if not known or not all(map(set(ranks).isdisjoint, uncounted)):
            return {}
        most, is_estimate = max(r.threads for r in known), any(r.is_estimate for r in known)
        return {"threads": most, "threads_estimated": is_estimate}

    def efficiencies(self, seconds: float) -> dict[str, Any]:
        """Return the result's fields that the threads change, given the run's elapsed time."""
        if self._ranks_by_note.keys() & {THREADS_LOST, THREADS_TOO_BRIEF}:
            return {"parallel_efficiency": None}
        ranks = list(self._ranks.values())
        return hybrid_efficiencies(ranks, seconds) if any(r.threads > 1 for r in ranks) else {}

    def notes(self) -> Iterator[str]:
        return (f"{name_ranks(ranks)}: {note}" for note, ranks in self._ranks_by_note.items())

    def _kinds_of(self, sites: Sites) -> NDArray[np.int8]:
        """Return the kind of each site. The table of sites grows from one rank to the next."""
        self._kinds = np.append(self._kinds, kinds_of(sites.rows[len(self._kinds) :]))
        return self._kinds


def _bursts_and_calls(logs: ProcessLogs) -> tuple[Intervals, Intervals]:
    """Return the intervals in which a process's thread 0 was outside MPI, and those in MPI."""
    log, process = logs.bursts[0], logs.process
    times_ns = np.hstack([np.stack([block["start_ns"], block["end_ns"]]) for block in log.blocks()])
    starts, ends = process.seconds(times_ns)
    last = log.row(log.rows[-1])
    has_returned = last["call_ns"] >= 0
    returned = process.seconds(int(last["end_ns"] + last["call_ns"])) if has_returned else np.inf
    return Intervals(starts, ends), Intervals(ends, np.append(starts[1:], returned))


def _end_of(logs: ProcessLogs, openmp: OpenMpLogs, bursts: Intervals) -> float:
    """Return when a process called MPI_Finalize, or else the last time that it was seen alive."""
    process = logs.process
    if process.left:
        return process.seconds(process.left.time_ns)
    return max(
        process.seconds(max(process.clocked()[-1][0], openmp.last_ns)), float(bursts.ends[-1])
    )


def _lifetime_seconds(logs: ProcessLogs, started: events.Started) -> float:
    """Return the time from a process's start of MPI to its last reading of its clocks."""
    return (logs.process.clocked()[-1][0] - started.time_ns) / 1e9


def _has_busy_threads(logs: ProcessLogs, started: events.Started, off_core_seconds: float) -> bool:
    """Return whether a process's other threads used more CPU time than an idle pool could.

    `off_core_seconds` is the time for which thread 0 had no core during its bursts.
    """
    seconds, cpu_ns = _lifetime_seconds(logs, started), logs.process.clocked()[-1][1]
    of_others = (cpu_ns - started.cpu_ns) / 1e9 - (seconds - off_core_seconds)
    return bool(of_others > _BUSY_FRACTION * seconds + _SPINNING_SECONDS)
