"""Measure LU on two cores against their arithmetic peak, against IMe, and with threads for ranks.

The solves have the default block size. The script needs mpicc, and starts mpiexec itself. Run it
from the checkout's root:

    python -m benchmarks.figures.peak
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.benchmarks.peers.compare import paired_ratio

from .bench import Bench
from .measuring import run_once


@click.command(help=__doc__)
@click.option("--size", default=7680, show_default=True)
@click.option("--rounds", default=15, show_default=True)
@click.option("--block", type=int, help="Another block size for all the solves.")
def main(size: int, rounds: int, block: int | None) -> None:
    def solve_gflops(**settings: Any) -> float:
        gflops = run_once(size=size, block=block, **settings).solve.gflops
        assert gflops
        return gflops

    rates = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), ".openmpi")
        loop = bench.build("fma_peak.c", "-march=native")
        programs: dict[str, Callable[[], float]] = {
            "peak": lambda: float(bench.run(2, [loop], None).split("gflops")[1]),
            "ime": partial(solve_gflops, solver="ime", grid=(1, 2)),
            "lu": partial(solve_gflops, grid=(1, 2)),
            "threads": partial(solve_gflops, grid=(1, 1), threads=2),
        }
        for number in range(rounds):
            for name in reversed(programs) if number % 2 else programs:
                rates[name].append(programs[name]())
    ratios = {
        "LU's rate over the peak of fused multiply-adds": ("lu", "peak"),
        "IMe's time over LU's": ("lu", "ime"),
        "LU's rate with one rank of two threads, over two ranks": ("threads", "lu"),
    }
    rows = ([text, str(paired_ratio(rates[a], rates[b]))] for text, (a, b) in ratios.items())
    print_table(["Ratio", "Median"], rows)


if __name__ == "__main__":
    main()
