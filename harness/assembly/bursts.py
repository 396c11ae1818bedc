"""From the processes' logs to the table of bursts, and to their totals by rank and phase."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.assembly.history import SHUTDOWN, History, Process
from solvemeter.harness.interception.calls import CALL_NAMES, ENDING_CALLS, PART_END, PHASE_END
from solvemeter.harness.interception.logs import ThreadLog
from solvemeter.harness.records.result import NO_PART, RankPhaseRow, counter_column
from solvemeter.harness.spool import events
from solvemeter.harness.spool.events import Mark
from solvemeter.harness.storage.hdf5 import Table, named_codes
from solvemeter.harness.storage.run_file import RunWriter

#: Of phases, and of parts.
MOST_NAMES = 1000
#: These stand for the phases and the parts that are past a limit.
FURTHER_PHASES, FURTHER_PARTS = "(further phases)", "(further parts)"
# HDF5 keeps the names of an enumeration within 64 kB.
_MOST_NAME_BYTES, _BYTES_BESIDE_NAME = 60_000, 10
_CUTS = [CALL_NAMES.index(name) for name in (PHASE_END, PART_END)]
_ENDINGS = [CALL_NAMES.index(name) for name in ENDING_CALLS]
# What stays below this share of a process's time moves no efficiency by more than a point.
_NEGLIGIBLE_SHARE = 0.01
_NAMED_RANKS = 4
_ROWS_PER_WRITE = 2**16


@dataclass(frozen=True)
class Labels:
    """The names that bursts refer to."""

    phases: list[str]
    parts: list[str]
    events: list[str]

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
    """The totals of one process's bursts in each phase.

    `gaps` say why a process's time outside MPI is not known. `remarks` only qualify it.
    """

    phases: list[RankPhaseRow]
    gaps: list[str]
    remarks: list[str]


@dataclass
class ProcessBursts:
    """The logs of one process's threads, with what is needed to label their bursts.

    `events` names the logs' counts in each repetition. None stands for an event that was not
    counted.
    """

    logs: Mapping[int, ThreadLog]
    marks: Sequence[Mark]
    events: Sequence[Sequence[str | None]]
    parts: Sequence[str]
    gaps: Sequence[str]

    def tables(self, rank: int, origin_ns: int, labels: Labels) -> Iterator[Table]:
        """Yield the bursts a block at a time, with the codes of `labels` for their names."""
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
                table |= {
                    "step": _or_missing(block["step"]),
                    "part": parts.take(block["part"], mode="clip"),
                }
            yield table | self._counters(block["counts"], table["repetition"])

    def summary(self, rank: int) -> Summary:
        """Sum by phase the first thread's times, and all threads' calls and bytes."""
        marked = list(dict.fromkeys(mark.phase for mark in self.marks))
        names = list(dict.fromkeys([*marked, SHUTDOWN]))
        phases = _codes([mark.phase for mark in self.marks], names)
        sums, other_threads_ns, polling_ns = np.zeros((5, len(names))), 0, 0
        for thread, block, marks in self._blocks():
            call_ns = np.maximum(block["call_ns"], 0)
            times_ns = np.array([block["end_ns"] - block["start_ns"], block["cpu_ns"], call_ns])
            size = np.nan_to_num(_call_bytes(block))
            terms = *times_ns * (thread == 0) / 1e9, _calls(block), size
            # MPI_Finalize ends the last burst of its phase, but is itself part of the shutdown.
            of_calls = phases[marks]
            of_calls[np.isin(block["call"], _ENDINGS)] = names.index(SHUTDOWN)
            bins = [phases[marks]] * 2 + [of_calls] * 3
            sums += [np.bincount(*pair, len(names)) for pair in zip(bins, terms, strict=True)]
            other_threads_ns += call_ns.sum() if thread else 0
            polling_ns += call_ns[block["calls"] > 1].sum()
        rows = [
            RankPhaseRow(rank, phase, useful, cpu, mpi, int(calls), int(size))
            for phase, (useful, cpu, mpi, calls, size) in zip(names, sums.T, strict=True)
            if phase in marked or calls
        ]
        negligible_ns = _NEGLIGIBLE_SHARE * sums[[0, 2]].sum() * 1e9
        gaps, remarks = list(self.gaps), []
        if any(log.head.is_cut_short for log in self.logs.values()):
            gaps.append("the disk took no more bursts, so the later ones are missing")
        if other_threads_ns > negligible_ns:
            gaps.append("several threads spent time in MPI")
        if polling_ns > negligible_ns:
            remarks.append("polls less than 0.5 µs apart count as waiting, with any work between")
        if 0 in self.logs and self.logs[0].head.doubtful_ns > negligible_ns:
            remarks.append("a slow poll may have taken some of the time that counts as computation")
        return Summary(rows, gaps, remarks)

    def _blocks(self) -> Iterator[tuple[int, NDArray[Any], NDArray[np.intp]]]:
        """Yield each block of rows with its thread's number, and the mark of each row's phase."""
        later_marks_ns = np.array([mark.time_ns for mark in self.marks[1:]], np.int64)
        for thread, log in self.logs.items():
            for block in log.blocks():
                yield thread, block, np.searchsorted(later_marks_ns, block["start_ns"], "right")

    def _counters(self, counts: NDArray[np.int64], repetitions: NDArray[Any]) -> Table:
        columns: Table = defaultdict(lambda: np.full(len(counts), np.nan))
        for repetition in range(repetitions[0], min(repetitions[-1] + 1, len(self.events))):
            rows = repetitions == repetition
            for place, event in enumerate(self.events[repetition]):
                if event:
                    columns[_column(event)][rows] = _or_missing(counts[rows, place])
        return columns


@dataclass
class Totals:
    """The summaries of a run's processes."""

    bursts: int = 0
    has_further_names: bool = False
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
        """Return the time outside MPI of each of the first `ranks`, or [] if any is not known."""
        totals = [0.0] * ranks
        for row in self.rank_phases:
            if row.rank < ranks and (phases is None or row.phase in phases):
                totals[row.rank] += row.useful_seconds
        return [] if self._ranks_by_gap else totals

    def notes(self) -> Iterator[str]:
        if self.has_further_names:
            yield (
                "there were too many phases or parts, or their names were too long; the bursts of "
                f"the later ones are labelled {FURTHER_PHASES} or {FURTHER_PARTS}"
            )
        for gap, ranks in self._ranks_by_gap.items():
            yield f"{name_ranks(ranks)}: {gap}; no efficiency is given"
        for remark, ranks in self._ranks_by_remark.items():
            yield f"{name_ranks(ranks)}: {remark}"


