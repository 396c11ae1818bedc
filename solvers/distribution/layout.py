"""Block-cyclic index arithmetic. No MPI, no data."""

from dataclasses import dataclass

import numpy as np

from solvemeter.kernels.arrays import Indices


@dataclass(frozen=True)
class Axis:
    """The rows, or the columns, of a matrix as one process sees them.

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
        return self.before(self.length)

    def before(self, index: int) -> int:
        """How many of the indices below `index` are here."""
        cycles, rest = divmod(index, self.block * self.processes)
        return cycles * self.block + min(max(rest - self.process * self.block, 0), self.block)

    def span(self, start: int, stop: int | None = None) -> slice:
        """Where the indices from `start` up to `stop` lie here."""
        return slice(self.before(start), self.before(self.length if stop is None else stop))

    def owned(self) -> Indices:
        """The global index of each local one."""
        cycles, within = np.divmod(np.arange(self.count, dtype=np.int64), self.block)
        return (cycles * self.processes + self.process) * self.block + within

    def owner(self, index: int) -> int:
        return index // self.block % self.processes

    def owns(self, index: int) -> bool:
        return self.owner(index) == self.process

    def locate(self, indices: Indices) -> tuple[Indices, Indices]:
        """The owner of each global index, and its local index there."""
        blocks, within = np.divmod(indices, self.block)
        cycles, owners = np.divmod(blocks, self.processes)
        return owners, cycles * self.block + within


def as_slice_if_run(indices: Indices) -> Indices | slice:
    """Turn ascending indices without gaps into a slice, which NumPy takes without a copy."""
    if len(indices) and indices[-1] - indices[0] < len(indices):
        return slice(indices[0], indices[-1] + 1)
    return indices
