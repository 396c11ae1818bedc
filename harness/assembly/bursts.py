"""Writing the table of bursts from the processes' logs, and summing them by rank and phase."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from solvemeter.harness.assembly.history import History, Process
from solvemeter.harness.assembly.logs import ProcessLogs
from solvemeter.harness.assembly.messages import FileWaits
from solvemeter.harness.assembly.sites import Sites
from solvemeter.harness.efficiency import Efficiencies, pop_efficiencies
from solvemeter.harness.interception.calls import (
    ALL_THREADS,
    CALL_NAMES,
    ENDING_CALLS,
    FILE_CODES,
    PART_END,
    PHASE_END,
)
from solvemeter.harness.interception.logs import BURSTS, ThreadLog
from solvemeter.harness.records.rank_lists import name_ranks
from solvemeter.harness.records.result import (
    COUNTED_CPU,
    NO_PART,
    SHUTDOWN,
    STARTUP,
    RankPhaseRow,
    counter_column,
)
from solvemeter.harness.spool import events
from solvemeter.harness.spool.events import Mark
from solvemeter.harness.storage.hdf5 import Table, named_codes
from solvemeter.harness.storage.run_file import RunWriter

#: The limit on the number of distinct phase names in a run, and separately on that of part names.
MAX_NAMES = 1000
#: The labels that replace the names of phases and parts beyond the limits.
FURTHER_PHASES, FURTHER_PARTS = "(further phases)", "(further parts)"
# HDF5 keeps the names of an enumeration within 64 kB.
_MAX_NAME_BYTES, _OVERHEAD_BYTES_PER_NAME = 60_000, 10
# The codes of the pseudo-calls that end a burst where the phase or the part changes.
_BOUNDARY_CODES = [CALL_NAMES.index(name) for name in (PHASE_END, PART_END)]
_FINALISING_CODES = [CALL_NAMES.index(name) for name in ENDING_CALLS]
_MIXED_CODE = CALL_NAMES.index(ALL_THREADS)
_MIXED_COUNTS = (
    f"the threads could not each get counters, so the bursts marked {ALL_THREADS} include what MPI "
    "itself counted; a higher hard limit on file descriptors (ulimit -Hn) may help"
)
# Less than this fraction of a process's time changes no efficiency by over a percentage point.
_NEGLIGIBLE_FRACTION = 0.01
_ROWS_PER_WRITE = 2**16


@dataclass(frozen=True)
class _Labels:
    """The names of the phases, parts and counter events that occur in a run's table of bursts.

    `covers_threads` is false for a spool in which each burst has only its own thread's counts.
    """

    phases: list[str]
    parts: list[str]
    events: list[str]
    covers_threads: bool
    has_sites: bool

    def column_types(self) -> dict[str, np.dtype[Any]]:
        """Return the name and the type of each column of the table of bursts."""

        def codes(names: Sequence[str]) -> np.dtype[Any]:
            return named_codes(np.empty(0), names).dtype

        types: dict[str, Any] = {"rank": "i4", "thread": "i2", "repetition": "i2"}
        types["phase"] = codes(self.phases or [NO_PART])
        if self.parts[1:]:
            types |= {"step": "f8", "part": codes(self.parts)}
        types |= dict.fromkeys(("start_seconds", "end_seconds", "cpu_seconds"), "f8")
        types |= {"call": codes(CALL_NAMES), "calls": "i4"}
        types |= dict.fromkeys(("call_seconds", "call_bytes", *map(_column, self.events)), "f8")
        if self.events and self.covers_threads:
            types[COUNTED_CPU] = "f8"
        if self.has_sites:
            types["site"] = "i4"
        return {name: np.dtype(kind) for name, kind in types.items()}


@dataclass(frozen=True)
class _Summary:
    """The totals of one process's bursts in each phase, with any reservations about them.

    `gaps` are reasons why the process's time outside MPI is not known, so the run gets no
    efficiencies. `remarks` are caveats that do not prevent efficiencies. `polling_seconds` is the
    time in series of close polls.
    """

    phases: list[RankPhaseRow]
    gaps: list[str]
    remarks: list[str]
    polling_seconds: float


@dataclass
class _ProcessBursts:
    """The burst logs of one process's threads, with the phases and names that label the bursts.

    `events` names the logs' counter columns in each repetition. None marks an event that was not
    counted. `sites` has the row of the table of sites for each of the process's site numbers.
    `abandoned_ns` is the time from each call that an exception or a longjmp left to the next call.
    """

    logs: Mapping[int, ThreadLog]
    marks: Sequence[Mark]
    events: Sequence[Sequence[str | None]]
    parts: Sequence[str]
    gaps: Sequence[str]
    sites: NDArray[np.int32]
    abandoned_ns: int

    def tables(self, rank: int, process: Process, labels: _Labels) -> Iterator[Table]:
        """Yield the process's rows of the table of bursts in blocks, coded by `labels`."""
        repetitions = np.array([mark.repetition for mark in self.marks])
        phases = _codes([mark.phase for mark in self.marks], labels.phases)
        parts = _codes(self.parts, labels.parts)
        for thread, block, marks in self._blocks():
            table = {
                "rank": np.full(len(block), rank),
                "thread": np.full(len(block), thread),
                "repetition": repetitions[marks],
                "phase": phases[marks],
                "start_seconds": process.seconds(block["start_ns"]),
                "end_seconds": process.seconds(block["end_ns"]),
                "cpu_seconds": block["cpu_ns"] / 1e9,
                "call": block["call"],
                "calls": _calls(block),
                "call_seconds": _or_missing(block["call_ns"]) / 1e9,
                "call_bytes": _call_bytes(block),
            }
            if process.clock_leads:  # A call must still end where the next burst starts.
                lasts = process.seconds(block["end_ns"] + block["call_ns"]) - table["end_seconds"]
                table["call_seconds"] = np.where(block["call_ns"] < 0, np.nan, lasts)
            if labels.has_sites:
                table["site"] = self.sites.take(block["site"], mode="clip")
            if labels.parts[1:]:
                table |= {
                    "step": _or_missing(block["step"]),
                    "part": parts.take(block["part"], mode="clip"),
                }
            yield table | self._counters(block["counts"], table["repetition"])

    def summary(self, rank: int) -> _Summary:
        """Sum by phase the times of thread 0, and the MPI calls and bytes of all threads.

        `MPI_Finalize` counts towards the shutdown phase. The summary also says why the process's
        time outside MPI may be unknown or inexact.
        """
        marked = list(dict.fromkeys(mark.phase for mark in self.marks))
        names = list(dict.fromkeys([*marked, SHUTDOWN]))
        phases = _codes([mark.phase for mark in self.marks], names)
        sums, other_threads_ns, polling_ns = np.zeros((6, len(names))), 0, 0
        has_mixed_counts = False
        for thread, block, marks in self._blocks():
            has_mixed_counts |= bool(thread) and _MIXED_CODE in block["call"]
            call_ns = np.maximum(block["call_ns"], 0)
            times_ns = np.array([block["end_ns"] - block["start_ns"], block["cpu_ns"], call_ns])
            size = np.nan_to_num(_call_bytes(block))
            io_ns = call_ns * np.isin(block["call"], FILE_CODES) * (thread == 0)
            terms = *times_ns * (thread == 0) / 1e9, _calls(block), size, io_ns / 1e9
            # MPI_Finalize ends the last burst of its phase, but is itself part of the shutdown.
            of_calls = phases[marks]
            of_calls[np.isin(block["call"], _FINALISING_CODES)] = names.index(SHUTDOWN)
            bins = [phases[marks]] * 2 + [of_calls] * 4
            sums += [np.bincount(*pair, len(names)) for pair in zip(bins, terms, strict=True)]
            other_threads_ns += call_ns.sum() if thread else 0
            polling_ns += call_ns[block["calls"] > 1].sum()
        rows = [
            RankPhaseRow(rank, phase, useful, cpu, mpi, int(calls), int(size), io)
            for phase, (useful, cpu, mpi, calls, size, io) in zip(names, sums.T, strict=True)
            if phase in marked or calls
        ]
        negligible_ns = _NEGLIGIBLE_FRACTION * sums[[0, 2]].sum() * 1e9
        gaps, remarks = list(self.gaps), [_MIXED_COUNTS] * has_mixed_counts
        if any(log.head.is_cut_short for log in self.logs.values()):
            gaps.append("writing to the disk failed, so the later bursts are missing")
        if other_threads_ns > negligible_ns:
            gaps.append("several threads spent time in MPI")
        if self.abandoned_ns > negligible_ns:
            gaps.append("an exception or a longjmp left an MPI call, whose time is thus overstated")
        if 0 in self.logs and self.logs[0].head.doubtful_ns > negligible_ns:
            remarks.append("some time that counts as computation may have been spent in slow polls")
        return _Summary(rows, gaps, remarks, polling_ns / 1e9)

    def _blocks(self) -> Iterator[tuple[int, NDArray[Any], NDArray[np.intp]]]:
        """Yield a thread's number, a block of its rows, and each row's index into `marks`."""
        later_marks_ns = np.array([mark.time_ns for mark in self.marks[1:]], np.int64)
        for thread, log in self.logs.items():
            for block in log.blocks():
                yield thread, block, np.searchsorted(later_marks_ns, block["start_ns"], "right")

    def _counters(self, counts: NDArray[np.int64], repetitions: NDArray[Any]) -> Table:
        """Return the counter columns for a block of bursts, with NaN where one was not counted.

        An event that none of the block's repetitions counted has no column. In a log, the CPU time
        of the counted threads follows the counts.
        """
        columns: Table = defaultdict(lambda: np.full(len(counts), np.nan))
        for repetition in range(repetitions[0], min(repetitions[-1] + 1, len(self.events))):
            rows = repetitions == repetition
            for place, event in enumerate(self.events[repetition]):
                if event:
                    columns[_column(event)][rows] = _or_missing(counts[rows, place])
            if 0 < (place := len(self.events[repetition])) < counts.shape[1]:
                columns[COUNTED_CPU][rows] = _or_missing(counts[rows, place]) / 1e9
        return columns


