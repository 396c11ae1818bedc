"""Compare CG with PETSc's and with the STREAM rate, and measure what its protections cost.

Each ratio is taken within one round. PETSc must be known to pkg-config, and be built for the MPI
that --suffix selects. The script starts mpiexec itself. Run it from the checkout's root:

    python -m benchmarks.figures.cg
"""

import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import click

from solvemeter.harness.launch import processes
from solvemeter.solvers.sparse.plan import DEFAULT_RTOL, PROTECTIONS

from .bench import Bench
from .measuring import median_with_range, run_once

#: For each row, an iteration reads the vectors eight times (p; q, r, D; r, D, x, p), and writes
#: them four times (q; r; x, p).
_VECTOR_BYTES = 8 * (8 + 4)


def solve(side: int, ranks: int, **options: Any) -> tuple[float, int]:
    """Run CG once, and return its solve time and its iterations."""
    result = run_once(solver="cg", poisson=side, grid=(1, ranks), **options).solve
    assert result.status == "passed" and result.solve_seconds and result.iterations
    return result.solve_seconds, result.iterations


def traffic_bytes(side: int) -> float:
    """Return the bytes that one iteration must move, with the matrix as the kernels store it.

    In a line of the cube, the first and the last group of four rows store a column for each value,
    and the others one for four values. `side` must be a multiple of four.
    """
    nonzeros, rows = (3 * side - 2) ** 3, side**3
    columns = nonzeros * (8 + (side - 8) / 4) / side
    return 8 * nonzeros + 4 * (columns + 1.25 * rows) + _VECTOR_BYTES * rows


def numbers_from(output: str) -> list[float]:
    if not (line := re.search(r"^result (.*)", output, re.MULTILINE)):
        raise click.ClickException(f"a program failed: {processes.output_tail(output)}")
    return list(map(float, line[1].split()))


def speed(bench: Bench, petsc: str, triad: str, side: int, ranks: int) -> dict[str, float]:
    """Run PETSc, solvemeter and STREAM once each, and return the ratios by description."""
    words = [petsc, str(side), str(DEFAULT_RTOL)]
    petsc_iterations, petsc_seconds = numbers_from(bench.run(ranks, words, None))
    seconds, iterations = solve(side, ranks)
    (stream_rate,) = numbers_from(bench.run(ranks, [triad], None))
    needed_bytes = traffic_bytes(side)
    return {
        "an iteration's time / PETSc's": seconds / iterations / (petsc_seconds / petsc_iterations),
        "iterations - PETSc's": iterations - petsc_iterations,
        "needed traffic per second / STREAM's": needed_bytes * iterations / seconds / stream_rate,
    }


def protection_costs(side: int, ranks: int, number: int) -> dict[str, float]:
    """Run CG without and with each protection, and return their costs by description.

    `number` is that of the round, which decides the order of the runs. Every third round also has
    a fault, at a moment of its own, and a reconstruction that could survive real deaths.
    """
    kinds = ["checkpoints", None, "reconstruction"][:: -1 if number % 2 else 1]
    runs = {kind: solve(side, ranks, tolerance=int(bool(kind)), protection=kind) for kind in kinds}
    plain_seconds, plain_iterations = runs[None]
    costs = {f"{kind}: time / unprotected": runs[kind][0] / plain_seconds for kind in PROTECTIONS}
    if number % 3 == 0:
        options: dict[str, Any] = {"tolerance": 1, "protection": "reconstruction"}
        seconds, _ = solve(side, ranks, fault_mode="kill", **options)
        costs["reconstruction in kill mode: time / unprotected"] = seconds / plain_seconds
        fault = f"0@step:{int((0.2 + 0.09 * number) % 1 * plain_iterations)}"
        seconds, iterations = solve(side, ranks, faults=(fault,), **options)
        costs["reconstruction with a fault: time / unprotected"] = seconds / plain_seconds
        costs["reconstruction with a fault: more iterations"] = iterations - plain_iterations
    return costs


@click.command(help=__doc__)
@click.option("--side", default=128, show_default=True)
@click.option("--ranks", default=2, show_default=True, help="A protection adds a spare to these.")
@click.option("--rounds", default=9, show_default=True)
@click.option("--suffix", default=".openmpi", show_default=True)
@click.option("--only", type=click.Choice(["speed", "protection"]))
def main(side: int, ranks: int, rounds: int, suffix: str, only: str) -> None:
    figures = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        if only != "protection":
            bench = Bench(Path(folder).absolute(), suffix)
            flags = processes.output_of(["pkg-config", "--cflags", "--libs", "PETSc"]).split()
            petsc = bench.build("petsc_cg.c", *flags)
            triad = bench.build("triad.c", "-O3", "-march=native")
        for number in range(rounds):
            own = {} if only == "protection" else speed(bench, petsc, triad, side, ranks)
            own |= {} if only == "speed" else protection_costs(side, ranks, number)
            for name, value in own.items():
                figures[name].append(value)
    for name, values in figures.items():
        print(f"{name}: {median_with_range(values)}")


if __name__ == "__main__":
    main()
