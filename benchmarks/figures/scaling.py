"""Measure the MPI calls, bytes, CPU time and memory per rank, on grids of 4, 16 and 64 ranks.

The counts come from the recorded MPI calls of LU and IMe. The script starts mpiexec itself. Run it
from the checkout's root:

    python -m benchmarks.figures.scaling
"""

import math
from statistics import fmean

import click

from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.harness.records.result import RankPhaseRow, RankRow

from .measuring import run_once


def measure(solver: str, size: int, block: int, side: int) -> list[object]:
    """Solve once on a `side` × `side` grid, and return a row of the table that `main` prints.

    The row has the solver, the ranks, the most MPI calls of any rank, the most MPI bytes of any
    rank (in MB, and relative to 8·size²/side), rank 0's CPU time relative to the mean, and the peak
    memory in MB of rank 0 and of the largest rank.
    """
    run = run_once(solver=solver, size=size, block=block, grid=(side, side))
    ranks = [row for row in run.rows(RankPhaseRow) if row.phase == "solve"]
    calls, sent_bytes = [row.mpi_calls for row in ranks], [row.mpi_buffer_bytes for row in ranks]
    cpu_seconds = [row.useful_cpu_seconds for row in ranks]
    memory_bytes = [row.peak_memory_bytes or math.nan for row in run.rows(RankRow)]
    messages = max(calls), max(sent_bytes) / 1e6, max(sent_bytes) / (8 * size**2 / side)
    of_rank_0 = cpu_seconds[0] / fmean(cpu_seconds), memory_bytes[0] / 1e6
    values = side**2, *messages, *of_rank_0, max(memory_bytes) / 1e6
    return [solver, *values]


@click.command(help=__doc__)
@click.option("--size", default=4608, show_default=True)
@click.option("--block", default=64, show_default=True)
def main(size: int, block: int) -> None:
    headings = ["Solver", "Ranks", "Most calls", "Most MB", "/ (8n²/√p)", "Rank 0's CPU / mean"]
    rows = [measure(solver, size, block, side) for solver in ("lu", "ime") for side in (2, 4, 8)]
    print_table([*headings, "Rank 0's peak MB", "Largest peak MB"], rows)


if __name__ == "__main__":
    main()