@dataclass
class Totals:
    """The sums of all of a run's bursts by rank and phase, with notes on what is missing."""

    bursts: int = 0
    has_further_names: bool = False
    polling_seconds: float = 0
    rank_phases: list[RankPhaseRow] = field(default_factory=list)
    _ranks_by_gap: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    _ranks_by_remark: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    def add(self, rank: int, summary: _Summary) -> None:
        self.rank_phases += summary.phases
        self.polling_seconds += summary.polling_seconds
        for gap in summary.gaps:
            self._ranks_by_gap[gap].append(rank)
        for remark in summary.remarks:
            self._ranks_by_remark[remark].append(rank)

    def leave_out_of_file_io(self, ranks: Mapping[int, Process], waits: FileWaits) -> None:
        """Take the ranks' waits for each other out of their time in file I/O."""
        seconds = defaultdict[tuple[int, str], float](float)
        for rank, of_rank in waits.items():
            marks = ranks[rank].marks
            later_marks = [ranks[rank].seconds(mark.time_ns) for mark in marks[1:]]
            for start, length in of_rank:
                seconds[rank, marks[bisect_right(later_marks, start)].phase] += length
        for place, row in enumerate(self.rank_phases):
            io_seconds = max((row.file_io_seconds or 0) - seconds[row.rank, row.phase], 0)
            self.rank_phases[place] = replace(row, file_io_seconds=io_seconds)

    def efficiencies(
        self, ranks: int, seconds: float, phases: Collection[str] | None = None
    ) -> Efficiencies:
        """Return the efficiencies of ranks 0 to `ranks` - 1, in all phases or only those given.

        `seconds` is the elapsed time. The result is empty if the time outside MPI is not known for
        some rank of the run.
        """
        useful, io = [0.0] * ranks, [0.0] * ranks
        for row in self.rank_phases:
            if row.rank < ranks and (phases is None or row.phase in phases):
                useful[row.rank] += row.useful_seconds
                io[row.rank] += row.file_io_seconds or 0
        return {} if self._ranks_by_gap else pop_efficiencies(useful, seconds, io)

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
        rows = (row for row in self.rank_phases if row.phase not in (STARTUP, SHUTDOWN))
        seconds = sum(row.useful_seconds + row.mpi_seconds for row in rows)
        if self.polling_seconds > _NEGLIGIBLE_FRACTION * seconds > 0:
            share = min(self.polling_seconds / seconds, 1)
            yield (
                f"close polls took {share:.0%} of the ranks' time, and the parallel efficiency is "
                "too low by at most that; work between polls is estimated, and counts as waiting "
                "if it takes under 40 ns, or 0.5 µs in Python"
            )


