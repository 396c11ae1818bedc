"""The efficiencies of a trace's threads within a span, and the places where they lost time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from solvemeter.analysis.traces.loss import Loss
from solvemeter.analysis.traces.places import Place, hottest_line, read_places, short_name
from solvemeter.analysis.traces.span import Span, runs_of
from solvemeter.harness.efficiency import hybrid_efficiencies
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.other_threads import (
    THREADS_TOO_BRIEF,
    are_accompanied,
    computation_outside,
    kinds_of,
)
from solvemeter.harness.records.result import THREADS_LOST, THREADS_NOT_IMPORTED, RankRow, SiteRow
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.run_file import read_in_blocks, read_run
from solvemeter.harness.thread_times import Intervals, RankThreads, Regions

# The descriptions of the losses, with a field for the place, and the kind of each.
_SERIAL = "The other threads were idle while one computed, by an estimate from samples."
_BEFORE = "The other threads were idle in the serial section before the parallel region in {}."
_AFTER = "The other threads were idle in the serial section after the parallel region in {}."
_SMALL_TEAM = "Some threads were left out of the team of the parallel region in {}."
_IMBALANCE = "The threads had unequal work in the parallel region in {}."
_LOCK = "Threads waited for a lock, or for a critical or ordered section, in {}."
_SCHEDULING = "Threads were started or waited for each other in the parallel region in {}."
_KINDS = dict.fromkeys((_SERIAL, _BEFORE, _AFTER), "serial_section")
_KINDS |= {_SMALL_TEAM: "small_team", _IMBALANCE: "thread_imbalance", _LOCK: "lock_wait"}
_KINDS |= {_SCHEDULING: "thread_scheduling"}
_NAMED_RANKS = 4
# Samples say little about a serial section in which thread 0 had a core for less of the time.
_LEAST_SAMPLED_FRACTION = 0.1
_TABLES = "parallel_regions", "thread_work", "code_samples"
_BURST_COLUMNS = "rank", "thread", "start_seconds", "end_seconds"

# Code with a smaller share of a serial section is not named, unless it is the user's hottest.
_LEAST_NAMED_FRACTION = 0.2


class _Charge(NamedTuple):
    """A loss's description, some sites, and the threads' time that was lost at each of them.

    For serial sections, `sampled` may have the site of the code that ran in each piece of time.
    """

    description: str
    sites: NDArray[np.int32]
    seconds: Floats
    sampled: NDArray[np.int32] | None = None


def thread_efficiencies(path: Path, span: Span) -> dict[str, float | int | None]:
    """Return `threads`, `parallel_efficiency` and OpenMP's factors within a span of a run.

    The keys are those of the run's result. A rank has the threads that it had in the whole run, so
    a serial phase has a low efficiency. If threads computed outside OpenMP, `threads_estimated` is
    true and there are no factors. The result is empty for a run without threads. If their
    record is incomplete, it has only None for `parallel_efficiency`.
    """
    if _is_incomplete(path):
        return {"parallel_efficiency": None}
    ranks = [threads.totals() for _, threads in _ranks_in(path, span)]
    if not ranks:
        return {}
    most, is_estimate = max(rank.threads for rank in ranks), any(r.is_estimate for r in ranks)
    counts = {"threads": most, "threads_estimated": is_estimate}
    return {**counts, **hybrid_efficiencies(ranks, span.seconds)}


def thread_losses(path: Path, span: Span) -> list[Loss]:
    """Return the time that a run's threads lost within a span, by kind and place, longest first.

    The kinds are "serial_section", "small_team", "thread_imbalance", "lock_wait" and
    "thread_scheduling". A serial section is all that runs before the regions of one site. It is
    placed at the hottest line of the user's hottest function in it, or else at the region.
    """
    if _is_incomplete(path):
        return []
    places = read_places(path) or [Place()]
    lost = defaultdict[tuple[str, Place], Counter[int]](Counter)
    by_site = defaultdict[tuple[str, Place], Counter[int]](Counter)
    profiles = defaultdict[tuple[str, Place], Counter[Place]](Counter)
    all_threads = 0
    for rank, threads in _ranks_in(path, span):
        all_threads += threads.threads
        for description, sites, seconds, sampled in _charges(threads):
            sums = np.bincount(sites, seconds)
            for site in np.flatnonzero(sums > 0).tolist():
                key = description, replace(places[site], offset=None)
                lost[key][rank] += sums[site]
                by_site[key][site] += sums[site]
                if sampled is not None:
                    own = np.bincount(sampled[sites == site], seconds[sites == site])
                    for code in np.flatnonzero(own).tolist():
                        profiles[key][places[code]] += own[code]
    losses = []
    for key, by_rank in lost.items():
        region = places[max(by_site[key], key=lambda s: (bool(places[s].line), by_site[key][s]))]
        place, contents = _contents_of_section(profiles[key])
        loss = Loss(
            kind=_KINDS[key[0]],
            description=key[0].format(region) + contents,
            seconds=float(by_rank.total()) / all_threads,
            place=place or region,
            ranks=tuple(rank for rank, _ in by_rank.most_common(_NAMED_RANKS)),
        )
        losses.append(loss)
    return sorted(losses, key=lambda loss: -loss.seconds)


def _contents_of_section(profile: Counter[Place]) -> tuple[Place | None, str]:
    """Return the user's hottest place in a serial section, and a sentence on where its time went.

    `profile` has the section's time by sampled place. The sentence starts with a space, or is "".
    """
    of_user, of_system = Counter[str | None](), Counter[str | None]()
    for place, seconds in profile.items():
        (of_system if place.is_of_system else of_user)[place.function] += seconds
    least, named, shares = _LEAST_NAMED_FRACTION * profile.total(), list[Place](), []
    for function, seconds in of_user.most_common():
        if named and seconds < least:
            break
        own = {p: s for p, s in profile.items() if p.function == function and not p.is_of_system}
        named.append(hottest_line(own))
        shares.append(f"{seconds / profile.total():.0%} in {named[-1]}")
    if of_system.total() > least:
        share = f"{of_system.total() / profile.total():.0%} in the system's code"
        function = of_system.most_common(1)[0][0]
        shares.append(share + f", such as {short_name(function or '')}" * bool(function))
    sentence = f" The samples show {' and '.join(shares)}." * bool(shares)
    return next(iter(named), None), sentence


def _is_incomplete(path: Path) -> bool:
    endings = THREADS_LOST, THREADS_TOO_BRIEF, THREADS_NOT_IMPORTED
    return any(note.endswith(endings) for note in read_run(path).result.notes)


def _charges(threads: RankThreads) -> Iterator[_Charge]:
    """Yield the time that one rank's threads lost, by description and site."""
    if threads.threads > 1:
        yield from _serial_charges(threads)
    if not threads.work:
        return
    work, sites = threads.work, threads.regions.sites
    starts = work["end_seconds"]
    locks = threads.span.overlap(starts, starts + work["lock_seconds"])
    in_region = np.bincount(threads.region_of_work, locks, len(sites))
    # Threads that get a lock early wait for the others at the next barrier, for up to as long as
    # those wait for the lock. That is charged to the lock too.
    scheduling = threads.scheduling_seconds
    of_locks = np.clip(scheduling, in_region, 2 * in_region)
    factors = np.divide(of_locks, in_region, np.ones(len(sites)), where=in_region > 0)
    yield _Charge(_LOCK, work["lock_site"], locks * factors[threads.region_of_work])
    yield _Charge(_SCHEDULING, sites, np.maximum(scheduling - of_locks, 0))
    # Waits for locks that did not lengthen the region made its threads' work unequal.
    imbalance = threads.imbalance_seconds - np.maximum(of_locks - scheduling, 0)
    yield _Charge(_IMBALANCE, sites, np.maximum(imbalance, 0))
    yield _Charge(_SMALL_TEAM, sites, threads.left_out_seconds)


