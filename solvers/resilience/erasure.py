"""A Reed-Solomon erasure code over the bytes of one block on each rank, which restores exactly."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from solvemeter.kernels._parity import FIELD_SIZE, STRIPE_BYTES, scale_stripes
from solvemeter.kernels.arrays import Bytes, Reals, poison
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.local_matrix import strips
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.resilience.weights import parity_combinations

#: The largest number of ranks, spares included, that the code can protect.
MAX_CODED_RANKS = FIELD_SIZE


@dataclass
class Segment:
    """An erasure-coded piece of a matrix: a `block` on each compute rank, and `parity` on spares.

    No rank's block is larger than `shape`. The blocks are coded one strip of rows at a time, so a
    compute rank needs no packed copy of its block.
    """

    shape: tuple[int, int]
    block: Reals
    parity: Bytes | None = None

    @property
    def parity_bytes(self) -> int:
        """The size of a spare's `parity`, which `restore` allocates unless the caller has."""
        return sum(map(self._packed_bytes, strips(*self.shape)))

    def parity_words(self) -> list[Reals]:
        """Return a view of this rank's parity in the blocks' type, or nothing if it has none."""
        return [] if self.parity is None else [self.parity.view(self.block.dtype)]

    def encode(self, comm: Comm, spares: int) -> None:
        """Compute the parity of the blocks on the spares, which are the last ranks of `comm`.

        Collective. `spares` is their number.
        """
        self.restore(comm, spares, range(comm.size - spares, comm.size))

    def restore(self, comm: Comm, spares: int, lost: Sequence[int]) -> None:
        """Rebuild the block or the parity of each lost rank from the other ranks. Collective.

        The last `spares` ranks of `comm` hold the parity, and `lost` lists ranks of `comm`.
        """
        cuts = strips(*self.shape)
        if not (lost and cuts and self.shape[1]):
            return
        combinations = parity_combinations(comm.size - spares, spares, tuple(lost))
        is_spare, is_lost = comm.rank >= comm.size - spares, comm.rank in lost
        strip_bytes = self._packed_bytes(cuts[0])
        packed, term = np.zeros((2, strip_bytes), np.uint8)
        if is_spare and is_lost and self.parity is None:
            self.parity = np.empty(self.parity_bytes, np.uint8)

        for number, strip in enumerate(cuts):
            length, rows = self._packed_bytes(strip), self.block[strip]
            store = packed if self.parity is None else self.parity[number * strip_bytes :]
            own = store[:length]
            if not (is_spare or is_lost) and rows.nbytes == length and rows.flags.c_contiguous:
                own = rows.reshape(-1).view(np.uint8)
            elif not (is_spare or is_lost):
                _as_matrix(own, rows)[:] = rows
                own[rows.nbytes :] = 0
            _combine(comm, combinations, own, term[:length])
            if is_lost and not is_spare:
                rows[:] = _as_matrix(own, rows)

    def wipe(self) -> None:
        if self.parity is not None:
            poison(self.parity)

    def _packed_bytes(self, strip: slice) -> int:
        """Return the bytes in the largest block's rows `strip`, rounded up to whole stripes."""
        entries = (strip.stop - strip.start) * self.shape[1]
        return -(-entries * self.block.itemsize // STRIPE_BYTES) * STRIPE_BYTES


def _combine(comm: Comm, combinations: dict[int, list[int]], own: Bytes, term: Bytes) -> None:
    """Overwrite `own` on each target rank with a linear combination of all ranks' `own` bytes.

    Collective. `combinations` maps each target to its coefficients in GF(2¹⁶), one per rank. A
    target's own bytes count as zero. `term` is scratch space.
    """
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
