"""The product of the distributed matrix and a vector, which overlaps the exchange of the halo."""

from collections.abc import Collection
from itertools import pairwise

import numpy as np

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.sparse.matrix import SparseMatrix
from solvemeter.solvers.sparse.sums import Sums

_TAG = 1
#: The own block is multiplied in up to this many stretches, between which MPI can make progress.
_STRETCHES = 4
_MIN_STRETCH_ENTRIES = 2**18


class Halo:
    """A rank's matrix with its neighbours: the ranks that it sends entries to or gets ghosts from.

    `first_rows` has the first row of each rank of `comm`, and `add_up` gives sums over those ranks.
    Construction is collective.
    """

    def __init__(
        self, matrix: SparseMatrix, first_rows: list[int], comm: Comm, add_up: Sums
    ) -> None:
        self.matrix, self.comm, self.add_up = matrix, comm, add_up
        bounds = [*matrix.ghosts.searchsorted(first_rows), len(matrix.ghosts)]
        asked = comm.alltoall([matrix.ghosts[start:stop] for start, stop in pairwise(bounds)])
        self._sent_rows = np.concatenate(asked) - first_rows[comm.rank]
        self._sources = _slices_by_rank(bounds)
        self._targets = _slices_by_rank([0, *np.cumsum(list(map(len, asked)))])
        self._ghosts, self._outbox = np.zeros(len(matrix.ghosts)), self.new_outbox()
        self._stretches = min(_STRETCHES, 1 + matrix.counts.own_entries // _MIN_STRETCH_ENTRIES)

    @property
    def buffers(self) -> tuple[Doubles, Doubles]:
        """The arrays in which messages arrive, or from which they leave."""
        return self._ghosts, self._outbox

    def new_outbox(self) -> Doubles:
        """Allocate room for the entries that this rank sends in one product."""
        return np.full(len(self._sent_rows), 0.0)

    def multiply(
        self,
        p: Doubles,
        q: Doubles,
        outbox: Doubles | None = None,
        among: Collection[int] | None = None,
    ) -> float:
        """Set q = A·p, and return this rank's part of p·q. Collective among the neighbours.

        The sent entries stay in `outbox`, if one is given. With `among`, only those ranks call this
        method, and the others call `send`.
        """
        kernels, outbox = self.matrix.kernels, self._outbox if outbox is None else outbox
        requests = [
            self.comm.Irecv(self._ghosts[part], rank, _TAG) for rank, part in self._sources.items()
        ]
        p.take(self._sent_rows, out=outbox, mode="clip")
        requests += self._start_sending(outbox, among)

        pq = 0.0
        for number in range(self._stretches):
            if number and requests and MPI.Request.Testall(requests):
                requests = []
            pq += kernels.multiply_own(p, q, number, self._stretches)
        if requests:
            MPI.Request.Waitall(requests)
        return pq + kernels.add_boundary(self._ghosts, p, q)

    def send(self, outbox: Doubles, among: Collection[int]) -> None:
        """Send the entries in `outbox` to those of the ranks `among` that need them."""
        MPI.Request.Waitall(self._start_sending(outbox, among))

    def _start_sending(self, outbox: Doubles, among: Collection[int] | None) -> list["MPI.Request"]:
        return [
            self.comm.Isend(outbox[part], rank, _TAG)
            for rank, part in self._targets.items()
            if among is None or rank in among
        ]


def _slices_by_rank(bounds: list[int]) -> dict[int, slice]:
    """Map each rank to the slice between its two bounds, leaving out the empty slices."""
    return {rank: slice(a, b) for rank, (a, b) in enumerate(pairwise(bounds)) if a < b}
