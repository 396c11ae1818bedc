"""Timing the contenders side by side: each at its best setting, in interleaved rounds."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import median

from msgspec import Struct

from solvemeter.benchmarks.peers import contenders as programs
from solvemeter.benchmarks.peers.contenders import Case, Contender, MeasuredSolver, Timing
from solvemeter.benchmarks.run.launch import settle
from solvemeter.errors import InputError
from solvemeter.harness.launch.launched import is_under_launcher
from solvemeter.harness.launch.library import load_library
from solvemeter.solvers.distribution.plan import nominal_flops
from solvemeter.solvers.methods import METHODS

GEMM = "gemm"
TITLES = {GEMM: "DGEMM", **{name: method.title for name, method in METHODS.items()}, "hpl": "HPL"}
_BASELINES = (GEMM, "lu", "scalapack", "hpl")
_BLOCKS = (32, 64, 96, 128, 192, 256, 384, 512)


class Standing(Struct):
    """One contender on one case. `ratios` has its median rate over those of the baselines."""

    name: str
    size: int
    grid: str
    precision: str
    block: int | None
    blas: str | None
    blas_kernel: str | None
    gflops: float
    gflops_by_round: list[float]
    spread: float | None
    seconds: float | None
    ratios: dict[str, float | None]
    peak_rank_memory_bytes: int | None


def candidate_blocks(size: int) -> list[int]:
    """
    >>> candidate_blocks(7680), candidate_blocks(40)
    ([96, 128, 192, 256, 384], [10])
    """
    return [block for block in _BLOCKS if block <= size / 16][-5:] or [-(-size // 4)]


@contextmanager
def available_contenders(
    cases: Sequence[Case],
    skip: Collection[str],
    hpl: str | None,
    hpl_mpiexec: Sequence[str],
    note: Callable[[str], None],
) -> Iterator[dict[str, Contender]]:
    """Refuses a case that cannot run before any is timed."""
    if is_under_launcher():
        raise InputError("compare starts mpiexec itself; run it without a launcher")
    load_library()
    with tempfile.TemporaryDirectory(prefix=".solvemeter-", dir=".") as folder:
        scratch = Path(folder).absolute()
        found: dict[str, Contender] = {GEMM: programs.Gemm()}
        for name, method in METHODS.items():
            try:
                method.require_library()
                found[name] = MeasuredSolver(name, scratch)
            except InputError as absence:
                note(str(absence))
        for case, solver in product(cases, found.values()):
            if isinstance(solver, MeasuredSolver):
                settle(solver.config(case, None))
        try:
            found["hpl"] = programs.Hpl(programs.find_hpl(hpl), hpl_mpiexec, scratch)
        except InputError as absence:
            if hpl:
                raise
            note(str(absence))
        if cases[0].precision == "single" and "hpl" in found:
            del found["hpl"]
            note("HPL is left out: it has no single precision")
        if not found.keys() - skip:
            raise InputError("everything is skipped; there is nothing to compare")
        yield {name: contender for name, contender in found.items() if name not in skip}


def compare(
    case: Case,
    contenders: Mapping[str, Contender],
    blocks: Sequence[int],
    rounds: int,
    announce: Callable[[str], None],
) -> list[Standing]:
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


def _summarise(case: Case, name: str, timings: Mapping[str, list[Timing]]) -> Standing:
    medians = {other: median(t.gflops for t in rounds) for other, rounds in timings.items()}
    rates, first, rate = [t.gflops for t in timings[name]], timings[name][0], medians[name]
    memory_bytes = [t.peak_rank_memory_bytes for t in timings[name] if t.peak_rank_memory_bytes]
    setting = "{}x{}".format(*case.grid), case.precision, first.block, first.blas, first.blas_kernel
    return Standing(
        name,
        case.size,
        *setting,
        gflops=rate,
        gflops_by_round=rates,
        spread=(max(rates) - min(rates)) / rate if rates[1:] else None,
        seconds=None if name == GEMM else nominal_flops(case.size) / 1e9 / rate,
        ratios={other: rate / medians[other] if other in medians else None for other in _BASELINES},
        peak_rank_memory_bytes=max(memory_bytes, default=None),
    )
