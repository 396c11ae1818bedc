"""Recording and replaying many solves, and fitting the model of their time to the replays.

As a program, this module is the MPI job that records the solves.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from solvemeter.analysis.traces.calls import Calls
from solvemeter.analysis.traces.replay import Network
from solvemeter.analysis.traces.span import Selection
from solvemeter.analysis.traces.what_if import predict_time
from solvemeter.harness import machine
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.solvers.distribution import cost_model
from solvemeter.solvers.distribution.cost_model import Algorithm, Costs

NETWORK = Network(cost_model.LATENCY, cost_model.BANDWIDTH)
# A virtual machine can stall while it hands freed memory back to its host. That would count as the
# CPU time of the next solve.
_KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
ALGORITHMS = {
    "lu": Algorithm(),
    "ime": Algorithm(has_catch_ups=True),
    "scalapack": Algorithm(has_look_ahead=False, has_tournaments=False),
    "hpl": Algorithm(has_tournaments=False),
}


class Point(NamedTuple):
    """The settings of a solve, and its time in seconds."""

    solver: str
    size: int
    grid: tuple[int, int]
    block: int
    seconds: float = 0

    @property
    def ranks(self) -> int:
        return self.grid[0] * self.grid[1]

    def modelled_seconds(self, costs: Costs) -> float:
        shape = self.size, self.grid, self.block
        return cost_model.elimination_seconds(*shape, ALGORITHMS[self.solver], costs)


def as_points(rows: list[list[Any]]) -> list[Point]:
    """Return the points that were saved as rows of JSON."""
    return [Point(name, size, (p, q), *rest) for name, size, (p, q), *rest in rows]


def fit_costs(points: Sequence[Point]) -> Costs:
    """Return the costs that give the least relative errors, with little weight on outliers."""

    def errors(logarithms: np.ndarray) -> np.ndarray:
        costs = Costs(*np.exp(logarithms))
        return np.log([point.modelled_seconds(costs) / point.seconds for point in points])

    start = np.log(astuple(Costs()))
    fit = least_squares(errors, start, bounds=(start - 7, start + 7), loss="soft_l1", f_scale=0.05)
    return Costs(*np.exp(fit.x).tolist())


def percent_errors(points: Sequence[Point], costs: Costs) -> list[float]:
    return [100 * (point.modelled_seconds(costs) / point.seconds - 1) for point in points]


def replayed_seconds(path: Path, selection: Selection) -> float:
    return predict_time(path, NETWORK, selection, own_cores=True).seconds


def _recorded_seconds(path: Path, selection: Selection) -> float:
    return Calls(path, selection).span.seconds


@contextmanager
def confined_to(cores: int) -> Iterator[None]:
    """Let this process, and the jobs that it starts, use at most this many cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(machine.allowed_cores())[:cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def time_solves(points: Sequence[Point], is_replayed: bool = True) -> list[Point]:
    """Return some solves on the same number of ranks, each with its replayed or its real time.

    They share one MPI job, since starting many ranks takes longer than a solve.
    """
    warming_up = points[0]._replace(size=min(points[0].size, 1000))
    with tempfile.TemporaryDirectory(dir=".") as folder:
        plan = Launcher.find().plan(Placement(points[0].ranks))
        program = [sys.executable, "-m", "mpi4py", "-m", __spec__.name]
        words = [*plan.command, *program, folder, json.dumps([warming_up, *points])]
        print(processes.output_of(words, plan.environment | _KEEPING_MEMORY), end="")
        seconds_of = replayed_seconds if is_replayed else _recorded_seconds
        return [
            point._replace(seconds=seconds_of(Path(folder, f"{number}.h5"), Selection("solve")))
            for number, point in enumerate(points, 1)
        ]


def _record_each(folder: Path, points: list[Point]) -> None:
    from mpi4py import MPI

    from solvemeter import GeneratedSystem, Session, solve

    for number, (solver, size, grid, block, _) in enumerate(points):
        with Session(folder / f"{number}.h5", counter_source="clocks") as session:
            options: dict[str, Any] = {"solver": solver, "grid": grid, "block": block}
            system = GeneratedSystem(size)
            solve(system, MPI.COMM_WORLD, observer=session, verified=False, **options)


if __name__ == "__main__":
    _record_each(Path(sys.argv[1]), as_points(json.loads(sys.argv[2])))
