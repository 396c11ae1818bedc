"""Simulate what protection costs on more ranks than there are cores, by replaying recorded solves.

Every rank, spares included, gets a core to itself in the replay. The script starts mpiexec itself.
Run it from the checkout's root:

    python -m benchmarks.figures.protection_at_scale phases
    python -m benchmarks.figures.protection_at_scale overhead
"""

from itertools import product

import click

from solvemeter.analysis.traces.span import EVERYTHING, Selection
from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.benchmarks.peers.compare import paired_ratio

from .measuring import median_with_range, recorded_run
from .replays import replayed_seconds

_PHASES = {"lu": ("encode", "checkpoint", "recover"), "ime": ("encode", "recover")}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--size", default=7680, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def phases(size: int, rounds: int) -> None:
    """Time the encoding, the checkpoints and one recovery on 4, 16 and 64 compute ranks."""
    sides, milliseconds = (2, 4, 8), dict[tuple[str, str, int], list[float]]()
    for _, solver, side in product(range(rounds), _PHASES, sides):
        grid, faults = (side, side), ("0@0.375",)
        with recorded_run(solver=solver, size=size, grid=grid, tolerance=1, faults=faults) as path:
            for phase in _PHASES[solver]:
                seconds = replayed_seconds(path, Selection(phase))
                milliseconds.setdefault((solver, phase, side), []).append(1e3 * seconds)
    rows = [
        [solver, phase, *(median_with_range(milliseconds[solver, phase, side]) for side in sides)]
        for solver in _PHASES
        for phase in _PHASES[solver]
    ]
    print_table(["Solver", "Phase", *(f"Simulated ms on {s}x{s}" for s in sides)], rows)


@main.command()
@click.option("--size", default=15840, show_default=True)
@click.option("--side", default=8, show_default=True, help="The grid's rows and columns.")
@click.option("--rounds", default=6, show_default=True)
def overhead(size: int, side: int, rounds: int) -> None:
    """Compare IMe's time with a tolerance of 1 and with none."""
    seconds: dict[int, list[float]] = {0: [], 1: []}
    grid = side, side
    for number in range(rounds):
        for tolerance in (1, 0) if number % 2 else (0, 1):
            with recorded_run(solver="ime", size=size, grid=grid, tolerance=tolerance) as path:
                seconds[tolerance].append(replayed_seconds(path, EVERYTHING))
    print(f"Simulated seconds without protection: {median_with_range(seconds[0])}")
    print(f"Simulated time with a tolerance of 1 over that: {paired_ratio(seconds[1], seconds[0])}")


if __name__ == "__main__":
    main()
