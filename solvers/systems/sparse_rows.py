"""Sparse matrices whose rows the ranks hold in consecutive ranges: building and hashing them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # It loads scipy.sparse on first use, which spares most runs the time.
from numpy.typing import NDArray

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution.local_matrix import strips
from solvemeter.solvers.distribution.mpi import Comm

#: The row indices, column indices and values of some entries. Indices are counted from 0.
Entries = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]


def own_range(size: int, rank: int, ranks: int) -> range:
    """Return the consecutive rows that `rank` gets, if each of `ranks` takes ⌈size / ranks⌉.

    >>> own_range(10, 1, 4), own_range(10, 3, 4), own_range(10, 4, 4)
    (range(3, 6), range(9, 10), range(10, 10))
    """
    height = -(-size // ranks)
    return range(min(size, rank * height), min(size, (rank + 1) * height))


def send_to_owners(entries: Entries, size: int, comm: Comm) -> list[Entries]:
    """Send each entry to the rank that owns its row, and return what every rank sent to this one.

    The rows of the result are counted from this rank's first. Collective.
    """
    rows, columns, values = entries
    owners, own_rows = np.divmod(rows, -(-size // comm.size))
    order = np.argsort(owners, kind="stable")
    parts = np.split(order, np.searchsorted(owners[order], range(1, comm.size)))
    return comm.alltoall([(own_rows[part], columns[part], values[part]) for part in parts])


def rows_from_entries(shares: Sequence[Entries], size: int, comm: Comm) -> Any:
    """Return this rank's rows of a square matrix as a CSR array, given any entries on each rank.

    Repeated entries add up. Collective.
    """
    nothing = np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0)
    rows, columns, values = map(np.concatenate, zip(nothing, *shares, strict=True))
    received = send_to_owners((rows, columns, values), size, comm)
    del rows, columns, values
    rows, columns, values = map(np.concatenate, zip(*received, strict=True))
    shape = len(own_range(size, comm.rank, comm.size)), size
    return scipy.sparse.csr_array((values, (rows, columns)), shape)


def outside_entries(a: Any, own: range) -> Entries:
    """Return the entries of some CSR rows that lie outside the columns `own`, with local rows."""
    places = np.flatnonzero((a.indices < own.start) | (a.indices >= own.stop))
    return np.searchsorted(a.indptr, places, "right") - 1, a.indices[places], a.data[places]


def row_strips(a: Any) -> list[slice]:
    """Split the rows of a CSR array into slices of a few megabytes, to bound temporary arrays."""
    return strips(a.shape[0], a.nnz // max(1, a.shape[0]))


def hash_of_rows(a: Any, comm: Comm, vector: Doubles | None = None) -> str:
    """Return a hash of the non-zeros in the ranks' rows `a`, and of their parts of any `vector`.

    It is a sum of the entries' own hashes, so any number of ranks gives the same. Collective.
    """
    size, total = a.shape[1], 0
    first = own_range(size, comm.rank, comm.size).start
    for strip in row_strips(a):
        part = a[strip].tocoo()
        total += _sum_of_hashes(
            part.row.astype(np.int64) + first + strip.start, part.col, part.data
        )
    if vector is not None:
        rows = np.arange(first, first + len(vector))
        total += _sum_of_hashes(rows, np.full_like(rows, size), vector)
    return f"sum of entries {comm.allreduce(total) % 2**64:016x}"


def _sum_of_hashes(rows: NDArray[Any], columns: NDArray[Any], values: Doubles) -> int:
    mixed = np.zeros(len(rows), np.uint64)
    for words in (rows, columns, np.ascontiguousarray(values, np.float64).view(np.uint64)):
        # This is the output function of SplitMix64.
        mixed += words.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        mixed ^= mixed >> np.uint64(31)
    return int(mixed[values != 0].sum())
