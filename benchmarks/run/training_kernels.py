"""Small synthetic programs that give the IPC model a wide range of bursts to train on.

Each kernel is a generator. It allocates about `size` numbers and yields, and then yields again
after each burst of work.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import asdict
from threadpoolctl import threadpool_limits

from solvemeter.harness.launch.library import started_mpi
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.kernels import _synthetic

BURSTS = 40
# A burst makes many passes over a small array, so that the work outweighs Python's overhead.
_MIN_WORK = 10**6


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
        depth = min(order, 2 ** (burst % 8))  # This ranges from memory-bound to compute-bound.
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
    """Chase pointers in a random cycle of `size` elements, which is bound by memory latency.

    The generator yields once after its set-up, and then after each burst.
    """
    tour, successors = np.random.default_rng(0).permutation(size), np.empty(size, np.int64)
    place = 0
    successors[tour] = np.roll(tour, -1)
    yield None
    for _ in range(BURSTS):
        place = _synthetic.chase(successors, place, _MIN_WORK // 4)
        yield None


def _branch(size: int) -> Iterator[object]:
    """Branch on `size` random values, with a probability that rises from 0 to 1 over the bursts.

    The generator yields once after its set-up, and then after each burst.
    """
    values = np.random.default_rng(0).random(size)
    yield None
    for threshold in np.linspace(0, 1, BURSTS):
        yield _synthetic.sum_roots_below(values, float(threshold), _passes(size))


def _passes(work: int) -> int:
    """Return how many passes of `work` operations reach `_MIN_WORK` in a burst, at most 1,000."""
    return min(-(-_MIN_WORK // max(1, work)), 1000)


KERNELS = {
    "stream": _stream,
    "gemm": _gemm,
    "stencil": _stencil,
    "random": _random,
    "branch": _branch,
}


def run_kernel(
    name: str, size: int, output: Path, force: bool, options: MeasurementOptions
) -> bool:
    """Run and record one training kernel, and return whether this process is rank 0.

    `size` is about the number of 8-byte elements that each rank works on. The call initialises and
    finalises MPI, and works alone or under a launcher. Rank 0 writes `output`.
    """
    with started_mpi() as world, threadpool_limits(1, "blas"):
        from solvemeter.harness.recording.session import Session

        work = KERNELS[name](size)
        next(work)
        parameters: dict[str, str | float] = {"application": name, "size": size}
        session = Session(output, world, force=force, parameters=parameters, **asdict(options))
        with session, session.phase(name):
            for _ in work:
                session.comm.Barrier()
        return world.rank == 0
