"""The file of a traced command, from its processes' logs and its nodes' samples."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace

from solvemeter.harness import machine
from solvemeter.harness.assembly.bursts import MOST_NAMES, Labels, Totals, name_ranks
from solvemeter.harness.assembly.phases import FURTHER, SHUTDOWN, STARTUP
from solvemeter.harness.assembly.processes import TracedProcess
from solvemeter.harness.counters.perf_event import refusal
from solvemeter.harness.efficiency import Efficiencies, pop_efficiencies
from solvemeter.harness.energy.account import RunAccount, accounting
from solvemeter.harness.energy.timeline import Timeline
from solvemeter.harness.nodes.measure import SampledRun
from solvemeter.harness.nodes.node_run import add_node
from solvemeter.harness.storage.configuration import TracedConfig
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.reserved import ReservedTable
from solvemeter.harness.storage.result import TracedResult
from solvemeter.harness.storage.rows import EventRow

# HDF5 keeps the names of an enumeration within 64 kB.
_MOST_NAME_BYTES, _BYTES_BESIDE_NAME = 60_000, 10
_NOTHING_SEEN = (
    "no MPI call was seen, so the file has only time and energy: the program never started MPI, is "
    "linked to it statically, or ran on hosts that do not share this installation and --spool-dir"
)


class TracedRun:
    """`refused` says why each event that the ranks were not asked to count was left out."""

    def __init__(
        self,
        run: SampledRun,
        processes: Sequence[TracedProcess],
        events: Sequence[str],
        refused: dict[str, str],
    ) -> None:
        self._run, self._events, self._refused = run, events, refused
        self._nodes = {node.name: node for node in run.nodes}
        self._failures = dict.fromkeys(filter(None, (each.failure for each in processes)))
        traced = [process for process in processes if not process.failure]
        # Several MPI jobs would each have a rank 0, so their processes are numbered as they began.
        sizes, ranks = {each.ranks for each in traced}, {each.rank for each in traced}
        self._is_one_job = len(sizes) <= 1 and len(ranks) == len(traced)
        if self._is_one_job:
            self._ranks = {each.rank: each for each in sorted(traced, key=lambda p: p.rank)}
            self._size = max(sizes, default=0)
        else:
            traced.sort(key=lambda each: self._seconds(each, each.started_ns or 0))
            self._ranks, self._size = dict(enumerate(traced)), len(traced)
        # A launcher that kills its ranks does not collect their CPU time.
        self._has_lost_ranks = any(each.ended_ns is None for each in traced)
        self._phases = self._limit_phases()

    def write(self, path: Path, config: TracedConfig) -> None:
        self._totals = Totals()
        with accounting(path, self._timeline(), config) as account:
            self._add_energy(account)
            result = TracedResult(**asdict(self._run.result))
            result = replace(result, cpu_seconds=None) if self._has_lost_ranks else result
            provenance = machine.provenance()
            if self._ranks:
                result = self._add_ranks(account, result)
                first = next(iter(self._ranks.values()))
                mpi, cpu = machine.mpi_name(first.mpi or ""), first.rank_row(0).cpu
                result = replace(result, program=first.program)
                provenance = replace(provenance, mpi=mpi, cpu=cpu or provenance.cpu)
            account.finish(replace(result, notes=(*result.notes, *self._notes())), provenance)

    def _origin_ns(self, process: TracedProcess) -> int:
        """The run's zero on that process's clock. Without a sampler there, by the time of day."""
        if node := self._nodes.get(process.node):
            return node.samples.origin_ns
        return int(self._run.timeline.origin_unix_seconds * 1e9) - process.unix_offset_ns

    def _seconds(self, process: TracedProcess, time_ns: int) -> float:
        return (time_ns - self._origin_ns(process)) / 1e9

    def _limit_phases(self) -> tuple[str, ...]:
        processes = self._ranks.values()
        names = list(dict.fromkeys(mark.phase for each in processes for mark in each.marks))
        sizes = accumulate(len(ascii(name)) + _BYTES_BESIDE_NAME for name in names[:MOST_NAMES])
        fitting = sum(size < _MOST_NAME_BYTES for size in sizes)
        if fitting == len(names):
            return tuple(names)
        kept = dict.fromkeys([*names[:fitting], FURTHER])
        for each in processes:
            each.marks = [m if m.phase in kept else m._replace(phase=FURTHER) for m in each.marks]
        return tuple(kept)

    def _timeline(self) -> Timeline:
        """It follows the first rank's phases, until the last rank ends MPI."""
        whole = self._run.timeline
        if not self._ranks:
            return whole
        (start, end), first = whole.boundaries, next(iter(self._ranks.values()))
        changes = [(mark.phase, self._seconds(first, mark.time_ns)) for mark in first.marks[1:]]
        ends = [self._seconds(p, p.ended_ns) for p in self._ranks.values() if p.ended_ns]
        if len(ends) == self._size:
            changes.append((SHUTDOWN, max(ends)))
        timeline = Timeline(whole.origin_unix_seconds, idle_span=whole.idle_span)
        for phase, seconds in [(STARTUP, start), *changes]:
            timeline.begin(phase, 0, float(np.clip(seconds, start, end)))
        timeline.end_seconds = whole.end_seconds
        return timeline

    def _add_energy(self, account: RunAccount) -> None:
        boundaries_ns = account.timeline.boundaries * 1e9
        cpu_seconds = {each.node: np.zeros(len(boundaries_ns) - 1) for each in self._ranks.values()}
        for each in self._ranks.values():
            own_boundaries_ns = boundaries_ns + self._origin_ns(each)
            cpu_seconds[each.node] += each.cpu_seconds_between(own_boundaries_ns)
        for name, node in self._nodes.items():
            node.job_cpu_seconds = None if self._has_lost_ranks else node.job_cpu_seconds
            add_node(account, node, cpu_seconds.get(name, 0))
        for name in sorted(cpu_seconds.keys() - self._nodes.keys()):
            account.add_unmetered_node(name, "its ranks were not metered; --nodes meters more")

    def _add_ranks(self, account: RunAccount, result: TracedResult) -> TracedResult:
        writer, processes = account.writer, self._ranks.values()
        counted = [e for e in self._events if any(e in each.events for each in processes)]
        labels = Labels(self._phases, events=tuple(counted))
        count = sum(each.rows for each in processes)
        group, blocks = writer.tables["bursts"].group, self._blocks(labels)
        bursts = ReservedTable.create(writer.sink, group, labels.column_types(), count)
        for filling in bursts.fill(range(count), blocks):
            bursts.complete(writer.sink, filling)
        deque(blocks, maxlen=0)  # If the disk was full, the totals still need the rest.
        ranks = [each.rank_row(rank) for rank, each in self._ranks.items()]
        for rows in (ranks, self._totals.rank_phases, list(dict.fromkeys(self._event_rows()))):
            writer.add_rows(rows)
        peaks = [row.peak_memory_bytes for row in ranks if row.peak_memory_bytes]
        return replace(
            result,
            ranks=self._size,
            ranks_by_host=dict(Counter(row.node for row in ranks)),
            bursts=count,
            counter_source="+".join(sorted({row.counter_source for row in ranks})),
            peak_rank_memory_bytes=max(peaks) if len(peaks) == self._size else None,
            **self._efficiencies(),
        )

    def _blocks(self, labels: Labels) -> Iterator[Table]:
        for rank, process in self._ranks.items():
            with process.bursts() as bursts:
                self._totals.add(rank, bursts.summary(rank))
                yield from bursts.tables(rank, self._origin_ns(process), labels)

    def _event_rows(self) -> Iterator[EventRow]:
        for process in self._ranks.values():
            source = process.counter_source
            for event, error in zip(self._events, process.event_errors, strict=True):
                yield EventRow(event, source, not error, f"perf: {refusal(error)}" if error else "")
            yield from (EventRow(e, source, False, why) for e, why in self._refused.items())

    def _efficiencies(self) -> Efficiencies:
        """From MPI's start to its end, on the rank for which that took longest."""
        if self._failures or not self._is_one_job or len(self._ranks) < self._size:
            return {}
        spans_ns = ((p.ended_ns or 0) - (p.started_ns or 0) for p in self._ranks.values())
        return pop_efficiencies(self._totals.useful_seconds(self._size), max(spans_ns) / 1e9)

    def _notes(self) -> Iterator[str]:
        yield from (f"a process was not traced, since {failure}" for failure in self._failures)
        if not self._ranks and not self._failures:
            yield _NOTHING_SEEN
        if not self._is_one_job:
            yield (
                "the command ran several MPI jobs, or spawned processes; they are numbered in the "
                "order in which they began, and no efficiency is given"
            )
        if missing := [rank for rank in range(self._size) if rank not in self._ranks]:
            yield (
                f"{name_ranks(missing)} left no record, so the totals are partial and no "
                "efficiency is given; every host must share this installation and --spool-dir"
            )
        if FURTHER in self._phases:
            yield f"there were too many phases, so the later ones count as {FURTHER}"
        yield from self._totals.notes()
