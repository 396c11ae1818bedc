"""The coefficients of IMe's checksums and of LU's parity. The module needs no MPI."""

import itertools
import math
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from solvemeter.kernels._parity import invert, multiply
from solvemeter.kernels.arrays import Doubles

_DRAWS = 24
_LOSSES_TRIED_PER_SIZE = 500


@cache
def checksum_weights(spares: int, width: int) -> Doubles:
    """Return the checksum weights, indexed by spare and by one of `width` process columns.

    Of several seeded Gaussian draws, this is the one whose worst-case loss of ranks amplifies
    rounding errors least. With one spare or one process column, all weights are 1.
    """
    if min(spares, width) <= 1:
        return np.ones((spares, width))
    # RandomState's streams are frozen, so every NumPy release finds the same weights.
    random = np.random.RandomState(spares * 1_000_003 + width)
    losses = [
        _square_submatrices(spares, width, size, random)
        for size in range(1, min(spares, width, 8) + 1)
    ]

    def weakest_direction(weights: Doubles) -> float:
        return min(np.linalg.svdvals(weights[loss])[:, -1].min() for loss in losses)

    draws = random.standard_normal((_DRAWS, spares, width))
    draws /= np.linalg.norm(draws, axis=2, keepdims=True)
    best: Doubles = max(draws, key=weakest_direction)
    return best


def _square_submatrices(
    spares: int, width: int, size: int, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Return index arrays that select all `size` × `size` submatrices of the weights.

    `weights[result]` is a stack of these submatrices. If there are too many, it is a random sample.
    """
    if math.comb(spares, size) * math.comb(width, size) <= _LOSSES_TRIED_PER_SIZE:
        choices = (itertools.combinations(range(count), size) for count in (spares, width))
        rows, columns = np.array(list(itertools.product(*choices))).transpose(1, 0, 2)
    else:
        rows, columns = (
            random.rand(_LOSSES_TRIED_PER_SIZE, count).argsort()[:, :size]
            for count in (spares, width)
        )
    return rows[:, :, None], columns[:, None, :]


def checksum_combinations(weights: Doubles, lost: Sequence[int]) -> dict[int, Doubles]:
    """Return the coefficients that rebuild each lost compute rank from its process row.

    The members of the row are numbered with the compute ranks first, and then the spares. `lost`
    and the result's keys are such numbers. Each value has a coefficient for every member, which is
    0 for a lost one. Every surviving checksum is used.
    """
    spares, width = weights.shape
    unknown = [member for member in lost if member < width]
    usable = [spare for spare in range(spares) if width + spare not in lost]
    # Each checksum says: spare - Σ w·(surviving ranks) = Σ w·(lost ranks).
    remainders = np.hstack([-weights, np.identity(spares)])[usable]
    remainders[:, unknown] = 0
    combinations = np.linalg.pinv(weights[np.ix_(usable, unknown)]) @ remainders
    return dict(zip(unknown, combinations, strict=True))


def _parity_weights(spare: int, compute_ranks: int) -> list[int]:
    """Return the coefficient in GF(2¹⁶) of each compute rank in one spare's parity.

    The coefficients are a row of a Cauchy matrix, scaled so that the first spare's parity is plain
    XOR. Every square submatrix of such a matrix is invertible.
    """
    return [
        multiply(rank ^ compute_ranks, invert(rank ^ (compute_ranks + spare)))
        for rank in range(compute_ranks)
    ]


@lru_cache(maxsize=16)
def parity_combinations(
    compute_ranks: int, spares: int, lost: tuple[int, ...]
) -> dict[int, list[int]]:
    """Return the coefficients in GF(2¹⁶) that rebuild each lost rank from the survivors.

    The lost ranks may be compute ranks or spares, which are numbered after the compute ranks. Each
    list has a coefficient for every rank, which is 0 for a lost one.
    """
    # Each spare gives one equation: Σ w·(compute ranks) + spare = 0.
    equations = [
        _parity_weights(spare, compute_ranks) + [int(other == spare) for other in range(spares)]
        for spare in range(spares)
    ]
    solved: dict[int, list[int]] = {}
    # Solve for the lost spares first, so that each keeps its own equation.
    for rank in sorted(lost, reverse=True):
        pivot = equations.pop(next(i for i, equation in enumerate(equations) if equation[rank]))
        inverse = invert(pivot[rank])
        pivot = [multiply(inverse, term) for term in pivot]
        for equation in [*equations, *solved.values()]:
            factor = equation[rank]
            equation[:] = [a ^ multiply(factor, b) for a, b in zip(equation, pivot, strict=True)]
        solved[rank] = pivot
    for rank, equation in solved.items():
        equation[rank] = 0
    return solved
