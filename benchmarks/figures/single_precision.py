"""Show which wrong answers the verification catches in single precision, at the C6EnPLS sizes.

Nothing is solved: the script verifies answers that it makes from the known solution, or at random.
It works with or without mpiexec. Run it from the checkout's root:

    python -m benchmarks.figures.single_precision
"""

import click
import numpy as np
from mpi4py import MPI

from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.diagnosis import verify
from solvemeter.solvers.systems.generated import GeneratedSystem


def synthetic_answers(system: GeneratedSystem) -> dict[str, Reals]:
    """Return one nearly right and three wrong solutions in single precision, by description."""
    draw, exact = np.random.default_rng(0), system.known_solution()[:, 0]
    zeroed, flipped = exact.copy(), exact.copy()
    zeroed[draw.choice(system.size, 32, replace=False)] = 0
    flipped[np.argmax(abs(exact))] *= -1
    answers = {
        "right to 6 digits": exact * (1 + 1e-6 * draw.uniform(-1, 1, system.size)),
        "random": draw.uniform(-1, 1, system.size),
        "32 entries zeroed": zeroed,
        "largest entry negated": flipped,
    }
    return {name: x.astype(np.float32) for name, x in answers.items()}


@click.command(help=__doc__)
@click.option("--size", "sizes", default=(5280, 26400, 42240), multiple=True, type=int)
@click.option("--condition", type=float)
def main(sizes: tuple[int, ...], condition: float | None) -> None:
    for size in sizes:
        system = GeneratedSystem(size, condition=condition)
        for name, x in synthetic_answers(system).items():
            check = verify(system, x, MPI.COMM_WORLD)
            errors = f"residual {check.residual:.3g}, by rows {check.row_backward_error:.2g}"
            if MPI.COMM_WORLD.rank == 0:
                print(f"n = {size}, {name}: {errors}, {'passed' if check.passed else 'FAILED'}")


if __name__ == "__main__":
    main()
