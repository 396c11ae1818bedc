"""Check the model that chooses the grid and the block size, against replays of LU and IMe.

Every solve is recorded on shared cores, and replayed with a core for each rank, so all times here
are simulated. The script starts mpiexec itself. Run it from the checkout's root:

    python -m benchmarks.figures.shapes record shapes.json
    python -m benchmarks.figures.shapes check shapes.json
"""

import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple
from itertools import product
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from scipy.optimize import least_squares

from solvemeter.analysis.traces.replay import Network
from solvemeter.analysis.traces.span import Selection
from solvemeter.analysis.traces.what_if import predict_time
from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.solvers.distribution import cost_model
from solvemeter.solvers.distribution.cost_model import Algorithm, Costs
from solvemeter.solvers.distribution.shapes import modelled_seconds

from .measuring import median_with_range

ALGORITHMS = {
    "lu": Algorithm(),
    "ime": Algorithm(has_catch_ups=True),
    "scalapack": Algorithm(has_look_ahead=False, has_tournaments=False),
    "hpl": Algorithm(has_tournaments=False),
}
_PROCESS_ROWS = {2: (1, 2), 4: (1, 2), 8: (1, 2, 4), 16: (2, 4, 8), 32: (2, 4), 64: (4, 8, 16)}
_BLOCKS = {1000: (24, 48, 96), 2640: (32, 64, 128), 5280: (48, 96, 192)}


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


def read_points(text: str) -> list[Point]:
    return [Point(name, size, (p, q), *rest) for name, size, (p, q), *rest in json.loads(text)]


def fit_costs(points: Sequence[Point]) -> Costs:
    """Return the costs with which the model has the least relative errors on some points."""

    def errors(logarithms: np.ndarray) -> np.ndarray:
        costs = Costs(*np.exp(logarithms))
        return np.log([point.modelled_seconds(costs) / point.seconds for point in points])

    start = np.log(astuple(Costs()))
    return Costs(*np.exp(least_squares(errors, start, bounds=(start - 7, start + 7)).x))


def percent_errors(points: Sequence[Point], costs: Costs) -> list[float]:
    return [100 * (point.modelled_seconds(costs) / point.seconds - 1) for point in points]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("output", type=Path)
def record(output: Path) -> None:
    """Record and replay the solves, and save their times in OUTPUT."""
    network, replayed = Network(cost_model.LATENCY, cost_model.BANDWIDTH), []
    for ranks, heights in _PROCESS_ROWS.items():
        points = [
            Point(solver, size, (rows, ranks // rows), block)
            for size, rows, solver in product(_BLOCKS, heights, ("lu", "ime"))
            for block in _BLOCKS[size]
        ]
        with tempfile.TemporaryDirectory(dir=".") as folder:
            plan = Launcher.find().plan(Placement(ranks))
            program = [sys.executable, "-m", "mpi4py", "-m", __spec__.name, "solve-each"]
            words = [*plan.command, *program, folder, json.dumps([points[0], *points])]
            click.echo(processes.output_of(words, plan.environment), nl=False)
            for number, point in enumerate(points, 1):  # The first solve only warms up.
                path = Path(folder, f"{number}.h5")
                replay = predict_time(path, network, Selection("solve"), own_cores=True)
                replayed.append(point._replace(seconds=replay.seconds))
        output.write_text(json.dumps(replayed))


@main.command(hidden=True)
@click.argument("folder", type=Path)
@click.argument("points", type=read_points)
def solve_each(folder: Path, points: list[Point]) -> None:
    """Record the solves in one MPI job, since starting many ranks takes longer than a solve."""
    from mpi4py import MPI

    from solvemeter import GeneratedSystem, Session, solve

    for number, (solver, size, grid, block, _) in enumerate(points):
        with Session(folder / f"{number}.h5", counter_source="clocks") as session:
            options = {"solver": solver, "grid": grid, "block": block, "verified": False}
            solve(GeneratedSystem(size), MPI.COMM_WORLD, observer=session, **options)


@main.command()
@click.argument("recorded", type=Path)
def check(recorded: Path) -> None:
    """Compare the model, and its choice among the recorded settings, with the replays."""
    points = read_points(recorded.read_text())
    few, many = ([p for p in points if (p.ranks > 16) == is_many] for is_many in (False, True))
    print(f"Fitted to all {len(points)} replays: {fit_costs(points)}")
    for title, errors in (
        ("Built-in costs", percent_errors(points, Costs())),
        ("Fitted up to 16 ranks, on more", percent_errors(many, fit_costs(few))),
    ):
        mean = np.abs(errors).mean()
        print(f"{title}: errors of {median_with_range(errors)}%, and {mean:.1f}% in mean size")

    problems, rows, losses = defaultdict(list), [], defaultdict(list)
    for point in points:
        problems[point.solver, point.size, point.ranks].append(point)
    for (solver, size, ranks), tried in problems.items():
        best = min(tried, key=lambda point: point.seconds)
        chosen = min(tried, key=lambda point: modelled_seconds(point.size, point.grid, point.block))
        losses[solver].append(chosen.seconds / best.seconds)
        shapes = ("{}x{}, {}".format(*point.grid, point.block) for point in (chosen, best))
        rows.append([solver, size, ranks, *shapes, losses[solver][-1]])
    print_table(["Solver", "n", "Ranks", "Chosen", "Quickest", "Time over the quickest"], rows)
    for solver, own in losses.items():
        print(f"{solver}: the choice takes {median_with_range(own)} times as long as the quickest")


if __name__ == "__main__":
    main()
