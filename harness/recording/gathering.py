"""Bringing every process's measurements into one file.

Rank 0 writes. It hears one process at a time, a block at a time, so it never holds the whole job.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from solvemeter.harness import machine
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.node import NodeEnergy, account_node
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.recording.wrapping import CALL_NAMES
from solvemeter.harness.storage.hdf5 import Table, named_codes
from solvemeter.harness.storage.run_file import RunWriter, create_run_file

Row = dict[str, Any]


@dataclass
class Gathered:
    """What the writer knows once every process has been heard."""

    writer: RunWriter
    ranks: list[Row] = field(default_factory=list)
    rank_phases: list[Row] = field(default_factory=list)
    events: dict[tuple[Any, ...], Row] = field(default_factory=dict)

    def useful_seconds(self, ranks: Collection[int], phases: Collection[str]) -> list[float]:
        totals = dict.fromkeys(ranks, 0.0)
        for row in self.rank_phases:
            if row["rank"] in totals and row["phase"] in phases:
                totals[row["rank"]] += row["useful_seconds"]
        return list(totals.values())


@dataclass(frozen=True)
class _Report:
    rank: Row
    phases: list[Row]
    events: list[Row]
    interval_cpu_seconds: Floats
    origin_ns: int
    samples: NodeSamples | None
    energy: NodeEnergy | None


def save_run(
    recorder: Recorder,
    comm: MPI.Intracomm,
    path: Path,
    *,
    kind: str,
    rank: int,
    role: str,
    configuration: Mapping[str, Any],
    describe: Callable[[Gathered], tuple[Row, list[str]]],
    has_all_processes: bool = True,
) -> None:
    """Collective. On the writer, `describe` gives the result and the notes, and may add tables."""
    recorder.stop(comm)
    phases = comm.allreduce(dict.fromkeys(recorder.bursts.phases), lambda a, b: a | b)
    messages = _messages(recorder, rank, role, list(phases))
    if comm.rank > 0:
        for message in messages:
            comm.ssend(message, 0)
        return

    with create_run_file(path, kind, recorder.timeline, recorder.options) as writer:
        gathered = Gathered(writer)
        node_energy: dict[str, NodeEnergy] = {}
        node_cpu: dict[str, Floats] = defaultdict(lambda: np.zeros(len(writer.timeline.phases)))
        for source in range(comm.size):
            for message in messages if source == 0 else _receive(comm, source):
                if isinstance(message, _Report):
                    _add_report(gathered, message)
                    node_cpu[message.rank["node"]] += message.interval_cpu_seconds
                    if message.energy:
                        node_energy[message.rank["node"]] = message.energy
                elif message:
                    message["phase"] = named_codes(message["phase"], list(phases))
                    message["call"] = named_codes(message["call"], CALL_NAMES)
                    writer.tables["bursts"].append(message)
        for node, cpu_seconds in node_cpu.items():
            writer.add_energy(node, node_energy[node], cpu_seconds, has_all_processes)
        writer.tables["ranks"].append_rows(gathered.ranks)
        writer.tables["rank_phases"].append_rows(gathered.rank_phases)
        writer.tables["events"].append_rows(list(gathered.events.values()))

        result, notes = describe(gathered)
        provenance = {"mpi": mpi_library(), **recorder.blas}
        result |= _totals(gathered, has_all_processes)
        writer.finish(configuration, provenance, result, notes + _counter_notes(gathered, recorder))


def mpi_library() -> str:
    first_line = MPI.Get_library_version().strip("\0").splitlines()[0]
    return " ".join(first_line.partition(",")[0].split())


def _messages(
    recorder: Recorder, rank: int, role: str, phases: list[str]
) -> Iterator[_Report | Table | None]:
    """A process's report, its bursts, then None."""
    timeline, bursts = recorder.timeline, recorder.bursts
    samples = recorder.samples() if recorder.reads_meters else None
    origin_ns, energy = recorder.origin_ns, None
    if samples:
        energy = account_node(samples, origin_ns, timeline.boundaries, timeline.idle_span)
    yield _Report(
        {
            "rank": rank,
            "role": role,
            "node": recorder.node,
            "pid": os.getpid(),
            "binding": machine.binding(),
            "cpu": machine.cpu_description(),
            "blas_kernel": recorder.blas["blas_kernel"] or "",
            "counter_source": bursts.counters.source,
            "cpu_seconds": time.process_time(),
            "mean_memory_bytes": recorder.mean_memory_bytes(),
            "peak_memory_bytes": machine.peak_memory_bytes(),
        },
        [{"rank": rank} | row for row in bursts.phase_rows()],
        bursts.event_rows(),
        recorder.interval_cpu_seconds(),
        origin_ns,
        samples,
        energy,
    )
    shared_codes = np.array([phases.index(phase) for phase in bursts.phases])
    for table in bursts.tables(origin_ns):
        ranks = np.full(len(table["phase"]), rank, np.int32)
        yield {"rank": ranks} | table | {"phase": shared_codes[table["phase"]]}
    yield None


def _receive(comm: MPI.Intracomm, source: int) -> Iterator[_Report | Table | None]:
    return iter(lambda: comm.recv(source=source), None)


def _add_report(gathered: Gathered, report: _Report) -> None:
    gathered.ranks.append(report.rank)
    gathered.rank_phases += report.phases
    gathered.events |= {tuple(row.values()): row for row in report.events}
    if report.samples:
        gathered.writer.add_samples(report.rank["node"], report.samples, report.origin_ns)


def _totals(gathered: Gathered, has_all_processes: bool) -> Row:
    cpu_seconds = sum(rank["cpu_seconds"] for rank in gathered.ranks)
    return {
        "bursts": gathered.writer.tables["bursts"].rows,
        "counter_source": "+".join(sorted({rank["counter_source"] for rank in gathered.ranks})),
        "cpu_seconds": cpu_seconds if has_all_processes else None,
        "peak_rank_memory_bytes": max(rank["peak_memory_bytes"] for rank in gathered.ranks),
    }


def _counter_notes(gathered: Gathered, recorder: Recorder) -> list[str]:
    threads = recorder.blas["blas_threads"]
    if threads in (None, 1) or not any(event["counted"] for event in gathered.events.values()):
        return []
    return [f"BLAS has {threads} threads, and the counters see only the one that calls MPI"]
