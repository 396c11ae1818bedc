"""Matrix rows packed into one message buffer, grouped by the process that owns each."""

from dataclasses import dataclass

import numpy as np

from solvemeter.kernels._rows import copy_rows
from solvemeter.kernels.arrays import Indices, Reals
from solvemeter.solvers.distribution.layout import Axis
from solvemeter.solvers.distribution.messages import row_datatype
from solvemeter.solvers.distribution.mpi import MPI, Comm


@dataclass(frozen=True)
class PackedRows:
    """A message buffer with one row for each of a list of global indices, grouped by owner.

    Slot i of `rows` belongs to the index at position `order[i]` of the list. `counts` and `offsets`
    give each process's slots. `own_slots` are the slots of this process, and `own_local_rows` are
    their local indices.
    """

    rows: Reals
    order: Indices
    counts: list[int]
    offsets: list[int]
    own_slots: Indices
    own_local_rows: Indices

    @classmethod
    def by_owner(cls, axis: Axis, indices: Indices, buffer: Reals, length: int) -> "PackedRows":
        """Lay out `buffer` as one row of `length` entries for each index, grouped by owner.

        `indices` are global, and `axis` gives their owners. The rows are a view of the start of the
        flat `buffer`, and are not filled.
        """
        owners, local_rows = axis.locate(indices)
        order = np.argsort(owners, kind="stable")
        counts = np.bincount(owners, minlength=axis.processes)
        own_slots = np.flatnonzero(owners[order] == axis.process)
        rows = buffer[: len(order) * length].reshape(len(order), length)
        offsets = np.cumsum(counts) - counts
        return cls(
            rows, order, counts.tolist(), offsets.tolist(), own_slots, local_rows[order[own_slots]]
        )

    def owned_by(self, process: int) -> Reals:
        """Return a view of the packed rows that belong to one process."""
        return self.rows[self.offsets[process] :][: self.counts[process]]

    def allgather(self, comm: Comm) -> None:
        """Fill the other processes' rows with an Allgatherv, once each has filled its own."""
        with row_datatype(self.rows) as row:
            comm.Allgatherv(MPI.IN_PLACE, [self.rows, self.counts, self.offsets, row])

    def unpack(self, target: Reals) -> None:
        """Copy the packed rows into `target`, in the original order of their indices."""
        copy_rows(target, self.order, self.rows, np.arange(len(self.order)))
