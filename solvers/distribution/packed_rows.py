"""Rows packed for a message, in the order of the processes that they concern."""

from dataclasses import dataclass

import numpy as np

from solvemeter.kernels._rows import copy_rows
from solvemeter.kernels.arrays import Indices, Reals
from solvemeter.solvers.distribution.layout import Axis
from solvemeter.solvers.distribution.messages import row_datatype
from solvemeter.solvers.distribution.mpi import MPI, Comm


@dataclass(frozen=True)
class PackedRows:
    """Slot i of `rows` is for the index at place `order[i]` of those that were sorted."""

    rows: Reals
    order: Indices
    counts: list[int]
    offsets: list[int]
    own_slots: Indices
    own_local_rows: Indices

    @classmethod
    def sort(cls, axis: Axis, indices: Indices, buffer: Reals, length: int) -> "PackedRows":
        """Room in `buffer` for a row of `length` for each index, by its owner on `axis`."""
        owners, local_rows = axis.locate(indices)
        order = np.argsort(owners, kind="stable")
        counts = np.bincount(owners, minlength=axis.processes)
        own_slots = np.flatnonzero(owners[order] == axis.process)
        rows = buffer[: len(order) * length].reshape(len(order), length)
        offsets = np.cumsum(counts) - counts
        return cls(
            rows, order, counts.tolist(), offsets.tolist(), own_slots, local_rows[order[own_slots]]
        )

    def of(self, process: int) -> Reals:
        return self.rows[self.offsets[process] :][: self.counts[process]]

    def share(self, comm: Comm) -> None:
        """Each process has filled its own slots, and gets all the others."""
        with row_datatype(self.rows) as row:
            comm.Allgatherv(MPI.IN_PLACE, [self.rows, self.counts, self.offsets, row])

    def unpack(self, target: Reals) -> None:
        """In the order that the indices had."""
        copy_rows(target, self.order, self.rows, np.arange(len(self.order)))
