"""What a solver needs to know of a system."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from solvemeter.kernels._generate import fill_uniform
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.layout import Axis
from solvemeter.solvers.distribution.local_matrix import strips
from solvemeter.solvers.distribution.mpi import Comm

#: Rows and columns.
Block = tuple[Indices, Indices]
_SOLUTION_STREAM, _PROBE_STREAM = 1, 3


class System(ABC):
    """A·x = b, of which any rank can make any block. Subclass it to supply your own.

    Set `size` and `nrhs`, and define `entries` and one of `rhs` and `known_solution`.
    """

    size: int
    nrhs: int = 1
    #: If so, a rank reads only the blocks of `divide`, and sends them to the ranks that need them.
    is_in_file = False
    #: A benchmark is judged by its backward errors alone. Any other x must have a right digit.
    is_benchmark = False

    @abstractmethod
    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        """A[rows][:, columns]. The indices ascend, and either set may be empty."""

    def rhs(self, rows: Indices) -> Doubles | None:
        """b[rows], one column per right-hand side; None means b = A·known_solution()."""
        return None

    def known_solution(self) -> Doubles | None:
        """x, with shape (size, nrhs), where it is known."""
        return None

    def identity(self) -> str:
        """Text that tells this system from others, so that a checkpoint of another is refused."""
        raise NotImplementedError("define identity() on a system to checkpoint it to disk")

    def fingerprint(self, comm: Comm) -> str:
        """What a checkpoint knows the system by. Collective."""
        return collectively(comm, self.identity)

    def divide(self, comm: Comm) -> list[Block]:
        """This rank's share of a pass over the matrix, as small blocks. Collective."""
        rows, columns = own_lines(self.size, comm.rank, comm.size), np.arange(self.size)
        return [(rows[strip], columns) for strip in strips(len(rows), self.size)]


def own_lines(size: int, rank: int, ranks: int) -> Indices:
    """The rows, or columns, that fall to a rank when each takes a run of them."""
    return Axis(size, -(-size // ranks), ranks, rank).owned()


def visit_blocks(
    system: System, comm: Comm, visit: Callable[[Indices, Indices, Doubles], None]
) -> None:
    """One pass over the matrix, shared among the ranks. Collective."""
    blocks = system.divide(comm)

    def visit_own() -> None:
        for rows, columns in blocks:
            visit(rows, columns, system.entries(rows, columns))

    collectively(comm, visit_own)


def uniform(rows: Indices, columns: Indices, seed: int, stream: int) -> Doubles:
    """Entries in (-1, 1) that depend on the seed, the stream and their position alone."""
    block = np.empty((len(rows), len(columns)))
    fill_uniform(block, rows, columns, seed, stream)
    return block


def probe_vectors(size: int, count: int) -> Doubles:
    """Return random columns that are the same on every rank and in every run."""
    # The sine fills every bit, so that no product with a matrix of integers is exact.
    return np.sin(1.5 * uniform(np.arange(size), np.arange(count), 0, _PROBE_STREAM))


def seeded_solution(size: int, nrhs: int, seed: int) -> Doubles:
    """Odd multiples of 2⁻⁸: so few bits that A·x is exact, in any order, for a generated A."""
    draws = uniform(np.arange(size), np.arange(nrhs), seed, _SOLUTION_STREAM)
    return (np.floor(draws * 128) + 0.5) / 128
