"""Programs whose bursts span what the IPC model should know.

Each prepares about `size` numbers, and then yields after each burst's work.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from solvemeter.kernels import _synthetic

BURSTS = 40
_LEAST_WORK = 10**6  # Small arrays are passed over many times, so that the loop outweighs Python.


def _stream(size: int) -> Iterator[object]:
    a, b, c = np.ones((3, -(-size // 3)))
    yield None
    for _ in range(BURSTS):
        _synthetic.triad(a, b, c, _passes(size))
        yield None


def _gemm(size: int) -> Iterator[object]:
    order = math.isqrt(size // 3) + 1
    a, b, c = np.random.default_rng(0).random((3, order, order))
    yield None
    for burst in range(BURSTS):
        depth = min(order, 2 ** (burst % 8))  # From bound by memory to bound by arithmetic.
        for _ in range(_passes(size * depth // 8)):
            np.matmul(a[:, :depth], b[:depth], out=c)
        yield None


def _stencil(size: int) -> Iterator[object]:
    plate = np.random.default_rng(0).random((math.isqrt(size) + 2,) * 2)
    yield None
    for _ in range(BURSTS):
        _synthetic.relax(plate, _passes(size))
        yield None


def _random(size: int) -> Iterator[object]:
    tour, successors, place = (
        np.random.default_rng(0).permutation(size),
        np.empty(size, np.int64),
        0,
    )
    successors[tour] = np.roll(tour, -1)
    yield None
    for _ in range(BURSTS):
        place = _synthetic.chase(successors, place, _LEAST_WORK // 4)
        yield None


def _branch(size: int) -> Iterator[object]:
    values = np.random.default_rng(0).random(size)
    yield None
    for threshold in np.linspace(0, 1, BURSTS):
        yield _synthetic.sum_roots_below(values, float(threshold), _passes(size))


def _passes(work: int) -> int:
    return min(-(-_LEAST_WORK // max(1, work)), 1000)


KERNELS: dict[str, Callable[[int], Iterator[object]]] = {
    "stream": _stream,
    "gemm": _gemm,
    "stencil": _stencil,
    "random": _random,
    "branch": _branch,
}
KERNEL_NAMES = tuple(KERNELS)