def limit_phases(processes: Collection[Process]) -> None:
    """Rename, in place, all phases beyond a run's limit on phase names to "(further phases)"."""
    names = list(dict.fromkeys(mark.phase for each in processes for mark in each.marks))
    if further := set(names[MAX_NAMES:]):
        for mark in (mark for each in processes for mark in each.marks if mark.phase in further):
            mark.phase = FURTHER_PHASES


def write_bursts(
    writer: RunWriter, history: History, ranks: Mapping[int, ProcessLogs], sites: Sites
) -> Totals:
    """Write a run's table of bursts, a block at a time, and return the totals by rank and phase.

    `ranks` maps each rank to its logs. The sites of the calls are added to `sites`.
    """
    asked, processes = history.last(events.EventsAsked), [logs.process for logs in ranks.values()]
    counted = (e for each in processes for names in each.columns(asked) for e in names if e)
    labels = _Labels(
        _fitting((mark.phase for each in processes for mark in each.marks), FURTHER_PHASES),
        _fitting([NO_PART, *(part for each in processes for part in _parts(each))], FURTHER_PARTS),
        list(dict.fromkeys(counted)),
        asked is None and any(row.scope for each in processes for row in each.counters(None).rows),
        any(log.content == BURSTS for each in processes for log in each.all(events.LogOpened)),
    )
    types, waiting = labels.column_types(), list[Table]()
    totals = Totals(0, FURTHER_PHASES in labels.phases or FURTHER_PARTS in labels.parts)
    written = 0

    def write_waiting() -> None:
        columns = {
            name: _joined([_values(table, name) for table in waiting], kind)
            for name, kind in types.items()
        }
        writer.append("bursts", columns)
        waiting.clear()

    for rank, logs in ranks.items():
        process, gaps = logs.process, [*dict.fromkeys(logs.gaps)]
        names = process.columns(asked), [NO_PART, *_parts(process)]
        abandoned_ns = sum(each for (each,) in logs.definitions("abandoned"))
        bursts = _ProcessBursts(
            logs.bursts, process.marks, *names, gaps, sites.rows_of(logs), abandoned_ns
        )
        totals.add(rank, bursts.summary(rank))
        for table in bursts.tables(rank, process, labels):
            waiting.append(table)
            totals.bursts += len(table["rank"])
            if totals.bursts - written >= _ROWS_PER_WRITE:
                written = totals.bursts
                write_waiting()
    write_waiting()
    return totals


