"""Timing the contenders side by side: each at its best setting, in interleaved rounds."""

import os
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

from solvemeter.benchmarks.peers.contenders import Case, Contender, Timing
from solvemeter.solvers.distribution.plan import nominal_flops

GEMM = "gemm"
_BLOCKS = (32, 64, 96, 128, 192, 256, 384, 512)


def candidate_blocks(size: int) -> list[int]:
    """
    >>> candidate_blocks(7680), candidate_blocks(40)
    ([96, 128, 192, 256, 384], [10])
    """
    return [block for block in _BLOCKS if block <= size / 16][-5:] or [-(-size // 4)]


def compare(
    case: Case,
    contenders: Mapping[str, Contender],
    blocks: Sequence[int],
    rounds: int,
    announce: Callable[[str], None],
) -> list[dict[str, Any]]:
    """One row for each contender. The timings that chose a setting are not among those reported."""
    best: dict[str, Timing] = {}
    for name, contender in contenders.items():
        announce(f"tuning {name}")
        best[name] = max(contender.explore(case, blocks), key=lambda timing: timing.gflops)
        # The peers bring their own OpenBLAS, which may pick another kernel for this CPU.
        if kernel := best[name].blas_kernel:
            os.environ.setdefault("OPENBLAS_CORETYPE", kernel)

    timings: dict[str, list[Timing]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            announce(f"round {number + 1}, {name}")
            timings[name].append(contenders[name].repeat(case, best[name]))
    return [_summarise(case, name, timings) for name in timings]


def _summarise(case: Case, name: str, timings: Mapping[str, list[Timing]]) -> dict[str, Any]:
    rates, first = [timing.gflops for timing in timings[name]], timings[name][0]
    rate = median(rates)

    def ratio_to(other: str) -> float | None:
        return rate / median(t.gflops for t in timings[other]) if other in timings else None

    memory_bytes = [t.peak_rank_memory_bytes for t in timings[name] if t.peak_rank_memory_bytes]
    return {
        "name": name,
        "size": case.size,
        "grid": "{}x{}".format(*case.grid),
        "precision": case.precision,
        "block": first.block,
        "blas": first.blas,
        "blas_kernel": first.blas_kernel,
        "gflops": rate,
        "gflops_by_round": rates,
        "spread": (max(rates) - min(rates)) / rate if rates[1:] else None,
        "seconds": None if name == GEMM else nominal_flops(case.size) / 1e9 / rate,
        "ratios": {other: ratio_to(other) for other in (GEMM, "lu", "scalapack", "hpl")},
        "peak_rank_memory_bytes": max(memory_bytes, default=None),
    }
