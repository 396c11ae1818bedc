"""Show how a replayed rate depends on the number of ranks that shared a core in the recording.

The same solves are recorded on each given number of cores, and replayed with a core for each rank.
A faultless replay would give the same rates every time. With a core for each rank, the solves are
really run instead. The script starts mpiexec itself. Run it from the checkout's root:

    python -m benchmarks.figures.crowding --grid 8 8 --hpl xhpl 16 4 2
"""

import math
import tempfile
from pathlib import Path

import click

from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.benchmarks.peers.compare import TITLES, share_blas_kernel
from solvemeter.benchmarks.peers.competitors import Case, Timing
from solvemeter.benchmarks.peers.hpl import Hpl, find_hpl
from solvemeter.benchmarks.run.hpl_dat import HplVariant
from solvemeter.flops import nominal_flops
from solvemeter.harness import machine

from .measuring import median_with_range
from .replays import NETWORK, Point, confined_to, time_solves

_SIZE, _BLOCK, _SOLVERS = 5280, 64, ("lu", "ime", "scalapack")
_HPL_SETTING = Timing(0, _BLOCK, None, None, HplVariant(depth=1))


@click.command(help=__doc__)
@click.option("--grid", nargs=2, default=(8, 8), show_default=True, help="Its rows and columns.")
@click.option("--hpl", "hpl_program", help="The HPL executable.")
@click.option("--rounds", default=3, show_default=True)
@click.argument("cores", nargs=-1, required=True, type=click.IntRange(1, machine.usable_cores()))
def main(grid: tuple[int, int], hpl_program: str | None, rounds: int, cores: list[int]) -> None:
    share_blas_kernel(machine.blas().blas_kernel)
    rows = []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        hpl = Hpl(find_hpl(hpl_program), (), Path(folder).absolute())
        for count in cores:
            is_replayed = count < math.prod(grid)
            with confined_to(count):
                rates = _rates(hpl, grid, rounds, is_replayed)
            title = f"Replayed from {count} cores" if is_replayed else "Run"
            rows.append([title, *map(median_with_range, rates)])
    print_table(["Gflop/s", *(TITLES[name] for name in (*_SOLVERS, "hpl"))], rows)


def _rates(hpl: Hpl, grid: tuple[int, int], rounds: int, is_replayed: bool) -> list[list[float]]:
    """Return the rates in Gflop/s of each solver and then of HPL, in every round."""
    points = time_solves([Point(n, _SIZE, grid, _BLOCK) for n in _SOLVERS] * rounds, is_replayed)
    gigaflop = nominal_flops(_SIZE) / 1e9
    rates = [[gigaflop / p.seconds for p in points if p.solver == name] for name in _SOLVERS]
    case = Case(_SIZE, grid, "double", NETWORK if is_replayed else None)
    return [*rates, [hpl.repeat(case, [_HPL_SETTING])[0].gflops for _ in range(rounds)]]


if __name__ == "__main__":
    main()
