"""Measure the time that LU and IMe spend on checking for silent errors, as a part of the solve.

The solves write a checkpoint to disk after each quarter, so they check the whole matrix each time.
Writing is left out of the solve time here. The check at the end is the verification, which the
script `checking` measures. Run it from the checkout's root:

    mpiexec -n 2 python -m mpi4py -m benchmarks.figures.silent_errors
"""

import tempfile
import time
from collections import defaultdict
from itertools import product

import click
from mpi4py import MPI

from solvemeter import Checkpointing, GeneratedSystem, Observer, solve

from .measuring import median_with_range


class _Clock(Observer):
    """An observer that adds up the wall time of the checks, and of each phase without them."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._phase, self._part, self._began = "generate", "", time.perf_counter()

    def enter_phase(self, name: str) -> None:
        self.enter_part("other")
        self._phase = name

    def enter_part(self, name: str, step: int | None = None) -> None:
        now = time.perf_counter()
        self.seconds["check" if self._part == "check" else self._phase] += now - self._began
        self._part, self._began = name, now


@click.command(help=__doc__)
@click.option("--size", default=7680, show_default=True)
@click.option("--rounds", default=5, show_default=True)
def main(size: int, rounds: int) -> None:
    comm, shares = MPI.COMM_WORLD, defaultdict(list)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        saving = Checkpointing(directory=comm.bcast(folder), force=True)
        for _, solver in product(range(rounds), ("lu", "ime")):
            clock = _Clock()
            solve(GeneratedSystem(size), comm, solver=solver, checkpointing=saving, observer=clock)
            shares[solver].append(100 * clock.seconds["check"] / clock.seconds["solve"])
        comm.Barrier()
    for solver, percents in shares.items() if comm.rank == 0 else ():
        print(f"{solver}: checks / steps: {median_with_range(percents)} %")


if __name__ == "__main__":
    main()
