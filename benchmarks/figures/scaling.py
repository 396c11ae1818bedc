"""Messages, bytes, work and memory of each rank as the job grows, from the recorded MPI calls."""

import math
from statistics import fmean

import click

from solvemeter.benchmarks.cli.printing import number, print_table
from solvemeter.benchmarks.figures.runs import run_once


def measure(solver: str, size: int, block: int, side: int) -> list[str]:
    run = run_once(solver=solver, size=size, block=block, grid=(side, side))
    ranks = [row for row in run.rows("rank_phases") if row["phase"] == "solve"]
    calls, sent_bytes, cpu_seconds = (
        [row[key] for row in ranks]
        for key in ("mpi_calls", "mpi_buffer_bytes", "useful_cpu_seconds")
    )
    memory_bytes = [row["peak_memory_bytes"] for row in run.rows("ranks")]
    figures = (
        side**2,
        max(calls),
        max(sent_bytes) / 1e6,
        max(sent_bytes) / (8 * size**2 / math.sqrt(side**2)),
        cpu_seconds[0] / fmean(cpu_seconds),
        memory_bytes[0] / 1e6,
        max(memory_bytes) / 1e6,
    )
    return [solver, *map(number, figures)]


@click.command()
@click.option("--size", default=4608, show_default=True)
@click.option("--block", default=64, show_default=True)
def main(size: int, block: int) -> None:
    headings = ["Solver", "Ranks", "Most calls", "Most MB", "/ (8n²/√p)", "Rank 0's CPU / mean"]
    rows = [measure(solver, size, block, side) for solver in ("lu", "ime") for side in (2, 4, 6)]
    print_table([*headings, "Rank 0's peak MB", "Largest peak MB"], rows)


if __name__ == "__main__":
    main()