def _parts(process: Process) -> list[str]:
    return [each.name for each in process.all(events.PartNamed)]


def _fitting(names: Iterable[str], further: str) -> list[str]:
    """Return as many distinct names as fit an HDF5 enumeration, then `further` if any are left."""
    distinct = list(dict.fromkeys(names))
    sizes = accumulate(len(ascii(name)) + _OVERHEAD_BYTES_PER_NAME for name in distinct)
    count = sum(size < _MAX_NAME_BYTES for size in sizes)
    kept = [name for name in distinct[:count] if name != further]
    return kept if kept == distinct else [*kept, further]


def _joined(pieces: list[NDArray[Any]], kind: np.dtype[Any]) -> NDArray[Any]:
    return (np.concatenate(pieces) if pieces else np.empty(0)).astype(kind)


def _values(table: Table, name: str) -> NDArray[Any]:
    """Return a column of a block. A counter that its process did not count is NaN."""
    return table[name] if name in table else np.full(len(table["rank"]), np.nan)


def _codes(names: Sequence[str], known: Sequence[str]) -> NDArray[np.intp]:
    """Return each name's index in `known`. A name that is not there gets the last index."""
    codes = {name: code for code, name in enumerate(known)}
    return np.array([codes.get(name, len(known) - 1) for name in names], np.intp)


def _column(event: str) -> str:
    return f"counters/{counter_column(event)}"


def _calls(block: NDArray[Any]) -> NDArray[Any]:
    """Return the number of MPI calls in each row, or 0 where a phase or part ended the burst."""
    return np.where(block["call"] <= max(_BOUNDARY_CODES), 0, block["calls"])


def _call_bytes(block: NDArray[Any]) -> NDArray[Any]:
    """Return the bytes of each row's call, or NaN if unknown or a receive is still pending."""
    return np.where(block["pending_receives"] > 0, np.nan, _or_missing(block["call_bytes"]))


def _or_missing(values: NDArray[Any]) -> NDArray[Any]:
    """Replace negative values, which mean "unknown" in a log, by NaN."""
    return np.where(values < 0, np.nan, values)
