"""An MPI program that runs GEMM on all ranks at the same time, and prints the total rate as JSON.

Its arguments are the matrix size and the precision. It uses the same BLAS as solvemeter's solvers.
"""

import json
import sys
import time

import numpy as np
from mpi4py import MPI

from solvemeter.harness import machine
from solvemeter.kernels._dense import subtract_product
from solvemeter.kernels.arrays import allocate_matrix
from solvemeter.solvers.distribution.plan import PRECISIONS

_LARGEST_ORDER = 3840  # The rate levels off well below this order.


def _measure_rates(size: int, precision: str, comm: MPI.Intracomm) -> dict[str, float]:
    """Time one GEMM on each rank, and return the sum of their Gflop/s by wall and by CPU time.

    Collective. The keys are "gflops" and "cpu_gflops". The matrices are square, of order `size` but
    at most `_LARGEST_ORDER`.
    """
    order = min(size, _LARGEST_ORDER)
    a, b, c = (allocate_matrix(order, order, PRECISIONS[precision]) for _ in range(3))
    a[:], b[:] = np.random.default_rng(0).uniform(-1, 1, (2, order, order))
    subtract_product(c[:256], a[:256], b)  # Warm up, so that BLAS's page faults are not timed.
    comm.Barrier()
    clocks = {"gflops": time.perf_counter, "cpu_gflops": time.process_time}
    began = [clock() for clock in clocks.values()]
    subtract_product(c, a, b)
    seconds = np.array([clock() for clock in clocks.values()]) - began
    return dict(zip(clocks, comm.allreduce(2 * order**3 / 1e9 / seconds).tolist(), strict=True))


if __name__ == "__main__":
    rates, blas = _measure_rates(int(sys.argv[1]), sys.argv[2], MPI.COMM_WORLD), machine.blas()
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps({**rates, "blas": blas.blas, "blas_kernel": blas.blas_kernel}))
