"""Writing the table of code samples from the ranks' logs. native/sampler.h describes those."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.assembly.libraries import Library
from solvemeter.harness.assembly.logs import ProcessLogs
from solvemeter.harness.assembly.sites import Sites
from solvemeter.harness.counters.perf import error_from_errno
from solvemeter.harness.interception.logs import ThreadLog
from solvemeter.harness.records.rank_lists import name_ranks
from solvemeter.harness.records.result import SiteRow
from solvemeter.harness.records.samples import IN_KERNEL, NO_SAMPLES_OF, NOT_SAMPLED
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.run_file import RunWriter

_FIELDS = [
    *(("time_ns", "i8"), ("offset", "i8"), ("elapsed_ns", "f4"), ("cpu_ns", "f4")),
    *(("thread_id", "i4"), ("library", "i4")),
]
# This value of `library` marks CPU time without samples, and this `thread_id` unknown threads.
_NOT_SAMPLED, _SHORT_LIVED = -1, 0
# For each library, its sampled addresses in order, and their rows of the table of sites.
_SitesByAddress = dict[Library, tuple[NDArray[np.int64], NDArray[np.int32]]]


def write_samples(
    writer: RunWriter,
    ranks: Mapping[int, ProcessLogs],
    sites: Sites,
    use: Callable[[int, list[Table]], None],
) -> list[str]:
    """Write a run's table of code samples, and return the notes on ranks whose samples are missing.

    The sampled places are added to `sites`. `use` is given each rank and its blocks of rows.
    """
    sampled: dict[int, _RankSamples] = {}
    ranks_by_note = defaultdict(list)
    for rank, logs in ranks.items():
        for period_ns, failure in logs.definitions("sampling"):
            log = logs.open("code samples", _FIELDS)[0].get(0)
            if log and not failure:
                sampled[rank] = _RankSamples(logs, log, period_ns, sites)
            if cause := _why_missing(log, failure):
                ranks_by_note[cause].append(rank)
    by_address = _name_addresses(list(sampled.values()), sites)
    for rank in ranks:
        tables = list(sampled[rank].tables(by_address)) if rank in sampled else []
        for table in tables:
            writer.append("code_samples", {"rank": np.full(len(table["site"]), rank, "i4")} | table)
        use(rank, tables)
    return [f"{NO_SAMPLES_OF} {name_ranks(own)}{cause}" for cause, own in ranks_by_note.items()]


def _why_missing(log: ThreadLog | None, failure: int) -> str:
    """Return the end of the note on a rank whose samples are missing, or "" if none are."""
    if failure:
        return f": perf: {error_from_errno(failure)}"
    if not log:
        return ": the samples in the spool are missing or damaged"
    return " after writing to the disk failed" if log.head.is_cut_short else ""


class _RankSamples:
    """The log of samples of one rank, which was asked for one in each `period_ns` of CPU time."""

    def __init__(self, logs: ProcessLogs, log: ThreadLog, period_ns: int, sites: Sites) -> None:
        self._process, self._log, self._period_ns, self._sites = logs.process, log, period_ns, sites
        self._libraries = sites.libraries_of(logs)
        # A thread that called MPI has the number of its bursts, and the others get the next ones.
        self._threads = {thread_id: number for number, thread_id in logs.definitions("thread")}
        self._next_thread = max(logs.bursts, default=0) + 1
        self._threads[_SHORT_LIVED] = -1

    def addresses(self) -> Iterator[tuple[Library, NDArray[np.int64], float]]:
        """Yield a library, some of its sampled addresses, and the time of those samples."""
        for block in self._log.blocks():
            for library, rows in self._by_library(block):
                yield library, block["offset"][rows], len(rows) * self._period_ns / 1e9

    def tables(self, by_address: _SitesByAddress) -> Iterator[Table]:
        """Yield the rank's rows of the table in blocks, without the column of the rank.

        perf drops a sample that falls in the kernel. So a row of the log that comes several periods
        of CPU time after the previous one is preceded by rows for the kernel, at even intervals.
        """
        for block in self._log.blocks():
            own_sites = np.zeros(len(block), np.int32)
            for library, rows in self._by_library(block):
                addresses, sites = by_address[library]
                own_sites[rows] = sites[np.searchsorted(addresses, block["offset"][rows])]
            periods = np.maximum(np.rint(block["cpu_ns"] / self._period_ns), 1).astype(np.intp)
            rows = np.repeat(np.arange(len(block)), periods)
            periods_early = np.cumsum(periods)[rows] - 1 - np.arange(len(rows))
            early_ns = (periods_early * (block["elapsed_ns"] / periods)[rows]).astype(np.int64)
            sites, is_unsampled = own_sites[rows], block["library"][rows] == _NOT_SAMPLED
            marked = {NOT_SAMPLED: is_unsampled, IN_KERNEL: (periods_early > 0) & ~is_unsampled}
            for name, is_marked in marked.items():
                if is_marked.any():
                    sites[is_marked] = self._sites.row_of(SiteRow(name))
            yield {
                "thread": self._numbers(block["thread_id"])[rows],
                "time_seconds": self._process.seconds(block["time_ns"][rows] - early_ns),
                "seconds": (block["cpu_ns"] / periods / 1e9)[rows],
                "site": sites,
            }

    def _by_library(self, block: NDArray[Any]) -> Iterator[tuple[Library, NDArray[np.intp]]]:
        for number in np.unique(block["library"]).tolist():
            if number in self._libraries:
                yield self._libraries[number], np.flatnonzero(block["library"] == number)

    def _numbers(self, thread_ids: NDArray[np.int32]) -> NDArray[np.int32]:
        distinct, places = np.unique(thread_ids, return_inverse=True)
        for thread_id in distinct.tolist():
            if thread_id not in self._threads:
                self._threads[thread_id] = self._next_thread
                self._next_thread += 1
        return np.array([self._threads[each] for each in distinct.tolist()], np.int32)[places]


def _name_addresses(ranks: list[_RankSamples], sites: Sites) -> _SitesByAddress:
    """Add the sites of all ranks' sampled addresses, so that each library is read only once."""
    sampled: dict[Library, set[int]] = defaultdict(set)
    seconds = defaultdict[Library, float](float)
    for library, addresses, own_seconds in (each for rank in ranks for each in rank.addresses()):
        sampled[library].update(np.unique(addresses).tolist())
        seconds[library] += own_seconds
    by_address = {}
    for library, distinct in sampled.items():
        in_order = sorted(distinct)
        found = library.sampled_sites(in_order, seconds[library])
        rows = [sites.row_of(site, library) for site in found]
        by_address[library] = np.array(in_order, np.int64), np.array(rows, np.int32)
    return by_address
