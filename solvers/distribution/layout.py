"""Block-cyclic index arithmetic, which needs neither MPI nor matrix data."""

from dataclasses import dataclass

import numpy as np

from solvemeter.kernels.arrays import Indices


@dataclass(frozen=True)
class Axis:
    """The block-cyclic distribution of a matrix's rows, or of its columns, as one process sees it.

    >>> axis = Axis(length=7, block=2, processes=2, process=1)
    >>> axis.owned().tolist(), axis.before(3), axis.owner(4)
    ([2, 3, 6], 1, 0)
    """

    length: int
    block: int
    processes: int
    process: int

    @property
    def count(self) -> int:
        """The number of indices that this process owns."""
        return self.before(self.length)

    def before(self, index: int) -> int:
        """Return how many of the global indices below `index` this process owns."""
        cycles, rest = divmod(index, self.block * self.processes)
        return cycles * self.block + min(max(rest - self.process * self.block, 0), self.block)

    def span(self, start: int, stop: int | None = None) -> slice:
        """Return the local slice that holds this process's global indices from `start` to `stop`.

        `stop` is excluded, and defaults to the end of the axis.
        """
        return slice(self.before(start), self.before(self.length if stop is None else stop))

    def owned(self) -> Indices:
        """Return the global indices that this process owns, in local order."""
        cycles, within = np.divmod(np.arange(self.count, dtype=np.int64), self.block)
        return (cycles * self.processes + self.process) * self.block + within

    def owner(self, index: int) -> int:
        return index // self.block % self.processes

    def owns(self, index: int) -> bool:
        return self.owner(index) == self.process

    def locate(self, indices: Indices) -> tuple[Indices, Indices]:
        """Return the process that owns each global index, and the local index on that process."""
        blocks, within = np.divmod(indices, self.block)
        cycles, owners = np.divmod(blocks, self.processes)
        return owners, cycles * self.block + within


def as_slice_if_run(indices: Indices) -> Indices | slice:
    """Return ascending indices as a slice if they have no gaps, and otherwise unchanged.

    Indexing with the slice gives a view, whereas indexing with the array gives a copy.
    """
    if len(indices) and indices[-1] - indices[0] < len(indices):
        return slice(indices[0], indices[-1] + 1)
    return indices
