"""Measure the time and memory of `export paraver` and `report`, as a run's bursts grow in number.

The runs are synthetic, and have four counters. Run it from the checkout's root:

    python -m benchmarks.figures.streaming
"""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np

from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.harness.records.configuration import ProgramConfig
from solvemeter.harness.records.result import EventRow, ParallelResult, Provenance
from solvemeter.harness.storage.hdf5 import Table, named_codes
from solvemeter.harness.storage.run_file import create_run_file

from .measuring import measure_command, median_with_range

_EVENTS = ("PAPI_TOT_INS", "PAPI_TOT_CYC", "PAPI_L3_TCM", "PAPI_BR_MSP")
_CALLS, _PHASES = ("MPI_Allreduce", "MPI_Isend", "MPI_Wait"), ("set-up", "sweep")
_RANKS_PER_NODE = 8


def write_synthetic_run(path: Path, bursts: int, ranks: int) -> None:
    """Write a result file with about `bursts` random bursts, divided evenly among `ranks` ranks."""
    random = np.random.default_rng(0)
    with create_run_file(path) as writer:
        for rank in range(ranks):
            writer.tables["bursts"].append(_bursts_of(rank, bursts // ranks, random))
        nodes = [{"rank": rank, "node": f"n{rank // _RANKS_PER_NODE}"} for rank in range(ranks)]
        writer.tables["ranks"].append_rows(nodes)
        writer.add_rows([EventRow(event, "made up", True, "") for event in _EVENTS])
        result = ParallelResult(status="completed", ranks=ranks, bursts=bursts // ranks * ranks)
        writer.add_records(ProgramConfig(command=(), parameters={}), Provenance(), result)


def _bursts_of(rank: int, count: int, random: np.random.Generator) -> Table:
    instructions = random.lognormal(11, 1, count).round()
    misses, mispredictions = (instructions * random.uniform(0, 0.01, (2, count))).round()
    cycles = (0.4 * instructions + 60 * misses + 15 * mispredictions).round()
    seconds, call_seconds = cycles / 2e9, random.exponential(1e-5, count)
    ends = np.cumsum(seconds + call_seconds) - call_seconds
    counts = zip(_EVENTS, (instructions, cycles, misses, mispredictions), strict=True)
    return {
        "rank": np.full(count, rank, np.int32),
        "thread": np.zeros(count, np.int16),
        "phase": named_codes(np.arange(count) >= count // 10, _PHASES),
        "start_seconds": ends - seconds,
        "end_seconds": ends,
        "call": named_codes(random.integers(len(_CALLS), size=count), _CALLS),
        "call_seconds": call_seconds,
    } | {f"counters/{event}": values for event, values in counts}


@click.command(help=__doc__)
@click.option("--bursts", "counts", multiple=True, default=[2 * 10**6, 20 * 10**6])
@click.option("--ranks", default=64, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(counts: list[int], ranks: int, rounds: int) -> None:
    rows = []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        run, output = Path(folder, "run.h5"), ("-o", Path(folder, "output"), "--force")
        for count in counts:
            # A child's peak memory starts from its parent's, so write in another process.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_synthetic_run, run, count, ranks).result()
            for command in ("export paraver", "report"):
                costs = [measure_command(*command.split(), run, *output) for _ in range(rounds)]
                cells = (median_with_range([cost[i] for cost in costs]) for i in (0, 1))
                rows.append([command, count, run.stat().st_size / 1e9, *cells])
    print_table(["Command", "Bursts", "File GB", "Seconds", "Peak GB"], rows)


if __name__ == "__main__":
    main()
