"""Choosing the process that represents each rank of a run, and summarising the ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import asdict, replace

from solvemeter.harness import machine
from solvemeter.harness.assembly.bursts import Totals
from solvemeter.harness.assembly.history import History, Process
from solvemeter.harness.assembly.threads import Threads
from solvemeter.harness.counters.perf import NOT_OFFERED, error_from_errno
from solvemeter.harness.records.rank_lists import name_ranks
from solvemeter.harness.records.result import COUNTERS_OF, EventRow, Provenance
from solvemeter.harness.spool import events
from solvemeter.harness.storage.run_file import RunWriter

_NOTHING_SEEN = (
    "no MPI call was seen, so the file has only time and energy: the launch failed, or the "
    "program never started MPI, is linked to it statically, was started without LD_PRELOAD, or ran "
    "on hosts that do not share this installation and --spool-dir"
)


class Ranks:
    """The ranks of a run, each represented by one recorded process.

    `count` is the number of ranks that the job had, and `processes` maps each rank that left a
    record to its process. A solve's ranks are those of its last attempt. A rank that was replaced
    is represented by its replacement.
    """

    def __init__(self, history: History) -> None:
        self._history, self._is_traced = history, history.kind == "traced"
        ranked = [each for each in history.processes if each.assignment and each.marks]
        attempt = max((each.joined.attempt for each in ranked), default=0)
        pairs = [
            (each.assignment, each)
            for each in ranked
            if each.assignment and each.joined.attempt == attempt
        ]
        if history.ended and history.ended.is_verdict:
            pairs = [(assignment, each) for assignment, each in pairs if each.left]
        pairs.sort(key=lambda pair: pair[1].seconds(pair[0].time_ns))
        self.processes = dict(sorted({assignment.rank: each for assignment, each in pairs}.items()))
        sizes = {assignment.ranks for assignment, _ in pairs}
        self.count = max(sizes, default=0)
        # Several MPI jobs would each have a rank 0, so their processes are numbered as they began.
        self._is_one_job = len(sizes) <= 1 and len(self.processes) == len(pairs)
        if self._is_traced and not self._is_one_job:
            self.processes, self.count = dict(enumerate(each for _, each in pairs)), len(pairs)
        asked = history.last(events.EventsAsked)
        self._counters = {rank: _counters_of(each, asked) for rank, each in self.processes.items()}
        self._missing = [rank for rank in range(self.count) if rank not in self.processes]
        #: Whether the run had one attempt, and all of its processes left a complete record.
        self.is_complete = not (self._missing or history.attempt)
        self.is_complete &= all(each.left for each in history.processes)

    def describe(self, writer: RunWriter, totals: Totals, threads: Threads) -> dict[str, Any]:
        """Write the tables `ranks`, `rank_phases` and `events`, and return the result's fields.

        These are the fields that come from the ranks, such as the number of bursts and the peak
        memory.
        """
        counters = self._counters
        rows = [each.rank_row(rank, counters[rank].source) for rank, each in self.processes.items()]
        rows = [replace(row, **threads.count_of(row.rank)) for row in rows]
        event_rows = dict.fromkeys(row for each in counters.values() for row in each.rows)
        for table in (rows, totals.rank_phases, list(event_rows)):
            writer.add_rows(table)
        peaks = [row.peak_memory_bytes for row in rows if row.peak_memory_bytes]
        has_peaks = len(peaks) == len(rows) and not (self._is_traced and self._missing)
        fields: dict[str, Any] = {
            "bursts": totals.bursts,
            "counter_source": "+".join(sorted({row.counter_source for row in rows})),
            "counter_version": _distinct(row.version for row in event_rows),
            "counter_scope": max((row.scope for row in event_rows), default="") or None,
            "peak_rank_memory_bytes": max(peaks) if has_peaks else None,
        }
        if self._is_traced:
            fields["program"] = tuple(self.processes[rows[0].rank].joined.program)
        else:
            cpu_seconds = sum(row.cpu_seconds or 0 for row in rows)
            fields["cpu_seconds"] = cpu_seconds if self.is_complete else None
        if self._history.kind != "solve":
            fields |= {"ranks": self.count, "ranks_by_host": dict(Counter(r.node for r in rows))}
            if self.is_complete and self._is_one_job:
                fields |= totals.efficiencies(self.count, self._seconds())
            if "parallel_efficiency" in fields:
                fields |= threads.efficiencies(self._seconds())
        return fields | threads.count_of(*self.processes)

    def provenance(self) -> Provenance:
        """Return the run's provenance, with the software and the CPU of its first rank."""
        provenance = self._history.description.provenance
        for first in list(self.processes.values())[:1]:
            software = first.last(events.Software) or events.Software("", "")
            facts = {"mpi": machine.mpi_name(software.mpi), **asdict(software.blas)}
            provenance = replace(provenance, cpu=first.joined.cpu or provenance.cpu, **facts)
        return provenance

    def notes(self) -> Iterator[str]:
        """Yield the notes about processes that were not traced, or lack a record or counters.

        There is also a note if a traced command made no MPI call, or ran several MPI jobs. A solve
        gets no note about missing records.
        """
        processes = self._history.processes
        failures = dict.fromkeys(
            why.text for each in processes for why in each.all(events.Untraced)
        )
        yield from (f"a process was not traced, since {failure}" for failure in failures)
        if self._is_traced and not processes:
            yield _NOTHING_SEEN
        if self._is_traced and not self._is_one_job:
            yield (
                "the command ran several MPI jobs, or spawned processes; they are numbered in the "
                "order in which they began, and no efficiency is given"
            )
        if self._missing and self._history.kind != "solve":
            remedy = "; every host must share this installation and --spool-dir" * self._is_traced
            yield (
                f"{name_ranks(self._missing)} left no record, so the totals are partial and no "
                f"efficiency is given{remedy}"
            )
        yield from self._counter_notes()

    def _counter_notes(self) -> Iterator[str]:
        """Yield a note for each problem with counters, and for ranks that alone count nothing."""
        ranks_by_problem = defaultdict(list)
        has_counts = any(each.source != "clocks" for each in self._counters.values())
        for rank, counters in self._counters.items():
            is_odd = has_counts and counters.source == "clocks"
            for problem in counters.problems or [row.reason for row in counters.rows[:is_odd]]:
                ranks_by_problem[problem].append(rank)
        for problem, ranks in ranks_by_problem.items():
            yield f"{COUNTERS_OF} {name_ranks(ranks)}: {problem}"

    def _seconds(self) -> float:
        """Return the longest time that any rank recorded, from MPI's or the session's start."""
        first_mark = int(self._is_traced)
        spans_ns = (
            each.left.time_ns - each.marks[first_mark].time_ns
            for each in self.processes.values()
            if each.left
        )
        return max(spans_ns) / 1e9


def _counters_of(process: Process, asked: events.EventsAsked | None) -> events.Counted:
    """Return what a process counted. A traced one may have failed to open the counters it chose."""
    counters, failure = process.counters(asked), process.last(events.EventOpened)
    if asked or not failure:
        return counters
    error = str(error_from_errno(failure.error))
    cause = f"{'perf' if counters.source == 'clocks' else counters.source}: {error}"
    if failure.error in NOT_OFFERED:  # That is no failure of this rank, and `doctor` explains it.
        reasons, problems = [cause] * len(counters.rows), tuple[str, ...]()
    else:
        reasons = [cause if row.counted or row.similar else row.reason for row in counters.rows]
        problems = *counters.problems, error
    pairs = zip(counters.rows, reasons, strict=True)
    rows = [EventRow(row.event, "clocks", False, reason) for row, reason in pairs]
    return events.Counted("", rows, "clocks", problems)


def _distinct(texts: Iterable[str]) -> str | None:
    """Join the different texts that are not empty, or return None if there are none."""
    return ", ".join(sorted(set(filter(None, texts)))) or None
