"""Measure the time and memory of the exports for trace viewers, on long runs.

The runs are synthetic, and have four counters. In those with messages, each rank sends to the next
in a ring, with one message for every two bursts. Run it from the checkout's root:

    python -m benchmarks.figures.exporting
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np

from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.harness.records.configuration import ProgramConfig
from solvemeter.harness.records.result import EventRow, ParallelResult, Provenance, SiteRow
from solvemeter.harness.storage.hdf5 import Table, named_codes
from solvemeter.harness.storage.run_file import create_run_file

from .measuring import measure_command, median_with_range

_EVENTS = ("PAPI_TOT_INS", "PAPI_TOT_CYC", "PAPI_L3_TCM", "PAPI_BR_MSP")
_CALLS = "MPI_Isend", "MPI_Recv"
_SUFFIXES = {"perfetto": ".pftrace", "otf2": ".otf2", "paraver": ".prv"}
_SLOT_SECONDS, _RANKS_PER_NODE = 1e-4, 8


def write_ring(path: Path, bursts: int, ranks: int, has_messages: bool) -> None:
    """Write a run whose ranks send to the next one and receive from the one before, by turns."""
    count, random = bursts // ranks // 2 * 2, np.random.default_rng(0)
    with create_run_file(path) as writer:
        for rank in range(ranks):
            writer.append("bursts", own := _bursts_of(rank, count, random))
            if has_messages:
                writer.append("messages", _messages_of(rank, (rank + 1) % ranks, own))
        if has_messages:
            writer.append("communicators", {"size": [ranks], "members": [f"0-{ranks - 1}"]})
        writer.add_rows([SiteRow(), *(SiteRow("shift", "ring.c", line) for line in (10, 11))])
        nodes = [{"rank": rank, "node": f"n{rank // _RANKS_PER_NODE}"} for rank in range(ranks)]
        writer.tables["ranks"].append_rows(nodes)
        writer.add_rows([EventRow(event, "made up", True, "") for event in _EVENTS])
        result = ParallelResult(status="completed", ranks=ranks, bursts=count * ranks)
        writer.add_records(ProgramConfig(command=(), parameters={}), Provenance(), result)


def _bursts_of(rank: int, count: int, random: np.random.Generator) -> Table:
    """Return a rank's bursts, each of which shares a slot of fixed length with its call."""
    slots, seconds = np.arange(count), random.uniform(0.1, 0.9, count) * _SLOT_SECONDS
    bursts: Table = {
        "rank": np.full(count, rank, np.int32),
        "thread": np.zeros(count, np.int16),
        "phase": named_codes(slots >= count // 10, ("set-up", "sweep")),
        "start_seconds": slots * _SLOT_SECONDS,
        "end_seconds": slots * _SLOT_SECONDS + seconds,
        "call": named_codes(slots % 2, _CALLS),
        "call_seconds": _SLOT_SECONDS - seconds,
        "call_bytes": np.full(count, 4096.0),
        "site": (slots % 2 + 1).astype(np.int32),
    }
    return bursts | {
        f"counters/{event}": random.lognormal(11, 1, count).round() for event in _EVENTS
    }


def _messages_of(source: int, target: int, bursts: Table) -> Table:
    count = len(bursts["rank"])
    slots = np.arange(0, count, 2)
    alike = {"source": source, "target": target, "tag": 7, "communicator": 0, "bytes": 4096}
    alike |= {"synchronous": False, "packed": False}
    return {
        **{name: np.full(len(slots), value) for name, value in alike.items()},
        "send_seconds": bursts["end_seconds"][slots],
        "receive_seconds": (slots + 2) * _SLOT_SECONDS,
        "send_burst": source * count + slots,
        "send_done_burst": source * count + slots + 1,
        "receive_burst": target * count + slots + 1,
        "receive_done_burst": target * count + slots + 1,
    }


@click.command(help=__doc__)
@click.option("--bursts", "counts", multiple=True, default=[2 * 10**6])
@click.option("--ranks", default=64, show_default=True)
@click.option("--rounds", default=5, show_default=True)
def main(counts: list[int], ranks: int, rounds: int) -> None:
    rows = []
    for count, has_messages in ((each, has) for each in counts for has in (False, True)):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            run = Path(folder, "run.h5")
            # A child's peak memory starts from its parent's, so write in another process.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_ring, run, count, ranks, has_messages).result()
            for name, suffix in _SUFFIXES.items():
                words = "export", name, run, "-o", Path(folder, name + suffix), "--force"
                costs = [measure_command(*words) for _ in range(rounds)]
                cells = (median_with_range([cost[i] for cost in costs]) for i in (0, 1))
                rows.append([f"export {name}", count, count // 2 * has_messages, *cells])
    print_table(["Command", "Bursts", "Messages", "Seconds", "Peak GB"], rows)


if __name__ == "__main__":
    main()
