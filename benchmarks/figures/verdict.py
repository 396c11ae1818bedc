"""The verdict in single precision at the study's sizes, on three made-up answers: no solve."""

import click
import numpy as np
from mpi4py import MPI

from solvemeter.solvers.checks.verification import verify_each
from solvemeter.solvers.systems.generated import GeneratedSystem


@click.command()
@click.option("--size", "sizes", default=range(5280, 42241, 5280), multiple=True, type=int)
@click.option("--condition", type=float)
def main(sizes: tuple[int, ...], condition: float | None) -> None:
    for size in sizes:
        system, draw = GeneratedSystem(size, condition=condition, nrhs=3), np.random.default_rng(0)
        x = system.known_solution().astype(np.float32)
        x[:, 0] *= 1 + 1e-6 * draw.uniform(-1, 1, size)
        x[:, 1] = draw.uniform(-1, 1, size)
        x[draw.choice(size, 32, replace=False), 2] = 0
        checks = verify_each(system, x, MPI.COMM_WORLD)
        for name, check in zip(("right", "random", "32 zeroed"), checks, strict=True):
            if MPI.COMM_WORLD.rank == 0:
                figures = (
                    f"residual {check.residual:.3g}, backward error {check.backward_error:.2g}"
                )
                print(f"n = {size}, {name}: {figures}, {'passed' if check.passed else 'FAILED'}")


if __name__ == "__main__":
    main()