def _serial_charges(threads: RankThreads) -> Iterator[_Charge]:
    """Yield the time that a rank's threads lost outside parallel regions."""
    regions, samples, idle_threads = threads.regions, threads.samples_in_span, threads.threads - 1
    # The sections before regions of one site are taken together, since each may be too short to
    # have a sample. The section after the last region comes last.
    sites, groups = np.unique(regions.sites, return_inverse=True)
    groups = np.append(groups, len(sites))
    seconds = np.bincount(groups, threads.serial_seconds).astype(float)
    if samples:
        times, is_alone = samples["time_seconds"], samples["thread"] == 0
        if threads.is_estimate:
            is_alone &= ~are_accompanied(samples, ~is_alone, threads.threads)
        code, weights = samples["site"][is_alone], samples["seconds"][is_alone]
        if threads.is_estimate or not len(sites):
            scale = 1 if threads.is_estimate else seconds.sum() / (weights.sum() or np.inf)
            yield _Charge(_SERIAL, np.zeros_like(code), idle_threads * scale * weights, code)
            return
        of_sample = groups[np.searchsorted(regions.starts, times[is_alone])]
        sampled = np.bincount(of_sample, weights, len(seconds))
        is_sampled = sampled > _LEAST_SAMPLED_FRACTION * seconds
        factors = np.divide(seconds, sampled, np.zeros(len(seconds)), where=is_sampled)
        weights = idle_threads * weights * factors[of_sample]
        region, is_last = np.append(sites, regions.sites[-1])[of_sample], of_sample == len(sites)
        for description, rows in (_BEFORE, ~is_last), (_AFTER, is_last):
            yield _Charge(description, region[rows], weights[rows], code[rows])
        seconds = np.where(is_sampled, 0, seconds)
    if len(sites):
        yield _Charge(_BEFORE, sites, idle_threads * seconds[:-1])
        yield _Charge(_AFTER, regions.sites[-1:], idle_threads * seconds[-1:])


