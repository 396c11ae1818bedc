"""Plot the rates of LU, IMe, ScaLAPACK and HPL against the number of ranks, up to 576.

Grids that fit the machine's cores are really run. Grids of 4 to 100 ranks are recorded on fewer
cores than ranks, and replayed. The model of `solvers/distribution/cost_model.py`, fitted to each
program's replays, gives the rest. The script starts mpiexec itself. Run it from the checkout's
root:

    python -m benchmarks.figures.many_ranks record --hpl xhpl many-ranks.json
    python -m benchmarks.figures.many_ranks plot many-ranks.json docs/images/many-ranks.png
    python -m benchmarks.figures.many_ranks speed-up
"""

import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import median

import click
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from solvemeter.analysis.report import drawing
from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.benchmarks.peers.compare import TITLES, paired_ratio, share_blas_kernel
from solvemeter.benchmarks.peers.competitors import Case
from solvemeter.benchmarks.peers.hpl import Hpl, find_hpl
from solvemeter.flops import nominal_flops
from solvemeter.harness import machine
from solvemeter.solvers.distribution.shapes import choose_block

from .measuring import median_with_range
from .replays import NETWORK, Point, as_points, confined_to, fit_costs, percent_errors, time_solves

_BLOCKS = {"lu": (48, 96), "ime": (48, 96), "scalapack": (24, 48, 96), "hpl": (32, 64, 96)}
#: The figure shows the last size, and the first only helps the fit.
_SIZES = (2640, 5280)
_GRIDS = (1, 2), (2, 2), (4, 4), (6, 6), (8, 8), (10, 10)
_MODELLED_SIDES, _ROUNDS, _RECORDED_RANKS_PER_CORE = range(2, 25), 3, 8
#: The check fits the model to this many ranks or fewer, and tests it on the rest.
_FITTED_RANKS = 36


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--hpl", "hpl_program", help="The HPL executable.")
@click.argument("output", type=Path)
def record(hpl_program: str | None, output: Path) -> None:
    """Run and replay the solves, and save their times in OUTPUT."""
    share_blas_kernel(machine.blas().blas_kernel)
    points: dict[str, list[Point]] = {"run": [], "replayed": []}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        hpl = Hpl(find_hpl(hpl_program), (), Path(folder).absolute())
        for grid in _GRIDS:
            if (ranks := math.prod(grid)) <= machine.usable_cores():
                points["run"] += _time_programs(hpl, grid, is_replayed=False)
            if ranks > 2:
                with confined_to(max(2, ranks // _RECORDED_RANKS_PER_CORE)):
                    points["replayed"] += _time_programs(hpl, grid, is_replayed=True)
            output.write_text(json.dumps(points))


def _time_programs(hpl: Hpl, grid: tuple[int, int], is_replayed: bool) -> list[Point]:
    """Time each program on a grid at each of its block sizes, and more often at the best."""
    sizes, solvers = _SIZES if is_replayed else _SIZES[-1:], [n for n in _BLOCKS if n != "hpl"]
    tried = [Point(name, n, grid, b) for n in sizes for name in solvers for b in _BLOCKS[name]]
    points = time_solves(tried, is_replayed)
    best = [_quickest(p for p in points if p[:2] == (name, sizes[-1])) for name in solvers]
    points += time_solves(best * (_ROUNDS - 1), is_replayed)
    for size in sizes:
        case = Case(size, grid, "double", NETWORK if is_replayed else None)
        explored = sorted(hpl.explore(case, _BLOCKS["hpl"]), key=lambda timing: timing.gflops)
        timings = list({timing.block: timing for timing in explored}.values())
        for _ in range(_ROUNDS - 1 if size == sizes[-1] else 0):
            timings += hpl.repeat(case, explored[-1:])
        gigaflop = nominal_flops(size) / 1e9
        points += [Point("hpl", size, grid, t.block or 0, gigaflop / t.gflops) for t in timings]
    return points


def _quickest(points: Iterable[Point]) -> Point:
    return min(points, key=lambda point: point.seconds)


@main.command(name="speed-up")
@click.option("--rounds", default=6, show_default=True)
def speed_up(rounds: int) -> None:
    """Replay LU on 16 and on 64 ranks in turn, each with its default block size."""
    size, grids = _SIZES[-1], ((4, 4), (8, 8))
    seconds: dict[tuple[int, int], list[float]] = {grid: [] for grid in grids}
    for number in range(rounds):
        for grid in reversed(grids) if number % 2 else grids:
            (point,) = time_solves([Point("lu", size, grid, choose_block(size, grid))])
            seconds[grid].append(point.seconds)
    print(f"Simulated speed-up from 16 to 64 ranks: {paired_ratio(*seconds.values())}")


@main.command()
@click.argument("recorded", type=Path)
@click.argument("image", type=Path)
def plot(recorded: Path, image: Path) -> None:
    """Check the replays and the model, and draw the figure into IMAGE."""
    saved, columns = json.loads(recorded.read_text()), []
    figure, (axes,) = drawing.new_figure(row_inches=4.6)
    for number, name in enumerate(_BLOCKS):
        runs, replays = (
            [point for point in as_points(saved[kind]) if point.solver == name]
            for kind in ("run", "replayed")
        )
        columns.append(_draw_program(axes, runs, replays, drawing.colour(number)))
    ticks = [*map(math.prod, _GRIDS), 256, 576]
    axes.set(xscale="log", xlabel="Ranks", ylabel="Gflop/s")
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.set_title(f"n = {_SIZES[-1]}, double precision, each program at its best block size")
    drawing.logarithmic(axes, "y")
    key = {TITLES[name]: Line2D([], [], color=drawing.colour(i)) for i, name in enumerate(_BLOCKS)}
    key["Run"] = Line2D([], [], color="black", linestyle="", marker="s", markersize=4)
    key["Replayed"] = Line2D([], [], color="black", linestyle="", marker="o", fillstyle="none")
    key["Modelled"] = Line2D([], [], color="black", linestyle="--")
    drawing.outside_legend(figure, list(key.values()), list(key))
    figure.savefig(image)
    rows = ([title, *(column[title] for column in columns)] for title in columns[0])
    print_table(["Gflop/s", *(TITLES[name] for name in _BLOCKS)], rows)


def _draw_program(
    axes: Axes, runs: list[Point], replays: list[Point], colour: str
) -> dict[str, str]:
    """Draw one program's runs, replays and model, and return its column of the printed table."""
    column: dict[str, str] = {}
    for kind, points, style in ("Run", runs, "s"), ("Replayed", replays, "o"):
        rates = _best_rates(points)
        look = {"markersize": 4} if kind == "Run" else {"markersize": 8, "fillstyle": "none"}
        axes.plot(list(rates), list(map(median, rates.values())), style, color=colour, **look)
        column |= {f"{kind} on {ranks}": median_with_range(each) for ranks, each in rates.items()}

    costs, name, size, modelled = fit_costs(replays), replays[0].solver, _SIZES[-1], []
    for side in _MODELLED_SIDES:
        tried = (Point(name, size, (side, side), block) for block in _BLOCKS[name])
        modelled.append(nominal_flops(size) / 1e9 / min(p.modelled_seconds(costs) for p in tried))
    axes.plot(np.square(_MODELLED_SIDES), modelled, "--", color=colour)
    few = [point for point in replays if point.ranks <= _FITTED_RANKS]
    errors = percent_errors([point for point in replays if point not in few], fit_costs(few))
    column["Modelled on 576"] = f"{modelled[-1]:.3g}"
    return column | {f"Error in % of the time above {_FITTED_RANKS}": median_with_range(errors)}


def _best_rates(points: list[Point]) -> dict[int, list[float]]:
    """Return, by the number of ranks, the rates at the best block size, which has most rounds."""
    rates: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for point in points:
        if point.size == _SIZES[-1]:
            rates[point.ranks][point.block].append(nominal_flops(point.size) / 1e9 / point.seconds)
    return {ranks: max(by_block.values(), key=len) for ranks, by_block in rates.items()}


if __name__ == "__main__":
    main()
