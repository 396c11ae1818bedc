"""Where an elimination's time goes, by a timer around each of its parts."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import click
from mpi4py import MPI

from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.benchmarks.peers.pairing import median_with_interval
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.elimination.catch_up import CatchUp
from solvemeter.solvers.elimination.panel import Panels
from solvemeter.solvers.elimination.pipeline import Pipeline
from solvemeter.solvers.methods import ime, lu
from solvemeter.solvers.methods.factorisation import Factorisation
from solvemeter.solvers.solving import solve
from solvemeter.solvers.systems.generated import GeneratedSystem

_SOLVERS = ("lu", "ime")
_FUNCTIONS_BY_PART: dict[str, list[tuple[object, str]]] = {
    "Updates": [(Pipeline, "update")],
    "Catch-ups": [(CatchUp, "negated_product"), (ime, "subtract_rows")],
    "Panels": [(Panels, "launch")],
    "Triangular solves": [(lu, "solve_unit_lower"), (ime, "solve_unit_lower")],
    "Row swaps": [(Pipeline, "swap")],
    "Waiting and polling": [(messages, "complete"), (messages, "progress")],
    "The rest": [(Factorisation, "eliminate")],
}


class PartTimers:
    """A part's time leaves out that of the parts that it calls."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    def around(self, function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            began, counted_before = time.perf_counter(), sum(self.seconds.values())
            result = function(*arguments, **options)
            counted_within = sum(self.seconds.values()) - counted_before
            self.seconds[part] += time.perf_counter() - began - counted_within
            return result

        return timed


@click.command()
@click.option("--size", default=7680, show_default=True)
@click.option("--rounds", default=21, show_default=True)
def main(size: int, rounds: int) -> None:
    """Run under mpiexec. Each figure is the ranks' mean, in per cent of LU's time in its round."""
    comm, timers = MPI.COMM_WORLD, PartTimers()
    for part, functions in _FUNCTIONS_BY_PART.items():
        for owner, name in functions:
            setattr(owner, name, timers.around(getattr(owner, name), part))

    shares: dict[tuple[str, str], list[float]] = defaultdict(list)
    for number in range(rounds):
        seconds = {}
        for solver in sorted(_SOLVERS, reverse=number % 2 == 1):
            timers.seconds.clear()
            solve(GeneratedSystem(size), comm, solver=solver, grid=(1, comm.size))
            for part in _FUNCTIONS_BY_PART:
                seconds[part, solver] = comm.allreduce(timers.seconds[part])
            seconds["All", solver] = sum(seconds[part, solver] for part in _FUNCTIONS_BY_PART)
        for cell, value in seconds.items():
            shares[cell].append(100 * value / seconds["All", "lu"])

    if comm.rank == 0:
        rows = (
            [part, *(str(median_with_interval(shares[part, solver])) for solver in _SOLVERS)]
            for part in [*_FUNCTIONS_BY_PART, "All"]
        )
        print_table(["Part", "LU", "IMe"], rows)


if __name__ == "__main__":
    main()
