"""Bringing every process's measurements into one file.

Rank 0 makes the file, and hears one process at a time, so it never holds the whole job. Bursts are
most of a file, so each process writes its own.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from operator import or_
from pathlib import Path

import numpy as np
from mpi4py import MPI
from msgspec.structs import asdict, replace

from solvemeter.harness import machine
from solvemeter.harness.assembly.bursts import Labels, Summary, Totals
from solvemeter.harness.energy.account import RunAccount, accounting
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.node import NodeEnergy, account_node
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.storage.output import Kept, Output
from solvemeter.harness.storage.reserved import Filling, ReservedTable
from solvemeter.harness.storage.result import ParallelResult
from solvemeter.harness.storage.rows import EventRow, RankRow


@dataclass(frozen=True)
class _Report:
    rank: RankRow
    summary: Summary
    events: list[EventRow]
    interval_cpu_seconds: Floats
    samples: NodeSamples | None
    energy: NodeEnergy | None


@dataclass
class Gathered:
    """What the writer knows once every process has been heard."""

    account: RunAccount
    ranks: list[RankRow] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    events: dict[EventRow, None] = field(default_factory=dict)

    def add(self, report: _Report) -> None:
        self.ranks.append(report.rank)
        self.totals.add(report.rank.rank, report.summary)
        self.events |= dict.fromkeys(report.events)
        if report.samples:
            self.account.add_samples(report.rank.node, report.samples)


@dataclass(frozen=True)
class _Share:
    """One process's part of the file. It has `rows` of the `count` bursts."""

    recorder: Recorder
    report: _Report
    labels: Labels
    rows: range
    count: int

    def fill(self, bursts: ReservedTable) -> Iterator[Filling]:
        recorded, rank = self.recorder.bursts.recorded, self.report.rank.rank
        return bursts.fill(self.rows, recorded.tables(rank, self.recorder.origin_ns, self.labels))


def save_run(
    recorder: Recorder,
    comm: MPI.Intracomm,
    output: Output,
    describe: Callable[[Gathered], ParallelResult],
    rank: int,
    role: str = "compute",
    has_all_processes: bool = True,
) -> Kept:
    """Collective. On the writer, `describe` gives the result, and may add tables.

    What it returns, on every process, has yet to be published.
    """
    recorder.stop(comm)
    recorded = recorder.bursts.recorded
    labels: Labels = comm.allreduce(recorded.labels(), or_)
    ends = [0, *accumulate(comm.allgather(len(recorded)))]
    own_rows = range(ends[comm.rank], ends[comm.rank + 1])
    share = _Share(recorder, _report(recorder, rank, role), labels, own_rows, ends[-1])
    if comm.rank == 0:
        return comm.bcast(output.store(partial(_write, share, comm, describe, has_all_processes)))
    # Rank 0 asks again for each place that it tries.
    while isinstance(order := comm.bcast(None), ReservedTable):
        for message in chain([share.report], share.fill(order), [None]):
            comm.ssend(message, 0)
    return order


def _write(
    share: _Share,
    comm: MPI.Intracomm,
    describe: Callable[[Gathered], ParallelResult],
    has_all_processes: bool,
    path: Path,
) -> None:
    recorder, count = share.recorder, share.count
    with accounting(path, recorder.timeline, recorder.options) as account:
        gathered, writer = Gathered(account), account.writer
        group, types = writer.tables["bursts"].group, share.labels.column_types()
        bursts = comm.bcast(ReservedTable.create(writer.sink, group, types, count))
        node_energy: dict[str, NodeEnergy] = {}
        node_cpu: dict[str, Floats] = defaultdict(lambda: np.zeros(len(account.timeline.phases)))
        report, left_over = share.report, share.fill(bursts)
        for source in range(comm.size):
            if source > 0:
                report, left_over = comm.recv(source=source), _receive(comm, source)
            gathered.add(report)
            node_cpu[report.rank.node] += report.interval_cpu_seconds
            if report.energy:
                node_energy[report.rank.node] = report.energy
            for filling in left_over:
                bursts.complete(writer.sink, filling)
        for node in recorder.nodes:
            if node in node_energy:
                account.add_energy(node, node_energy[node], node_cpu[node], has_all_processes)
            else:
                account.add_lost_node(node, recorder.logbook.samples(node))
        for rows in (gathered.ranks, gathered.totals.rank_phases, list(gathered.events)):
            writer.add_rows(rows)

        result, ranks, threads = describe(gathered), gathered.ranks, recorder.blas.blas_threads
        if threads not in (None, 1) and any(event.counted for event in gathered.events):
            note = f"BLAS has {threads} threads, and the counters see only the one that calls MPI"
            result = replace(result, notes=(*result.notes, note))
        result = replace(
            result,
            bursts=count,
            notes=(*result.notes, *gathered.totals.notes()),
            counter_source="+".join(sorted({row.counter_source for row in ranks})),
            cpu_seconds=sum(row.cpu_seconds or 0 for row in ranks) if has_all_processes else None,
            peak_rank_memory_bytes=max(row.peak_memory_bytes or 0 for row in ranks),
        )
        software = {"mpi": machine.mpi_name(MPI.Get_library_version()), **asdict(recorder.blas)}
        account.finish(result, replace(machine.provenance(), **software))


def _report(recorder: Recorder, rank: int, role: str) -> _Report:
    timeline, bursts = recorder.timeline, recorder.bursts
    samples = recorder.samples() if recorder.reads_meters else None
    energy = account_node(samples, timeline.boundaries, timeline.idle_span) if samples else None
    place = recorder.node, os.getpid(), machine.binding(), machine.cpu_description()
    kernel, source = recorder.blas.blas_kernel or "", bursts.counters.source
    row = RankRow(rank, role, *place, kernel, source, *recorder.usage())
    tables = bursts.recorded.summary(rank), bursts.event_rows()
    return _Report(row, *tables, recorder.interval_cpu_seconds(), samples, energy)


def _receive(comm: MPI.Intracomm, source: int) -> Iterator[Filling]:
    return iter(lambda: comm.recv(source=source), None)
