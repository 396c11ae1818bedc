"""Block-cyclic index arithmetic, which needs neither MPI nor matrix data."""

cimport cython

import numpy as np


@cython.final
cdef class Axis:
    """The block-cyclic distribution of a matrix's rows, or of its columns, as one process sees it.

    With a length of 7, blocks of 2 and 2 processes, process 1 owns the indices 2, 3 and 6.
    """

    def __init__(self, length, block, processes, process):
        self.length, self.block, self.processes, self.process = length, block, processes, process
        self.count = self.before(length)

    cpdef Py_ssize_t before(self, Py_ssize_t index) noexcept nogil:
        """Return how many of the global indices below `index` this process owns."""
        cdef Py_ssize_t cycle = self.block * self.processes
        cdef Py_ssize_t in_own_block = index % cycle - self.process * self.block
        return index // cycle * self.block + min(max(in_own_block, 0), self.block)

    cpdef Py_ssize_t owner(self, Py_ssize_t index) noexcept nogil:
        return index // self.block % self.processes

    cpdef bint owns(self, Py_ssize_t index) noexcept nogil:
        return self.owner(index) == self.process

    cdef Py_ssize_t global_index(self, Py_ssize_t local_index) noexcept nogil:
        cdef Py_ssize_t cycle = local_index // self.block
        return (cycle * self.processes + self.process) * self.block + local_index % self.block

    def span(self, start, stop=None):
        """Return the local slice that holds this process's global indices from `start` to `stop`.

        `stop` is excluded, and defaults to the end of the axis.
        """
        return slice(self.before(start), self.count if stop is None else self.before(stop))

    def owned(self):
        """Return the global indices that this process owns, in local order."""
        cycles, within = np.divmod(np.arange(self.count, dtype=np.int64), self.block)
        return (cycles * self.processes + self.process) * self.block + within

    def locate(self, indices):
        """Return the process that owns each global index, and the local index on that process."""
        blocks, within = np.divmod(indices, self.block)
        cycles, owners = np.divmod(blocks, self.processes)
        return owners, cycles * self.block + within


def as_slice_if_run(indices):
    """Return ascending indices as a slice if they have no gaps, and otherwise unchanged.

    Indexing with the slice gives a view, whereas indexing with the array gives a copy.
    """
    if len(indices) and indices[len(indices) - 1] - indices[0] < len(indices):
        return slice(indices[0], indices[0] + len(indices))
    return indices
