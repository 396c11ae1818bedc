"""What a solver needs to know of a system."""

from abc import ABC, abstractmethod

import numpy as np

from solvemeter.kernels._generate import fill_uniform
from solvemeter.kernels.arrays import Doubles, Indices

_SOLUTION_STREAM = 1


class System(ABC):
    """A·x = b, of which any rank can make any block. Subclass it to supply your own.

    Set `size` and `nrhs`, and define `entries` and one of `rhs` and `known_solution`.
    """

    size: int
    nrhs: int = 1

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


def uniform(rows: Indices, columns: Indices, seed: int, stream: int) -> Doubles:
    """Entries in (-1, 1) that depend on the seed, the stream and their position alone."""
    block = np.empty((len(rows), len(columns)))
    fill_uniform(block, rows, columns, seed, stream)
    return block


def seeded_solution(size: int, nrhs: int, seed: int) -> Doubles:
    """Odd multiples of 2⁻⁸: so few bits that A·x is exact, in any order, for a generated A."""
    draws = uniform(np.arange(size), np.arange(nrhs), seed, _SOLUTION_STREAM)
    return (np.floor(draws * 128) + 0.5) / 128