def limit_phases(processes: Collection[Process]) -> None:
    """Take the phases together that are past the most that a run can have."""
    names = list(dict.fromkeys(mark.phase for each in processes for mark in each.marks))
    if further := set(names[MOST_NAMES:]):
        for mark in (mark for each in processes for mark in each.marks if mark.phase in further):
            mark.phase = FURTHER_PHASES


def write_bursts(
    writer: RunWriter, history: History, ranks: Mapping[int, Process], end_seconds: float
) -> Totals:
    """Write the table of bursts, a block at a time, and return their totals."""
    asked, processes = history.last(events.EventsAsked), ranks.values()
    counted = (e for each in processes for names in each.columns(asked) for e in names if e)
    labels = Labels(
        _fitting((mark.phase for each in processes for mark in each.marks), FURTHER_PHASES),
        _fitting([NO_PART, *(part for each in processes for part in _parts(each))], FURTHER_PARTS),
        list(dict.fromkeys(counted)),
    )
    types, waiting = labels.column_types(), list[Table]()
    totals = Totals(0, FURTHER_PHASES in labels.phases or FURTHER_PARTS in labels.parts)
    written = 0

    def write_waiting() -> None:
        columns = {
            name: _joined([_values(table, name) for table in waiting], kind)
            for name, kind in types.items()
        }
        # After a failure the file is kept in memory, and only the totals are still wanted.
        if not writer.sink.failure:
            writer.tables["bursts"].append(columns)
        waiting.clear()

    for rank, process in ranks.items():
        with _opened(history, process, end_seconds) as bursts:
            totals.add(rank, bursts.summary(rank))
            for table in bursts.tables(rank, process.origin_ns, labels):
                waiting.append(table)
                totals.bursts += len(table["rank"])
                if totals.bursts - written >= _ROWS_PER_WRITE:
                    written = totals.bursts
                    write_waiting()
    write_waiting()
    return totals


