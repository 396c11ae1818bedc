"""The interface of a linear system, with helpers for passes over its matrix and seeded vectors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from solvemeter.kernels._generate import fill_uniform
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.layout import Axis
from solvemeter.solvers.distribution.local_matrix import strips
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.systems.sparse_rows import rows_from_entries

#: The global row indices and column indices of a block of the matrix.
Block = tuple[Indices, Indices]
_SOLUTION_STREAM, _PROBE_STREAM = 1, 3


class System(ABC):
    """The base class of a linear system A·x = b, of which any rank can produce any block.

    Subclass it to compute your own blocks on demand, so that no rank holds the whole matrix. Set
    `size` (and `nrhs` if it is not 1), and define `entries` and one of `rhs` and `known_solution`.
    For checkpoints on disk, also define `identity`. Every rank must pass the same system.

    If a method of your subclass raises an exception on some ranks, all ranks raise an `InputError`
    that names the first of them. If it raises the same type of exception on all ranks, that
    exception propagates.

    Attributes
    ----------
    size : int
        The order n of the matrix.
    nrhs : int, default 1
        The number of right-hand sides.
    is_in_file : bool, default False
        Whether each rank reads only the blocks that `divide` gives it, and sends the entries to the
        ranks that need them. By default each rank asks for exactly the entries that it needs.
    is_benchmark : bool, default False
        Whether only the backward errors decide if x passes, as for a `GeneratedSystem`. Otherwise x
        must also have at least one correct digit.
    is_sparse : bool, default False
        Whether the matrix is stored by its non-zeros, so that `sparse_rows` is the cheap way to
        read it.

    Examples
    --------
    >>> import numpy as np
    >>> from mpi4py import MPI
    >>> from solvemeter import System, solve
    >>> class Decaying(System):
    ...     size = 100
    ...     def entries(self, rows, columns):
    ...         return 0.5 ** abs(rows[:, None] - columns)
    ...     def rhs(self, rows):
    ...         return np.ones((len(rows), 1))
    >>> solve(Decaying(), MPI.COMM_WORLD).verification.passed
    True
    """

    size: int
    nrhs: int = 1
    is_in_file = False
    is_benchmark = False
    is_sparse = False

    @abstractmethod
    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        """Return the block of the matrix A at the given rows and columns.

        Parameters
        ----------
        rows, columns : numpy.ndarray of int
            Global indices, counted from 0 and ascending. Either array may be empty.

        Returns
        -------
        numpy.ndarray
            The entries as `float64`, with shape `(len(rows), len(columns))`.
        """

    def rhs(self, rows: Indices) -> Doubles | None:
        """Return the given rows of the right-hand sides b.

        Parameters
        ----------
        rows : numpy.ndarray of int
            Global row indices, counted from 0.

        Returns
        -------
        numpy.ndarray or None
            The entries, with shape `(len(rows), nrhs)`. The default is None, which means that b is
            A times `known_solution()`.
        """
        return None

    def known_solution(self) -> Doubles | None:
        """Return the exact solution x, if it is known.

        Returns
        -------
        numpy.ndarray or None
            The solution, with shape `(size, nrhs)`. The default is None.
        """
        return None

    def own_rows(self, comm: Comm) -> Indices:
        """Return the consecutive rows that this rank gets when the ranks split the matrix evenly.

        Parameters
        ----------
        comm : mpi4py.MPI.Intracomm
            The ranks that share the matrix. Each in turn takes ⌈size / ranks⌉ rows, so the last may
            get fewer, or none.

        Returns
        -------
        numpy.ndarray of int
            Global row indices, counted from 0.
        """
        return own_lines(self.size, comm.rank, comm.size)

    def sparse_rows(self, comm: Comm) -> Any:
        """Return the matrix's `own_rows` in sparse form. The call is collective.

        By default they are collected from `entries`, which takes O(n²). Override the method if your
        matrix is sparse.

        Parameters
        ----------
        comm : mpi4py.MPI.Intracomm
            The ranks that share the matrix.

        Returns
        -------
        scipy.sparse.csr_array
            The rows, with global column indices and values in `float64`. Do not change the array.
        """
        shares = []

        def keep_nonzeros(rows: Indices, columns: Indices, a: Doubles) -> None:
            i, j = np.nonzero(a)
            shares.append((rows[i], columns[j], a[i, j]))

        visit_blocks(self, comm, keep_nonzeros)
        return rows_from_entries(shares, self.size, comm)

    def known_rows(self, rows: Indices) -> Doubles | None:
        """Return the given rows of `known_solution()`.

        Override the method if a part of the solution is much cheaper than all of it.

        Parameters
        ----------
        rows : numpy.ndarray of int
            Global row indices, counted from 0.

        Returns
        -------
        numpy.ndarray or None
            The entries, with shape `(len(rows), nrhs)`, or None if the solution is not known.
        """
        known = self.known_solution()
        return None if known is None else known[rows]

    def identity(self) -> str:
        """Return text that identifies this system, so that another's checkpoint is refused.

        Only checkpoints on disk need this method.

        Returns
        -------
        str
            Text that is the same on every rank and in every run, and differs for other systems.

        Raises
        ------
        NotImplementedError
            Unless a subclass defines the method.
        """
        raise NotImplementedError("define identity() on a system to checkpoint it to disk")

    def fingerprint(self, comm: Comm) -> str:
        """Return the text that identifies this system in a checkpoint on disk.

        The call is collective. By default it returns `identity()`; override it if the ranks should
        share the work, such as hashing the matrix.

        Parameters
        ----------
        comm : mpi4py.MPI.Intracomm
            The ranks of the solve.

        Returns
        -------
        str
            The same text on every rank.
        """
        return collectively(comm, self.identity)

    def divide(self, comm: Comm) -> list[Block]:
        """Return the small blocks that this rank reads in one pass over the whole matrix.

        The call is collective, and the blocks of all ranks must cover every entry exactly once. By
        default each rank takes a range of consecutive rows.

        Parameters
        ----------
        comm : mpi4py.MPI.Intracomm
            The ranks that share the pass.

        Returns
        -------
        list of tuple
            The `rows` and `columns` of each block, as `entries` takes them.
        """
        rows, columns = own_lines(self.size, comm.rank, comm.size), np.arange(self.size)
        return [(rows[strip], columns) for strip in strips(len(rows), self.size)]


def own_lines(size: int, rank: int, ranks: int) -> Indices:
    """Return the consecutive indices that `rank` gets when `ranks` ranks split `range(size)`.

    The indices number a matrix's rows or columns. Each rank in turn takes ⌈size / ranks⌉ of them,
    so the last ranks may get fewer, or none.
    """
    return Axis(size, -(-size // ranks), ranks, rank).owned()


def visit_blocks(
    system: System, comm: Comm, visit: Callable[[Indices, Indices, Doubles], None]
) -> None:
    """Call `visit(rows, columns, entries)` on each of this rank's blocks of the matrix.

    Together the ranks visit every entry once. Collective.
    """
    blocks = system.divide(comm)

    def visit_own() -> None:
        for rows, columns in blocks:
            visit(rows, columns, system.entries(rows, columns))

    collectively(comm, visit_own)


def uniform(rows: Indices, columns: Indices, seed: int, stream: int) -> Doubles:
    """Return a block of pseudo-random numbers that are uniform in (-1, 1).

    Each depends only on the seed, the stream and its global row and column.
    """
    block = np.empty((len(rows), len(columns)))
    fill_uniform(block, rows, columns, seed, stream)
    return block


def probe_vectors(size: int, count: int) -> Doubles:
    """Return `count` random columns with entries in (-1, 1), the same on every rank and run."""
    # The sine fills every bit, so that no product with a matrix of integers is exact.
    return np.sin(1.5 * uniform(np.arange(size), np.arange(count), 0, _PROBE_STREAM))


def seeded_solution(rows: Indices, nrhs: int, seed: int) -> Doubles:
    """Return some rows of a seeded random solution x whose entries are odd multiples of 2⁻⁸.

    The entries have so few bits that A·x is exact, in any order of summation, for a generated A.
    """
    draws = uniform(rows, np.arange(nrhs), seed, _SOLUTION_STREAM)
    return (np.floor(draws * 128) + 0.5) / 128
