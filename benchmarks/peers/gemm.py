"""An MPI program that prints the rate of the kernels' own GEMM, on all of its ranks at once."""

import json
import sys
import time

import numpy as np
from mpi4py import MPI
from msgspec.structs import asdict

from solvemeter.harness import machine
from solvemeter.kernels._dense import subtract_product
from solvemeter.kernels.arrays import allocate_matrix
from solvemeter.solvers.distribution.plan import PRECISIONS

_LARGEST_ORDER = 3840  # The rate has long levelled off here.


def measure_gflops(size: int, precision: str, comm: MPI.Intracomm) -> float:
    order = min(size, _LARGEST_ORDER)
    a, b, c = (allocate_matrix(order, order, PRECISIONS[precision]) for _ in range(3))
    a[:], b[:] = np.random.default_rng(0).uniform(-1, 1, (2, order, order))
    subtract_product(c[:256], a[:256], b)  # BLAS takes its buffers' page faults here.
    comm.Barrier()
    began = time.perf_counter()
    subtract_product(c, a, b)
    return float(comm.allreduce(2 * order**3 / 1e9 / (time.perf_counter() - began)))


if __name__ == "__main__":
    gflops = measure_gflops(int(sys.argv[1]), sys.argv[2], MPI.COMM_WORLD)
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps({"gflops": gflops, **asdict(machine.blas())}))