@contextmanager
def _opened(history: History, process: Process, end_seconds: float) -> Iterator[ProcessBursts]:
    """Open a process's logs, and keep only the bursts that belong to the run."""
    spool, is_traced, marks = history.spool, history.kind == "traced", process.marks
    gaps, logs = [each.text for each in process.all(events.Gap)], {}
    if not process.left:
        cut = "ends before MPI_Finalize" if is_traced else "was cut off"
        gaps.append(f"the record {cut}, so it is partial")
    moves = {each.file: (each.into, each.offset) for each in history.all(events.HandedIn)}
    with ExitStack() as files:
        for opened in process.all(events.LogOpened) if marks else ():
            name, base = moves.get(opened.file, (opened.file, 0))
            try:
                file = files.enter_context(spool.open_bursts(name))
                logs[opened.thread] = ThreadLog(file, opened.offset, base)
            except OSError:
                gaps.append("its bursts did not reach the spool whole")
        end_ns = process.left.time_ns if process.left else process.origin_ns + end_seconds * 1e9
        for log in () if is_traced else logs.values():
            log.keep_between(marks[0].time_ns, int(end_ns))
            if not process.left:  # Its last changes of phase may not have been written.
                log.end_at_call(_CUTS[0], marks[-1].time_ns)
        columns = process.columns(history.last(events.EventsAsked))
        yield ProcessBursts(
            logs, marks, columns, [NO_PART, *_parts(process)], [*dict.fromkeys(gaps)]
        )


def _parts(process: Process) -> list[str]:
    return [each.name for each in process.all(events.PartNamed)]


def _fitting(names: Iterable[str], further: str) -> list[str]:
    """Return as many of the names as fit an enumeration, with `further` for the rest."""
    distinct = list(dict.fromkeys(names))
    sizes = accumulate(len(ascii(name)) + _BYTES_BESIDE_NAME for name in distinct)
    count = sum(size < _MOST_NAME_BYTES for size in sizes)
    kept = [name for name in distinct[:count] if name != further]
    return kept if kept == distinct else [*kept, further]


def _joined(pieces: list[NDArray[Any]], kind: np.dtype[Any]) -> NDArray[Any]:
    return (np.concatenate(pieces) if pieces else np.empty(0)).astype(kind)


def _values(table: Table, name: str) -> NDArray[Any]:
    """Return a column of a block. A counter that its process did not count is NaN."""
    return table[name] if name in table else np.full(len(table["rank"]), np.nan)


def name_ranks(ranks: Sequence[int]) -> str:
    """Name some ranks in a message.

    >>> name_ranks([3]), name_ranks(range(10))
    ('rank 3', 'ranks 0, 1, 2, 3 and 6 more')
    """
    more = f" and {len(ranks) - _NAMED_RANKS} more" if ranks[_NAMED_RANKS:] else ""
    return f"{'ranks' if ranks[1:] else 'rank'} {', '.join(map(str, ranks[:_NAMED_RANKS]))}{more}"


def _codes(names: Sequence[str], known: Sequence[str]) -> NDArray[np.intp]:
    """Return each name's place in `known`. The last of those stands for any other name."""
    codes = {name: code for code, name in enumerate(known)}
    return np.array([codes.get(name, len(known) - 1) for name in names], np.intp)


def _column(event: str) -> str:
    return f"counters/{counter_column(event)}"


def _calls(block: NDArray[Any]) -> NDArray[Any]:
    return np.where(block["call"] <= max(_CUTS), 0, block["calls"])


def _call_bytes(block: NDArray[Any]) -> NDArray[Any]:
    return np.where(block["pending_receives"] > 0, np.nan, _or_missing(block["call_bytes"]))


def _or_missing(values: NDArray[Any]) -> NDArray[Any]:
    return np.where(values < 0, np.nan, values)
