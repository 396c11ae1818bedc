"""Check the model that chooses the grid and the block size, against replays of LU and IMe.

Every solve is recorded on shared cores, and replayed with a core for each rank, so all times here
are simulated. The script starts mpiexec itself. Run it from the checkout's root:

    python -m benchmarks.figures.shapes record shapes.json
    python -m benchmarks.figures.shapes check shapes.json
"""

import json
from collections import defaultdict
from itertools import product
from pathlib import Path

import click
import numpy as np

from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.solvers.distribution.cost_model import Costs
from solvemeter.solvers.distribution.shapes import modelled_seconds

from .measuring import median_with_range
from .replays import Point, as_points, fit_costs, percent_errors, time_solves

_PROCESS_ROWS = {2: (1, 2), 4: (1, 2), 8: (1, 2), 16: (1, 2, 4), 32: (1, 2, 4), 64: (2, 4, 8)}
_BLOCKS = {1000: (24, 48, 96), 2640: (32, 64, 128), 5280: (48, 96, 192)}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("output", type=Path)
def record(output: Path) -> None:
    """Record and replay the solves, and save their times in OUTPUT."""
    replayed: list[Point] = []
    for ranks, heights in _PROCESS_ROWS.items():
        points = [
            Point(solver, size, (rows, ranks // rows), block)
            for size, rows, solver in product(_BLOCKS, heights, ("lu", "ime"))
            for block in _BLOCKS[size]
        ]
        replayed += time_solves(points)
        output.write_text(json.dumps(replayed))


@main.command()
@click.argument("recorded", type=Path)
def check(recorded: Path) -> None:
    """Compare the model, and its choice among the recorded settings, with the replays."""
    points = as_points(json.loads(recorded.read_text()))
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
