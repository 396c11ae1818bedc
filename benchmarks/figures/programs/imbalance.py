"""An MPI program with a known load imbalance: the Python version of imbalance.c.

It is run by its path, and imports nothing from solvemeter.
"""

import array
import os
import sys


def main(seconds: str, *polls: str) -> None:
    from mpi4py import MPI

    began, worked = MPI.Wtime(), 0.0
    world, numbers = MPI.COMM_WORLD, array.array("d", [0] * 100)
    for _ in range(10):
        start = MPI.Wtime()
        while MPI.Wtime() < start + (world.rank + 1) * float(seconds):
            pass
        worked += MPI.Wtime() - start
        if not polls:
            world.Allreduce(MPI.IN_PLACE, numbers)
            continue
        request = world.Iallreduce(MPI.IN_PLACE, numbers)
        while not request.Test():
            pass
    os.write(1, f"{worked} {MPI.Wtime() - began}\n".encode())
    MPI.Finalize()


if __name__ == "__main__":
    main(*sys.argv[1:])
