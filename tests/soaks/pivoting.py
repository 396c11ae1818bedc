"""A comparison of the backward errors of tournament and partial pivoting, without refinement.

The systems are the classic hard matrices, seeded ones of hard families, random ones and any given
files. The ranks form one process column. The results are in docs/explanation/performance.md. Run it
from the checkout's root:

    PYTHONPATH=tests mpiexec -n 12 python -m mpi4py -m tests.soaks.pivoting [MATRIX ...]
"""

from itertools import product
from pathlib import Path

import click
import numpy as np
import scipy.io
from mpi4py import MPI

from solvemeter.benchmarks.cli.printing import print_table

from benchmarks.figures.measuring import median_with_range
from support import hard_matrices as hard


@click.command(help=__doc__)
@click.option("--drawn", default=200, show_default=True, help="The number of seeded matrices.")
@click.argument("matrices", nargs=-1, type=Path)
def main(drawn: int, matrices: tuple[Path, ...]) -> None:
    draw, rows = np.random.default_rng(0), []
    groups = {
        "Classic": (hard.CLASSICS.values(), (2, 8)),
        "Seeded, hard": ([hard.draw_matrix(draw)[1] for _ in range(drawn)], (2,)),
        "Random, n = 1500": (draw.uniform(-1, 1, (3, 1500, 1500)), (32, 96)),
        "Files": ([scipy.io.mmread(path).toarray() for path in matrices], (8, 32)),
    }
    for (title, (systems, blocks)), solver in product(groups.items(), ("lu", "ime")):
        errors = [
            hard.errors_by_pivoting(a, MPI.COMM_WORLD, solver, block)
            for a, block in product(systems, blocks)
        ]
        if not errors:
            continue
        tournament, partial = np.maximum(errors, np.finfo(float).eps / 2).T
        solved = np.isfinite(tournament) & np.isfinite(partial)
        ratios = median_with_range(tournament[solved] / partial[solved])
        without_x = (int(np.isinf(each).sum()) for each in (tournament, partial))
        rows.append([title, solver, len(errors), ratios, *without_x])
    if MPI.COMM_WORLD.rank == 0:
        headings = ["Matrices", "Solver", "Solves", "Tournament's error over partial's"]
        print_table([*headings, "No x: tournament", "No x: partial"], rows)


if __name__ == "__main__":
    main()
