"""Counting the threads of a trace's ranks, and computing the efficiencies that cover them all."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.assembly.bursts import name_ranks
from solvemeter.harness.assembly.logs import ProcessLogs
from solvemeter.harness.assembly.thread_work import OpenMpLogs
from solvemeter.harness.efficiency import ThreadSeconds, hybrid_efficiencies
from solvemeter.harness.spool import events
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.run_file import RunWriter
from solvemeter.harness.thread_times import Intervals, RankThreads, Regions, count_other_threads

_ESTIMATED = (
    "threads computed outside OpenMP, so their number and the parallel efficiency are estimates "
    "from samples of CPU time"
)
_LOST = "the record of the OpenMP threads is incomplete, so no parallel efficiency is given"


class Threads:
    """The threads of a trace's ranks. For any other kind of run, no rank is added."""

    def __init__(self) -> None:
        self._ranks: dict[int, ThreadSeconds] = {}
        self._ranks_by_note: dict[str, list[int]] = defaultdict(list)

    def add(
        self,
        writer: RunWriter,
        rank: int,
        logs: ProcessLogs,
        sites: NDArray[np.int32],
        samples: Table,
    ) -> None:
        """Write a rank's rows of `parallel_regions` and `thread_work`, and sum its threads' time.

        `sites` has the row of the table of sites for each of the process's site numbers. `samples`
        has the rank's rows of `code_samples` that are computation, or no columns.
        """
        process, openmp = logs.process, OpenMpLogs(logs)
        if not (started := process.last(events.Started)) or 0 not in logs.bursts:
            return
        bursts = _bursts_of(logs)
        last_ns = (
            process.left.time_ns if process.left else max(process.clocked()[-1][0], openmp.last_ns)
        )
        start, end = process.seconds(started.time_ns), process.seconds(last_ns)
        if not process.left and len(bursts.ends):
            end = max(end, bursts.ends[-1])
        regions: Table = {}
        work: Table = {}
        if openmp:
            calls = bursts.ends, np.append(bursts.starts[1:], _last_return(logs))
            regions, work = openmp.tables(rank, sites, calls, end)
            writer.append("parallel_regions", regions)
            writer.append("thread_work", work)
        outermost = Regions.of(regions)
        others = count_other_threads(samples, outermost, end - start)
        count = max(int(outermost.threads.max(initial=1)), others)
        span = Intervals(np.array([start]), np.array([end]))
        is_estimate = bool(others) and count > 1
        threads = RankThreads(span, bursts, outermost, work, samples, count, is_estimate)
        self._ranks[rank] = threads.totals()
        for note, applies in {_ESTIMATED: is_estimate, _LOST: not openmp.is_whole}.items():
            if applies:
                self._ranks_by_note[note].append(rank)

    def count_of(self, *ranks: int) -> dict[str, Any]:
        """Return the fields `threads` and `threads_estimated` for some ranks, if they are known."""
        known = [self._ranks[rank] for rank in ranks if rank in self._ranks]
        if not known:
            return {}
        most, is_estimate = max(r.threads for r in known), any(r.is_estimate for r in known)
        return {"threads": most, "threads_estimated": is_estimate}

    def efficiencies(self, seconds: float) -> dict[str, Any]:
        """Return the result's fields that the threads change, given the run's elapsed time."""
        if _LOST in self._ranks_by_note:
            return {"parallel_efficiency": None}
        ranks = list(self._ranks.values())
        return hybrid_efficiencies(ranks, seconds) if any(r.threads > 1 for r in ranks) else {}

    def notes(self) -> Iterator[str]:
        return (f"{name_ranks(ranks)}: {note}" for note, ranks in self._ranks_by_note.items())


def _bursts_of(logs: ProcessLogs) -> Intervals:
    """Return the intervals in which a process's thread 0 was outside MPI."""
    blocks = [np.stack([b["start_ns"], b["end_ns"]]) for b in logs.bursts[0].blocks()]
    return Intervals(*logs.process.seconds(np.hstack([np.empty((2, 0), np.int64), *blocks])))


def _last_return(logs: ProcessLogs) -> float:
    """Return when the last MPI call of thread 0 returned. That is infinity if it never did."""
    log = logs.bursts[0]
    last = log.row(log.rows[-1]) if log.rows else None
    if last is None or last["call_ns"] < 0:
        return np.inf
    return logs.process.seconds(int(last["end_ns"] + last["call_ns"]))