def _ranks_in(path: Path, span: Span) -> Iterator[tuple[int, RankThreads]]:
    """Yield each rank of a span with what its threads did, unless the run has no threads."""
    run = read_run(path, ["ranks", "sites"])
    rows = sorted(run.rows(RankRow), key=lambda row: row.rank)
    if not any((row.threads or 1) > 1 for row in rows):
        return
    kinds = kinds_of(run.rows(SiteRow))
    readers = [_ByRank(read_in_blocks(path, name)) for name in _TABLES]
    readers.append(_ByRank(read_in_blocks(path, "bursts", _BURST_COLUMNS)))
    for row in (row for row in rows if row.rank in span.edges):
        all_regions, work, samples, bursts = (reader.take(row.rank) for reader in readers)
        regions, edges, is_first = (
            Regions.of(all_regions),
            span.edges[row.rank],
            bursts["thread"] == 0,
        )
        outside_mpi = Intervals(bursts["start_seconds"][is_first], bursts["end_seconds"][is_first])
        samples = computation_outside(regions, outside_mpi, samples, kinds)
        count = int(row.threads or 1), bool(row.threads_estimated)
        covered = Intervals(edges[::2], edges[1::2])
        yield row.rank, RankThreads(covered, outside_mpi, regions, work, samples, *count)


class _ByRank:
    """A reader of a table that is stored rank by rank. Ranks must be taken in order."""

    def __init__(self, blocks: Iterable[Table]) -> None:
        self._pieces = (
            (rank, {name: column[rows] for name, column in block.items()})
            for block in blocks
            for rank, rows in runs_of(block["rank"])
        )
        self._next = next(self._pieces, None)

    def take(self, rank: int) -> Table:
        """Return a rank's rows. The table has no columns if there are none."""
        own = []
        while self._next and self._next[0] <= rank:
            own += [self._next[1]] * (self._next[0] == rank)
            self._next = next(self._pieces, None)
        return {name: np.concatenate([piece[name] for piece in own]) for name in [*own, {}][0]}
