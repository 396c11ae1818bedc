"""A Reed-Solomon code over the bytes of one block on each rank. What it restores is exact."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from solvemeter.kernels._parity import STRIPE_BYTES, scale_stripes
from solvemeter.kernels.arrays import Bytes, Reals, poison
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.local_matrix import strips
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.resilience.weights import parity_combinations


@dataclass
class Segment:
    """A `block` on each compute rank, none larger than `shape`, and their `parity` on each spare.

    It is coded a strip of rows at a time, so a compute rank needs no packed copy of it.
    """

    shape: tuple[int, int]
    block: Reals
    parity: Bytes | None = None

    def encode(self, comm: Comm, spares: int) -> None:
        """The last ranks of `comm` are the spares."""
        self.restore(comm, spares, range(comm.size - spares, comm.size))

    def restore(self, comm: Comm, spares: int, lost: Sequence[int]) -> None:
        """Give each lost rank its block, or its parity, from those of the others."""
        cuts = strips(*self.shape)
        if not (lost and cuts and self.shape[1]):
            return
        combinations = parity_combinations(comm.size - spares, spares, lost)
        is_spare, is_lost = comm.rank >= comm.size - spares, comm.rank in lost
        strip_bytes = self._packed_bytes(cuts[0])
        packed, term = np.zeros((2, strip_bytes), np.uint8)
        if is_spare and is_lost:
            self.parity = np.empty(len(cuts) * strip_bytes, np.uint8)

        for number, strip in enumerate(cuts):
            length, rows = self._packed_bytes(strip), self.block[strip]
            store = packed if self.parity is None else self.parity[number * strip_bytes :]
            own = store[:length]
            if not (is_spare or is_lost):
                _as_matrix(own, rows)[:] = rows
                own[rows.nbytes :] = 0
            _combine(comm, combinations, own, term[:length])
            if is_lost and not is_spare:
                rows[:] = _as_matrix(own, rows)

    def wipe(self) -> None:
        if self.parity is not None:
            poison(self.parity)

    def _packed_bytes(self, strip: slice) -> int:
        """In whole stripes."""
        entries = (strip.stop - strip.start) * self.shape[1]
        return -(-entries * self.block.itemsize // STRIPE_BYTES) * STRIPE_BYTES


def _combine(comm: Comm, combinations: dict[int, list[int]], own: Bytes, term: Bytes) -> None:
    """`own` of each rank in `combinations` ← Σ coefficients[rank]·(`own` of rank)."""
    for target, coefficients in combinations.items():
        if comm.rank == target:
            own[:] = 0
        if comm.rank == target or coefficients[comm.rank] == 1:
            messages.reduce_to(comm, own, target, MPI.BXOR)
        else:
            scale_stripes(term, own, coefficients[comm.rank])
            messages.reduce_to(comm, term, target, MPI.BXOR)


def _as_matrix(packed: Bytes, like: Reals) -> Reals:
    return packed[: like.nbytes].view(like.dtype).reshape(like.shape)
