"""From a process's logs to its rows of a run's file, and their totals."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.interception.calls import CALL_NAMES, PART_END, PHASE_END
from solvemeter.harness.interception.logs import ThreadLog
from solvemeter.harness.storage.hdf5 import Table, named_codes
from solvemeter.harness.storage.rows import NO_PART, RankPhaseRow, counter_column

#: Of phases, and of parts.
MOST_NAMES = 1000
_CUTS = [CALL_NAMES.index(name) for name in (PHASE_END, PART_END)]
# What stays below this share of a process's time moves no efficiency by more than a point.
_NEGLIGIBLE_SHARE = 0.01
_NAMED_RANKS = 4


class Mark(NamedTuple):
    """The bursts that begin from then on are of this phase."""

    time_ns: int
    phase: str
    repetition: int = 0


@dataclass(frozen=True)
class Labels:
    """The names that bursts refer to. `|` joins those of several processes."""

    phases: tuple[str, ...] = ()
    parts: tuple[str, ...] = (NO_PART,)
    events: tuple[str, ...] = ()

    def __or__(self, other: "Labels") -> "Labels":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Labels(*(tuple(dict.fromkeys(ours + theirs)) for ours, theirs in pairs))

    def column_types(self) -> dict[str, np.dtype[Any]]:
        def codes(names: Sequence[str]) -> np.dtype[Any]:
            return named_codes(np.empty(0), names).dtype

        types: dict[str, Any] = {"rank": "i4", "thread": "i2", "repetition": "i2"}
        types["phase"] = codes(self.phases or [NO_PART])
        if self.parts[1:]:
            types |= {"step": "f8", "part": codes(self.parts)}
        types |= dict.fromkeys(("start_seconds", "end_seconds", "cpu_seconds"), "f8")
        types |= {"call": codes(CALL_NAMES), "calls": "i4"}
        types |= dict.fromkeys(("call_seconds", "call_bytes", *map(_column, self.events)), "f8")
        return {name: np.dtype(kind) for name, kind in types.items()}


@dataclass(frozen=True)
class Summary:
    """`gaps` say why a process's time outside MPI is not known. `remarks` only qualify it."""

    phases: list[RankPhaseRow]
    gaps: list[str]
    remarks: list[str]


@dataclass
class ProcessBursts:
    """`events` names the logs' counts in each repetition. None is one that was not counted."""

    logs: Sequence[ThreadLog] = ()
    marks: Sequence[Mark] = ()
    events: Sequence[Sequence[str | None]] = ()
    parts: Sequence[str] = (NO_PART,)
    gaps: Sequence[str] = ()

    def __len__(self) -> int:
        return sum(len(log.rows) for log in self.logs)

    def labels(self) -> Labels:
        phases = tuple(mark.phase for mark in self.marks)
        events = tuple(event for members in self.events for event in members if event)
        return Labels() | Labels(phases, tuple(self.parts), events)

    def tables(self, rank: int, origin_ns: int, labels: Labels) -> Iterator[Table]:
        """A block at a time, with the codes of `labels`."""
        repetitions = np.array([mark.repetition for mark in self.marks])
        phases = _codes([mark.phase for mark in self.marks], labels.phases)
        parts = _codes(self.parts, labels.parts)
        for thread, block, marks in self._blocks():
            table = {
                "rank": np.full(len(block), rank),
                "thread": np.full(len(block), thread),
                "repetition": repetitions[marks],
                "phase": phases[marks],
                "start_seconds": (block["start_ns"] - origin_ns) / 1e9,
                "end_seconds": (block["end_ns"] - origin_ns) / 1e9,
                "cpu_seconds": block["cpu_ns"] / 1e9,
                "call": block["call"],
                "calls": _calls(block),
                "call_seconds": _or_missing(block["call_ns"]) / 1e9,
                "call_bytes": _call_bytes(block),
            }
            if labels.parts[1:]:
                table |= {"step": _or_missing(block["step"]), "part": parts[block["part"]]}
            yield table | self._counters(block["counts"], table["repetition"])

    def summary(self, rank: int) -> Summary:
        """Times are those of the first thread; calls and bytes, those of all."""
        names = self.labels().phases
        phases = _codes([mark.phase for mark in self.marks], names)
        sums, other_threads_ns, polling_ns = np.zeros((5, len(names))), 0, 0
        for thread, block, marks in self._blocks():
            call_ns = np.maximum(block["call_ns"], 0)
            times_ns = np.array([block["end_ns"] - block["start_ns"], block["cpu_ns"], call_ns])
            size = np.nan_to_num(_call_bytes(block))
            terms = *times_ns * (thread == 0) / 1e9, _calls(block), size
            sums += [np.bincount(phases[marks], term, len(names)) for term in terms]
            other_threads_ns += call_ns.sum() if thread else 0
            polling_ns += call_ns[block["calls"] > 1].sum()
        rows = [
            RankPhaseRow(rank, phase, useful, cpu, mpi, int(calls), int(size))
            for phase, (useful, cpu, mpi, calls, size) in zip(names, sums.T, strict=True)
        ]
        negligible_ns = _NEGLIGIBLE_SHARE * sums[[0, 2]].sum() * 1e9
        gaps, remarks = list(self.gaps), []
        if any(log.head.is_cut_short for log in self.logs):
            gaps.append("the disk took no more bursts, so the later ones are missing")
        if other_threads_ns > negligible_ns:
            gaps.append("several threads spent time in MPI")
        if polling_ns > negligible_ns:
            remarks.append("polls less than 0.5 µs apart count as waiting, with any work between")
        if self.logs and self.logs[0].head.doubtful_ns > negligible_ns:
            remarks.append("a slow poll may have taken some of the time that counts as computation")
        return Summary(rows, gaps, remarks)

    def _blocks(self) -> Iterator[tuple[int, NDArray[Any], NDArray[np.intp]]]:
        """A thread's number, some of its rows, and the mark under which each began."""
        later_marks_ns = np.array([mark.time_ns for mark in self.marks[1:]], np.int64)
        for thread, log in enumerate(self.logs):
            for block in log.blocks():
                yield thread, block, np.searchsorted(later_marks_ns, block["start_ns"], "right")

    def _counters(self, counts: NDArray[np.int64], repetitions: NDArray[Any]) -> Table:
        columns: Table = defaultdict(lambda: np.full(len(counts), np.nan))
        for repetition in range(repetitions[0], repetitions[-1] + 1):
            rows = repetitions == repetition
            for place, event in enumerate(self.events[repetition]):
                if event:
                    columns[_column(event)][rows] = _or_missing(counts[rows, place])
        return columns


