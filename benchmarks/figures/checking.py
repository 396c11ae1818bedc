"""Measure the cost of verifying x, as the time of the phase `verify` divided by that of the solve.

The script solves a generated system and a stored copy of it in memory, in double and in mixed
precision. Run it from the checkout's root:

    mpiexec -n 2 python -m mpi4py -m benchmarks.figures.checking
"""

import time
from collections import defaultdict
from itertools import product

import click
import numpy as np
from mpi4py import MPI

from solvemeter.benchmarks.peers.compare import paired_ratio
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.solving import solve
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.generated import GeneratedSystem
from solvemeter.solvers.systems.stored import StoredSystem


class _PhaseClock(Observer):
    """An observer that adds up the wall time of each phase."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase, self._began = "generate", time.perf_counter()

    def enter_phase(self, name: str) -> None:
        now = time.perf_counter()
        self.seconds[self._phase] += now - self._began
        self._phase, self._began = name, now


@click.command(help=__doc__)
@click.option("--size", default=7680, show_default=True)
@click.option("--rounds", default=9, show_default=True)
def main(size: int, rounds: int) -> None:
    comm, everything = MPI.COMM_WORLD, np.arange(size)
    generated = GeneratedSystem(size)
    matrix = generated.entries(everything, everything)
    stored = StoredSystem(matrix, matrix @ generated.known_solution())
    systems: dict[str, System] = {"generated": generated, "stored": stored}
    solving, checking = defaultdict(list), defaultdict(list)
    for _, precision, kind in product(range(rounds), ("double", "mixed"), systems):
        clock = _PhaseClock()
        solve(systems[kind], comm, precision=precision, observer=clock)
        clock.enter_phase("end")
        solving[precision, kind].append(clock.seconds["solve"] + clock.seconds["refine"])
        checking[precision, kind].append(clock.seconds["verify"])
    for (precision, kind), seconds in solving.items() if comm.rank == 0 else ():
        print(f"{precision}, {kind}")
        print(f"  verify / solve: {paired_ratio(checking[precision, kind], seconds)}")
        print(
            f"  solve / generated solve: {paired_ratio(seconds, solving[precision, 'generated'])}"
        )


if __name__ == "__main__":
    main()
