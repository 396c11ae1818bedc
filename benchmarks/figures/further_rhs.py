"""Measure the time to solve for one more right-hand side, divided by that of the factorisation.

The script times LU and IMe in double and in mixed precision, and takes each ratio within a round.
Run it from the checkout's root:

    mpiexec -n 2 python -m mpi4py -m benchmarks.figures.further_rhs
"""

import time
from collections import defaultdict
from itertools import product

import click
import numpy as np
from mpi4py import MPI

from solvemeter.benchmarks.peers.compare import paired_ratio
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.solving import factor
from solvemeter.solvers.systems.generated import GeneratedSystem


class _Stopwatch(Observer):
    """An observer that notes when each phase first begins."""

    def __init__(self) -> None:
        self.began_seconds: dict[str, float] = {}

    def enter_phase(self, name: str) -> None:
        self.began_seconds.setdefault(name, time.perf_counter())


def one_round(solver: str, precision: str, size: int, comm: MPI.Intracomm) -> tuple[float, float]:
    """Return the seconds of one factorisation, and of one solve with its factors.

    The time to generate the matrix is left out. The solve's time includes the check of x, and the
    factorisation's includes the random projections of the matrix that this check needs.
    """
    watch, b = _Stopwatch(), np.random.default_rng(0).uniform(-1, 1, size)
    factors = factor(
        GeneratedSystem(size), comm, solver=solver, precision=precision, observer=watch
    )
    factored = time.perf_counter()
    factors.solve(b)
    return factored - watch.began_seconds["solve"], time.perf_counter() - factored


@click.command(help=__doc__)
@click.option("--size", default=7680, show_default=True)
@click.option("--rounds", default=9, show_default=True)
def main(size: int, rounds: int) -> None:
    comm, timings = MPI.COMM_WORLD, defaultdict(list)
    for _, precision, solver in product(range(rounds), ("double", "mixed"), ("lu", "ime")):
        timings[f"{solver}, {precision}"].append(one_round(solver, precision, size, comm))
    for name, pairs in timings.items() if comm.rank == 0 else ():
        factoring, solving = zip(*pairs, strict=True)
        print(f"{name:<14}a further solve / the factorisation: {paired_ratio(solving, factoring)}")


if __name__ == "__main__":
    main()