@dataclass
class Totals:
    """The summaries of a run's processes."""

    rank_phases: list[RankPhaseRow] = field(default_factory=list)
    _ranks_by_gap: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    _ranks_by_remark: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    def add(self, rank: int, summary: Summary) -> None:
        self.rank_phases += summary.phases
        for gap in summary.gaps:
            self._ranks_by_gap[gap].append(rank)
        for remark in summary.remarks:
            self._ranks_by_remark[remark].append(rank)

    def useful_seconds(self, ranks: int, phases: Collection[str] | None = None) -> list[float]:
        """The time outside MPI of each of the first ranks; or of none, if any is not known."""
        totals = [0.0] * ranks
        for row in self.rank_phases:
            if row.rank < ranks and (phases is None or row.phase in phases):
                totals[row.rank] += row.useful_seconds
        return [] if self._ranks_by_gap else totals

    def notes(self) -> Iterator[str]:
        for gap, ranks in self._ranks_by_gap.items():
            yield f"{name_ranks(ranks)}: {gap}; no efficiency is given"
        for remark, ranks in self._ranks_by_remark.items():
            yield f"{name_ranks(ranks)}: {remark}"


def name_ranks(ranks: Sequence[int]) -> str:
    """
    >>> name_ranks([3]), name_ranks(range(10))
    ('rank 3', 'ranks 0, 1, 2, 3 and 6 more')
    """
    more = f" and {len(ranks) - _NAMED_RANKS} more" if ranks[_NAMED_RANKS:] else ""
    return f"{'ranks' if ranks[1:] else 'rank'} {', '.join(map(str, ranks[:_NAMED_RANKS]))}{more}"


def _codes(names: Sequence[str], known: Sequence[str]) -> NDArray[np.intp]:
    codes = {name: code for code, name in enumerate(known)}
    return np.array([codes[name] for name in names], np.intp)


def _column(event: str) -> str:
    return f"counters/{counter_column(event)}"


def _calls(block: NDArray[Any]) -> NDArray[Any]:
    return np.where(block["call"] <= max(_CUTS), 0, block["calls"])


def _call_bytes(block: NDArray[Any]) -> NDArray[Any]:
    return np.where(block["pending_receives"] > 0, np.nan, _or_missing(block["call_bytes"]))


def _or_missing(values: NDArray[Any]) -> NDArray[Any]:
    return np.where(values < 0, np.nan, values)
