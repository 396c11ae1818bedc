"""Turning a run's time in MPI into losses, each with its place in the program and a description."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from solvemeter.analysis.traces.calls import Calls, Role
from solvemeter.analysis.traces.cores import ranks_per_cpu
from solvemeter.analysis.traces.loss import Loss
from solvemeter.analysis.traces.places import Place, hottest_line
from solvemeter.analysis.traces.span import TICK_SECONDS, runs_of
from solvemeter.analysis.traces.waits import Causes, Totals
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.interception.calls import PHASE_END
from solvemeter.harness.records.rank_lists import name_ranks
from solvemeter.harness.storage.hdf5 import Table, rows_of

#: The number of losses that are described for each cause, from the largest.
MAX_LOSSES = 10
_KINDS = "late_sender", "late_receiver", "imbalance"
_WAITS = "for the messages", "to hand over their messages", "for the last rank"
_SHARED_CORES = (
    "The ranks outnumbered the cores, so their transfers include waiting for one. The command "
    "predict time --own-cores estimates the time with a core for each rank."
)
# Code is named only if its excess of samples is more than this many standard deviations.
_SIGMAS = 2
# A sample costs about 10 µs, which is negligible in a longer burst than this.
_SHORT_BURST_SECONDS = 2e-3
# The ranks that are named have together caused this fraction of a loss.
_NAMED_FRACTION = 0.8
# If that takes more than this fraction of all ranks, none of them stands out.
_MOST_RANKS = 0.6


class MpiLosses:
    """The losses of a run that show as time in MPI, or as ranks that finish early.

    `samples` are the samples of the computation, or None.
    """

    def __init__(self, calls: Calls, totals: Totals, causes: Causes, samples: Table | None) -> None:
        self._calls, self._totals, self._causes = calls, totals, causes
        self._places = calls.all_places
        self._samples = samples and rows_of(samples, samples["thread"] == 0)
        self._ranks = len(calls.main_lanes)

    def __iter__(self) -> Iterator[Loss]:
        yield from self._of_computation()
        yield from self._of_calls()
        yield from self._of_stuck_calls()
        if not (self._causes.has_end or self._calls.span.goes_past_cut):
            yield from self._of_uneven_span()

    def _of_computation(self) -> Iterator[Loss]:
        """Yield a loss for each piece of computation that made other ranks wait."""
        calls, causes = self._calls, self._causes
        guilty_sites = calls.records["site"][causes.guilty]
        for site in _largest(causes.by_burst.sum(axis=1)):
            kind, is_example = int(causes.by_burst[site].argmax()), guilty_sites == site
            guilty, waiting = causes.guilty[is_example], causes.waiting[is_example]
            ranks = _most_common(calls.ranks[calls.lanes_of(guilty)])
            twins = np.where(causes.twins[is_example] < 0, waiting, causes.twins[is_example])
            place = self._hottest(self._excess(guilty, twins))
            where = f" in {place}," if place else ""
            text = f"{self._who_computes(ranks)} longer{where} before {self._name(site)}."
            waiting = waiting[calls.records["wait_kind"][waiting] == kind]
            for other in _most_common(calls.records["site"][waiting])[:1]:
                there = "there" if other == site else f"in {self._name(other)}"
                text += f" The others wait {there} {_WAITS[kind]}."
            yield Loss(
                kind=_KINDS[kind],
                description=text,
                seconds=float(causes.by_burst[site].sum()) / self._ranks,
                place=_more_exact(place, calls.places[site]),
                ranks=ranks,
            )

    def _of_calls(self) -> Iterator[Loss]:
        """Yield a loss for each call site's transfers or file I/O, with the waits they cause."""
        own, caused = self._totals.by_site["own"], self._causes.by_call.sum(axis=1)
        is_counted = self._totals.is_mpi & (own > TICK_SECONDS)  # MPI_Init lies before the span.
        seconds = (own + caused) * is_counted / self._ranks
        if ranks_per_cpu(self._calls.run) > 1:
            lost = float(seconds[~self._totals.is_file_io].sum())
            yield Loss(kind="shared_cores", description=_SHARED_CORES, seconds=lost)
            seconds *= self._totals.is_file_io
        for site in _largest(seconds):
            is_file_io = self._totals.is_file_io[site]
            doing = "accessing files" if is_file_io else "transferring data, or inside MPI itself,"
            further = " Other ranks wait for that." * bool(caused[site] > own[site] / 10)
            yield Loss(
                kind="file_io" if is_file_io else "transfer",
                description=f"The ranks spend time {doing} in {self._name(site)}.{further}",
                seconds=float(seconds[site]),
                place=self._calls.places[site],
            )

    def _of_stuck_calls(self) -> Iterator[Loss]:
        """Yield a loss for each call site in which ranks were when the job was terminated."""
        calls = self._calls
        seconds = self._totals.by_site["unfinished"] * self._totals.is_mpi / self._ranks
        if not seconds.any():
            return
        rows = np.flatnonzero(calls.records["role"] == Role.UNFINISHED)
        for site in _largest(seconds):
            lanes = calls.lanes_of(rows[calls.records["site"][rows] == site])
            ranks = tuple(np.unique(calls.ranks[lanes]).tolist())
            who = name_ranks(ranks).capitalize()
            yield Loss(
                kind="unfinished",
                description=f"{who} stayed in {self._name(site)} until the job was terminated.",
                seconds=float(seconds[site]),
                place=calls.places[site],
                ranks=ranks,
            )

    def _of_uneven_span(self) -> Iterator[Loss]:
        """Yield the loss from ranks that leave a phase early, since they have less to compute."""
        calls, spent = self._calls, list(self._calls.span.seconds_by_rank.values())
        work = self._totals.by_lane["work"][calls.main_lanes]
        lost = float(min(max(spent) - np.mean(spent), work.max() - work.mean()))
        if lost <= TICK_SECONDS:
            return
        busiest, place = int(calls.ranks[calls.main_lanes[work.argmax()]]), None
        if samples := self._samples:
            is_inside = calls.span.contains(samples["rank"], samples["time_seconds"])
            weights = np.where(samples["rank"] == busiest, 1, -1 / (self._ranks - 1)) * is_inside
            place = self._hottest(weights)
        where = f" in {place}" if place else ""
        text = f"Rank {busiest} computes longer{where}. The others move on earlier."
        place = place or Place()
        yield Loss(kind="imbalance", description=text, seconds=lost, place=place, ranks=(busiest,))

    def _who_computes(self, ranks: tuple[int, ...]) -> str:
        """Return the start of a sentence about the guilty ranks, as in "Rank 3 computes"."""
        if not ranks or len(ranks) > _MOST_RANKS * self._ranks:
            return "Now one rank and now another computes"
        return f"{name_ranks(ranks).capitalize()} compute{'s' * (len(ranks) == 1)}"

    def _name(self, site: int) -> str:
        name, place = self._calls.names[site], self._calls.places[site]
        if name.startswith("("):
            return "the end of a phase" if name == PHASE_END else "a change of state"
        return name if place == Place() else f"{name} at {place}"

    def _excess(self, guilty: NDArray[Any], twins: NDArray[Any]) -> Floats:
        """Return weights for the samples, whose sum is what some bursts did beyond their twins.

        Taking a sample lengthens a burst, and can make a short one guilty. So short bursts are
        replaced by all those of their site on their ranks.
        """
        calls, samples = self._calls, self._samples
        if not (samples and len(guilty)):
            return np.zeros(0)
        if np.median(calls.records["work"][guilty]) > _SHORT_BURST_SECONDS:
            return self._profile(guilty) - self._profile(twins)
        weights = np.zeros(len(samples["rank"]))
        for bursts, sign in (guilty, 1), (twins, -1):
            ranks = _most_common(calls.ranks[calls.lanes_of(bursts)])
            is_of_site = samples["call_site"] == _most_common(calls.records["site"][bursts])[0]
            weights += sign / len(ranks) * (is_of_site & np.isin(samples["rank"], ranks))
        return weights * calls.span.contains(samples["rank"], samples["time_seconds"])

    def _profile(self, bursts: NDArray[Any]) -> Floats:
        """Return for each sample how many of the given bursts it lies in."""
        assert self._samples
        counts, records = np.zeros(len(self._samples["rank"])), self._calls.records[bursts]
        ranks = self._calls.ranks[self._calls.lanes_of(bursts)]
        order = np.argsort(ranks, kind="stable")
        of_rank = {rank: records[order[rows]] for rank, rows in runs_of(ranks[order])}
        for rank, rows in runs_of(self._samples["rank"]):
            if (own := of_rank.get(rank)) is not None:
                times = self._samples["time_seconds"][rows]
                counts[rows] = np.searchsorted(np.sort(own["entered"] - own["work"]), times)
                counts[rows] -= np.searchsorted(np.sort(own["entered"]), times)
        return counts

    def _hottest(self, weights: Floats) -> Place | None:
        """Return the line with the most weighted time, in the function that has the most.

        Only the time counts that chance cannot explain, and the result is None if there is none.
        """
        if not self._samples or not len(weights):
            return None
        sites, seconds = self._samples["site"], weights * self._samples["seconds"]

        def is_in_best(names: list[str], is_candidate: NDArray[np.bool_]) -> NDArray[np.bool_]:
            groups = np.unique(names, return_inverse=True)[1]
            own, of_sample = seconds * is_candidate[sites], groups[sites]
            sure = np.bincount(of_sample, own) - _SIGMAS * np.sqrt(np.bincount(of_sample, own**2))
            return is_candidate & (groups == sure.argmax()) & (sure.max(initial=0) > 0)

        functions = [place.function or "" for place in self._places]
        is_chosen = is_in_best(functions, np.ones(len(functions), bool))
        if not is_chosen.any():
            return None
        is_on_line = is_in_best([f"{place.file}:{place.line}" for place in self._places], is_chosen)
        by_site = np.bincount(sites, seconds, len(self._places))
        sampled = np.flatnonzero((is_on_line if is_on_line.any() else is_chosen) * by_site)
        place = hottest_line({self._places[site]: by_site[site] for site in sampled})
        is_interpreter = place.is_of_system and "python" in (place.library or "")
        return None if is_interpreter or not place.library else place


def _more_exact(sampled: Place | None, of_call: Place) -> Place:
    """Return the place that samples gave, if it is the user's and as exact as the call's."""
    is_useful = sampled and not sampled.is_of_system and (sampled.line or not of_call.line)
    return sampled if sampled and is_useful else of_call


def _largest(seconds: Floats) -> list[int]:
    """Return the indices of the `MAX_LOSSES` largest values that are positive."""
    return [index for index in np.argsort(-seconds)[:MAX_LOSSES].tolist() if seconds[index] > 0]


def _most_common(values: NDArray[Any]) -> tuple[int, ...]:
    """Return the fewest values that make up most of an array, the commonest first."""
    distinct, counts = np.unique(values, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    needed = np.searchsorted(counts[order].cumsum(), _NAMED_FRACTION * len(values)) + 1
    return tuple(distinct[order[:needed]].tolist())
