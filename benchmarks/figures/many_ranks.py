"""Plot the rates of LU, IMe, ScaLAPACK and HPL against the number of ranks, up to 576.

Two ranks are really run. Square grids of up to 100 ranks are replayed. The model of
`solvers/distribution/cost_model.py`, fitted to each program's replays, gives the rest. The script
starts mpiexec itself. Run it from the checkout's root:

    python -m benchmarks.figures.many_ranks record --hpl xhpl many-ranks.json
    python -m benchmarks.figures.many_ranks plot many-ranks.json docs/images/many-ranks.png
"""

import json
import tempfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import click
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from solvemeter.analysis.report import drawing
from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.benchmarks.peers.compare import TITLES
from solvemeter.benchmarks.peers.competitors import Case, Competitor, MeasuredSolver
from solvemeter.benchmarks.peers.hpl import Hpl, find_hpl
from solvemeter.flops import nominal_flops

from .measuring import median_with_range
from .replays import NETWORK, Point, fit_costs, percent_errors, read_points, record_and_replay

_BLOCKS = {"lu": (48, 96), "ime": (48, 96), "scalapack": (24, 48), "hpl": (32, 64, 96)}
#: The figure shows the last size, and the first only helps the fit.
_SIZES = (2640, 5280)
_RUN_GRID, _REPLAYED_SIDES, _MODELLED_SIDES = (1, 2), (2, 4, 6, 8, 10), range(2, 25)
#: The check fits the model to this many ranks or fewer, and tests it on the rest.
_FITTED_RANKS = 36


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--hpl", "hpl_program", help="The HPL executable.")
@click.argument("output", type=Path)
def record(hpl_program: str | None, output: Path) -> None:
    """Run or replay the solves, and save their times in OUTPUT."""
    points: list[Point] = []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        scratch = Path(folder).absolute()
        hpl = Hpl(find_hpl(hpl_program), (), scratch)
        for name, blocks in _BLOCKS.items():
            program = hpl if name == "hpl" else MeasuredSolver(name, scratch)
            case = Case(_SIZES[-1], _RUN_GRID, "double")
            points += _timed(name, program, case, (*blocks, 192))
        for side in _REPLAYED_SIDES:
            ours = product(_SIZES, ("lu", "ime", "scalapack"))
            grid = side, side
            points += record_and_replay([Point(s, n, grid, b) for n, s in ours for b in _BLOCKS[s]])
            for size in _SIZES:
                points += _timed("hpl", hpl, Case(size, grid, "double", NETWORK), _BLOCKS["hpl"])
            output.write_text(json.dumps(points))


def _timed(name: str, program: Competitor, case: Case, blocks: Sequence[int]) -> list[Point]:
    """Return a program's time at each block size, with the best of its other settings."""
    timings, gigaflop = program.explore(case, blocks), nominal_flops(case.size) / 1e9
    rates = {block: max(t.gflops for t in timings if t.block == block) for block in blocks}
    return [Point(name, case.size, case.grid, b, gigaflop / rate) for b, rate in rates.items()]


@main.command()
@click.argument("recorded", type=Path)
@click.argument("image", type=Path)
def plot(recorded: Path, image: Path) -> None:
    """Check the model on the larger replays, and draw the figure into IMAGE."""
    points, rows = read_points(recorded.read_text()), []
    figure, (axes,) = drawing.new_figure(row_inches=4.6)
    for number, name in enumerate(_BLOCKS):
        own = [point for point in points if point.solver == name]
        rows.append([TITLES[name], *_draw_program(axes, own, drawing.colour(number))])
    ticks = [2, *(side**2 for side in (*_REPLAYED_SIDES, 16, 24))]
    axes.set(xscale="log", xlabel="Ranks", ylabel="Gflop/s (simulated above 2 ranks)")
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.set_title(f"n = {_SIZES[-1]}, double precision, each program at its best block size")
    drawing.logarithmic(axes, "y")
    key = {TITLES[name]: Line2D([], [], color=drawing.colour(i)) for i, name in enumerate(_BLOCKS)}
    key["run"] = Line2D([], [], color="black", linestyle="", marker="s")
    key["replayed"] = Line2D([], [], color="black", linestyle="", marker="o", fillstyle="none")
    key["modelled"] = Line2D([], [], color="black", linestyle="--")
    drawing.outside_legend(figure, list(key.values()), list(key))
    figure.savefig(image)
    headings = f"Model's error above {_FITTED_RANKS} ranks (%)", "Modelled Gflop/s on 576"
    print_table(["Program", "Run on 2", "Replayed on 64", *headings], rows)


def _draw_program(axes: Axes, points: list[Point], colour: str) -> list[object]:
    """Draw one program's runs, replays and model, and return its cells of the printed table."""
    size, solver = _SIZES[-1], points[0].solver
    replays = [point for point in points if point.grid != _RUN_GRID]
    few = [point for point in replays if point.ranks <= _FITTED_RANKS]
    errors = percent_errors([point for point in replays if point not in few], fit_costs(few))
    costs, gigaflop = fit_costs(replays), nominal_flops(size) / 1e9

    best: dict[int, float] = {}
    for point in filter(lambda point: point.size == size, points):
        best[point.ranks] = max(best.get(point.ranks, 0), gigaflop / point.seconds)
    modelled = []
    for side in _MODELLED_SIDES:
        tried = (Point(solver, size, (side, side), block) for block in _BLOCKS[solver])
        modelled.append(gigaflop / min(point.modelled_seconds(costs) for point in tried))
    ranks, rates = np.square(_MODELLED_SIDES), list(best.values())
    axes.plot(ranks, modelled, "--", color=colour)
    axes.plot(list(best)[:1], rates[:1], "s", color=colour)
    axes.plot(list(best)[1:], rates[1:], "o", color=colour, fillstyle="none")
    return [rates[0], best[64], median_with_range(errors), modelled[-1]]


if __name__ == "__main__":
    main()
