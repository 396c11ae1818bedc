"""Bringing every process's measurements into one file.

Rank 0 makes the file, and hears one process at a time, so it never holds the whole job. Bursts are
most of a file, so each process writes its own.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain
from operator import or_
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from msgspec.structs import asdict, replace

from solvemeter.harness import machine
from solvemeter.harness.energy.account import RunAccount, accounting
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.node import NodeEnergy, account_node
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.recording.wrapping import CALL_NAMES
from solvemeter.harness.storage.hdf5 import Table, named_codes
from solvemeter.harness.storage.reserved import Piece, ReservedTable
from solvemeter.harness.storage.result import ParallelResult
from solvemeter.harness.storage.rows import EventRow, RankPhaseRow, RankRow


@dataclass(frozen=True)
class _Report:
    rank: RankRow
    phases: list[RankPhaseRow]
    events: list[EventRow]
    interval_cpu_seconds: Floats
    samples: NodeSamples | None
    energy: NodeEnergy | None


@dataclass
class Gathered:
    """What the writer knows once every process has been heard."""

    account: RunAccount
    ranks: list[RankRow] = field(default_factory=list)
    rank_phases: list[RankPhaseRow] = field(default_factory=list)
    events: dict[EventRow, None] = field(default_factory=dict)

    def add(self, report: _Report) -> None:
        self.ranks.append(report.rank)
        self.rank_phases += report.phases
        self.events |= dict.fromkeys(report.events)
        if report.samples:
            self.account.add_samples(report.rank.node, report.samples)

    def useful_seconds(self, ranks: int, phases: Collection[str] | None = None) -> list[float]:
        """The time outside MPI of each of the first ranks."""
        totals = [0.0] * ranks
        for row in self.rank_phases:
            if row.rank < ranks and (phases is None or row.phase in phases):
                totals[row.rank] += row.useful_seconds
        return totals


def save_run(
    recorder: Recorder,
    comm: MPI.Intracomm,
    path: Path,
    describe: Callable[[Gathered], ParallelResult],
    rank: int,
    role: str = "compute",
    has_all_processes: bool = True,
) -> None:
    """Collective. On the writer, `describe` gives the result, and may add tables."""
    recorder.stop(comm)
    phases = list(comm.allreduce(dict.fromkeys(recorder.bursts.phases), or_))
    headings = _as_stored(recorder.bursts.empty_tables(), recorder, rank, phases)
    types = comm.allreduce(_column_types(headings), or_)
    ends = [0, *accumulate(comm.allgather(len(recorder.bursts)))]
    own_rows = range(ends[comm.rank], ends[comm.rank + 1])
    report = _report(recorder, rank, role)
    blocks = _as_stored(recorder.bursts.tables(recorder.origin_ns), recorder, rank, phases)
    if comm.rank > 0:
        left_over = comm.bcast(None).fill(own_rows, blocks)
        for message in chain([report], left_over, [None]):
            comm.ssend(message, 0)
        return

    with accounting(path, recorder.timeline, recorder.options) as account:
        gathered, writer = Gathered(account), account.writer
        bursts = comm.bcast(ReservedTable.create(writer.tables["bursts"].group, types, ends[-1]))
        node_energy: dict[str, NodeEnergy] = {}
        node_cpu: dict[str, Floats] = defaultdict(lambda: np.zeros(len(account.timeline.phases)))
        left_over = bursts.fill(own_rows, blocks)
        for source in range(comm.size):
            if source > 0:
                report, left_over = comm.recv(source=source), _receive(comm, source)
            gathered.add(report)
            node_cpu[report.rank.node] += report.interval_cpu_seconds
            if report.energy:
                node_energy[report.rank.node] = report.energy
            for pieces in left_over:
                bursts.write(pieces)
        for node in recorder.nodes:
            if node in node_energy:
                account.add_energy(node, node_energy[node], node_cpu[node], has_all_processes)
            else:
                account.add_lost_node(node, recorder.logbook.samples(node))
        for rows in (gathered.ranks, gathered.rank_phases, list(gathered.events)):
            writer.add_rows(rows)

        result, ranks, threads = describe(gathered), gathered.ranks, recorder.blas.blas_threads
        if threads not in (None, 1) and any(event.counted for event in gathered.events):
            note = f"BLAS has {threads} threads, and the counters see only the one that calls MPI"
            result = replace(result, notes=(*result.notes, note))
        result = replace(
            result,
            bursts=ends[-1],
            counter_source="+".join(sorted({row.counter_source for row in ranks})),
            cpu_seconds=sum(row.cpu_seconds for row in ranks) if has_all_processes else None,
            peak_rank_memory_bytes=max(row.peak_memory_bytes for row in ranks),
        )
        library = MPI.Get_library_version().strip("\0").splitlines()[0].partition(",")[0]
        software = {"mpi": " ".join(library.split()), **asdict(recorder.blas)}
        account.finish(result, replace(machine.provenance(), **software))


def _report(recorder: Recorder, rank: int, role: str) -> _Report:
    timeline, bursts = recorder.timeline, recorder.bursts
    samples = recorder.samples() if recorder.reads_meters else None
    energy = account_node(samples, timeline.boundaries, timeline.idle_span) if samples else None
    place = recorder.node, os.getpid(), machine.binding(), machine.cpu_description()
    kernel, source = recorder.blas.blas_kernel or "", bursts.counters.source
    row = RankRow(rank, role, *place, kernel, source, *recorder.usage())
    tables = bursts.phase_rows(rank), bursts.event_rows()
    return _Report(row, *tables, recorder.interval_cpu_seconds(), samples, energy)


def _as_stored(
    blocks: Iterable[Table], recorder: Recorder, rank: int, phases: list[str]
) -> Iterator[Table]:
    """A process's bursts, as the file has them."""
    shared_codes = np.array([phases.index(phase) for phase in recorder.bursts.phases])
    for block in blocks:
        block["phase"] = named_codes(shared_codes[block["phase"]], phases)
        block["call"] = named_codes(block["call"], CALL_NAMES)
        yield {"rank": np.full(len(block["phase"]), rank, np.int32)} | block


def _column_types(blocks: Iterable[Table]) -> dict[str, np.dtype[Any]]:
    return {name: values.dtype for block in blocks for name, values in block.items()}


def _receive(comm: MPI.Intracomm, source: int) -> Iterator[list[Piece]]:
    return iter(lambda: comm.recv(source=source), None)
