"""Writing the tables of OpenMP's parallel regions, and of the threads' work in them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.assembly.logs import ProcessLogs
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.interception.logs import Fields
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.thread_times import Intervals

# The rows of the logs, as native/teams.c declares them.
_TIMES = ("start_ns", "i8"), ("end_ns", "i8")
_WORK = *_TIMES, ("lock_ns", "i8"), ("site", "i4"), ("lock_site", "i4")
_REGION = *_TIMES, ("site", "i4"), ("threads", "i2"), ("level", "i2")


class OpenMpLogs:
    """One process's logs of parallel regions and of work, up to its call of MPI_Finalize.

    `is_whole` is false if a log is missing, damaged or cut short, or if the process could not
    record some of its threads.
    """

    def __init__(self, logs: ProcessLogs) -> None:
        self._logs, self.is_whole = logs, not logs.definitions("lost threads")
        self._regions = self._read("parallel regions", _REGION)
        self._work = self._read("thread work", _WORK)

    def __bool__(self) -> bool:
        return bool(self._regions and self._work)

    @property
    def last_ns(self) -> int:
        """The last reading of the clock in the logs of work, or 0 if there is none."""
        times = (rows[name][-1] for rows in self._work.values() for name, _ in _TIMES)
        return int(max(times, default=0))

    def tables(
        self, rank: int, sites: NDArray[np.int32], calls: Intervals, end_seconds: float
    ) -> tuple[Table, Table]:
        """Return the process's rows of the tables `parallel_regions` and `thread_work`.

        `calls` are thread 0's MPI calls, which are not work. Whatever
        was in progress when the record ended lasts until `end_seconds`.
        """
        rows = np.concatenate(list(self._regions.values()))
        rows = rows[np.argsort(rows["start_ns"], kind="stable")]
        regions = self._intervals(rank, rows, end_seconds)
        regions |= {"threads": rows["threads"].astype("i4"), "level": rows["level"]}
        regions["site"] = sites.take(rows["site"], mode="clip")
        pieces = []
        for thread, rows in sorted(self._work.items()):
            work = self._intervals(rank, rows, end_seconds)
            work |= {"thread": np.full(len(rows), thread, "i2")}
            work |= {name: sites.take(rows[name], mode="clip") for name in ("site", "lock_site")}
            work["lock_seconds"] = rows["lock_ns"] / 1e9
            pieces.append(work if thread else _without(work, calls.starts, calls.ends))
        return regions, {name: np.concatenate([each[name] for each in pieces]) for name in work}

    def _read(self, content: str, fields: Fields) -> dict[int, NDArray[Any]]:
        logs, is_whole = self._logs.open(content, fields)
        self.is_whole &= is_whole and not any(log.head.is_cut_short for log in logs.values())
        left = self._logs.process.left
        last_ns = left.time_ns if left else math.inf
        rows = {number: log.read_all() for number, log in logs.items()}
        rows = {number: own[own["start_ns"] < last_ns] for number, own in rows.items()}
        return {number: own for number, own in rows.items() if len(own)}

    def _intervals(self, rank: int, rows: NDArray[Any], end_seconds: float) -> Table:
        starts, ends = (self._logs.process.seconds(rows[name]) for name in ("start_ns", "end_ns"))
        return {
            "rank": np.full(len(rows), rank, "i4"),
            "start_seconds": starts,
            "end_seconds": np.where(rows["end_ns"] < 0, np.maximum(starts, end_seconds), ends),
        }


def _without(work: Table, starts: Floats, ends: Floats) -> Table:
    """Cut some intervals, which are in order, out of one thread's intervals of work."""
    firsts = np.searchsorted(ends, work["start_seconds"], "right")
    cuts = np.maximum(np.searchsorted(starts, work["end_seconds"]) - firsts, 0)
    if not cuts.any():
        return work
    rows = np.repeat(np.arange(len(cuts)), cuts + 1)
    places = np.arange(len(rows)) - (np.cumsum(cuts + 1) - cuts - 1)[rows]
    following, is_last = firsts[rows] + places, places == cuts[rows]
    pieces = {name: column[rows] for name, column in work.items()}
    pieces["start_seconds"][places > 0] = ends[following[places > 0] - 1]
    pieces["end_seconds"][~is_last] = starts[following[~is_last]]
    pieces["lock_seconds"] *= is_last
    pieces["start_seconds"] = np.minimum(pieces["start_seconds"], pieces["end_seconds"])
    return pieces
