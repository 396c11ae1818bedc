"""The sums over the ranks that an iteration needs, which never wait for a spare.

A spare has no rows, but follows the iteration. If it took part in each reduction, it would spin on
a core that a compute rank may need. So the compute ranks reduce among themselves and send it the
result, and it sleeps in between.
"""

import time
from typing import Any

import numpy as np

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.mpi import MPI

_TAG = 3
#: A spare polls for this long before it first sleeps, which covers an iteration of a small system.
_SPIN_SECONDS = 5e-5
#: The longest sleep of a spare, and the longest while other ranks wait for it in every iteration.
_NAP_SECONDS, _SHORT_NAP_SECONDS = 2e-3, 1e-4


class Sums:
    """A function that returns the sum over the ranks of each of some numbers. It is collective."""

    def __init__(self, grid: Grid, compute_ranks: int, is_in_lockstep: bool) -> None:
        self._grid, rank = grid, grid.comm.rank
        self._source = rank % compute_ranks
        self._spares = range(rank + compute_ranks, grid.comm.size, compute_ranks)
        self._nap_seconds = _SHORT_NAP_SECONDS if is_in_lockstep else _NAP_SECONDS

    def __call__(self, *own: Any) -> Doubles:
        sums, comm = np.array(own, np.float64), self._grid.comm
        if self._grid.is_spare:
            began = time.perf_counter()
            while not comm.Iprobe(self._source, _TAG):
                if (waited := time.perf_counter() - began) > _SPIN_SECONDS:
                    time.sleep(min(4 * waited, self._nap_seconds))
            comm.Recv(sums, self._source, _TAG)
            return sums
        if self._grid.along_row.size > 1:
            self._grid.along_row.Allreduce(MPI.IN_PLACE, sums)
        for spare in self._spares:
            comm.Send(sums, spare, _TAG)
        return sums
