"""Timing the competitors against each other, each at its best setting, in interleaved rounds.

Ratios of rates are taken within each round, so that a drift in the machine's speed cancels.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median, median_low
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from solvemeter.analysis.uncertainty import Estimate, median_with_interval
from solvemeter.benchmarks.peers.competitors import Case, Competitor, Gemm, MeasuredSolver, Timing
from solvemeter.benchmarks.peers.hpl import Hpl, find_hpl
from solvemeter.benchmarks.run.launch import prepare_problem
from solvemeter.errors import InputError
from solvemeter.flops import nominal_flops
from solvemeter.harness.launch.launched import is_under_launcher
from solvemeter.harness.launch.library import load_library
from solvemeter.harness.storage.output import make_folder, reserving
from solvemeter.solvers.distribution.shapes import choose_block
from solvemeter.solvers.methods import METHODS

GEMM = "gemm"
_MIXED = {f"{name}-mixed": method for name, method in METHODS.items() if not method.is_external}
TITLES = {GEMM: "DGEMM", **{name: method.title for name, method in METHODS.items()}, "hpl": "HPL"}
TITLES |= {name: f"Mixed {method.title}" for name, method in _MIXED.items()}
_BASELINES = (GEMM, "lu", "scalapack", "hpl")
# The order within a round. The machine's speed drifts least between consecutive timings, so LU,
# the main baseline, is in the middle.
_ORDER = ("hpl", "lu-mixed", GEMM, "lu", "ime", "scalapack", "ime-mixed")
_BLOCKS = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_FINALISTS, _FINAL_ROUNDS = 3, 2


class Ratio(Struct, frozen=True):
    """The median of several ratios, with a confidence interval of at least 95%.

    With fewer than six rounds there is no interval, and `low` and `high` are None.
    """

    median: float
    low: float | None
    high: float | None

    def resolves(self, fraction: float) -> bool:
        """Return whether an interval exists and is within a relative `fraction` of the median."""
        if self.low is None or self.high is None:
            return False
        return max(self.high - self.median, self.median - self.low) <= fraction * self.median

    def __str__(self) -> str:
        return str(Estimate(*astuple(self)))


def paired_ratio(values: Sequence[float], baselines: Sequence[float]) -> Ratio:
    """Divide each value by its own baseline, and return the median ratio with its interval.

    The confidence interval is at least 95%. With fewer than six values there is none.

    >>> str(paired_ratio([2, 4, 6, 8, 10, 12, 14, 16, 18], [2] * 9))
    '5 (2 to 8)'
    """
    ratios = [value / base for value, base in zip(values, baselines, strict=True)]
    return Ratio(*astuple(median_with_interval(ratios)))


class CompetitorResult(Struct):
    """A competitor's result on one case, which is one row of the output of `compare`.

    `wall_ratios` and `cpu_ratios` have its rate divided by each baseline's, by wall time and by CPU
    time outside MPI. `ratios` has only the medians of `wall_ratios`, and None for a baseline that
    did not run. `spread` is the range of the rounds' rates, divided by their median.

    If `simulated`, all but the CPU times and the memory come from replays on the given network.
    """

    name: str
    size: int
    grid: str
    precision: str
    block: int | None
    blas: str | None
    blas_kernel: str | None
    gemm: str | None
    hpl_variant: dict[str, int | str] | None
    gflops: float
    gflops_by_round: list[float]
    spread: float | None
    seconds: float | None
    cpu_seconds: float | None
    ratios: dict[str, float | None]
    wall_ratios: dict[str, Ratio]
    cpu_ratios: dict[str, Ratio]
    peak_rank_memory_bytes: int | None
    bursts: int | None
    load_balance: float | None
    parallel_efficiency: float | None
    simulated: bool
    latency_seconds: float | None
    bandwidth_bytes_per_second: float | None

    def resolves(self, fraction: float) -> bool:
        """Return whether every wall-time ratio is known to within a relative `fraction`."""
        return all(ratio.resolves(fraction) for ratio in self.wall_ratios.values())


def candidate_blocks(case: Case) -> list[int]:
    """Return up to six block sizes that are worth trying: from the default's double downwards."""
    default = choose_block(case.size, case.grid)
    return [block for block in _BLOCKS if block <= 2 * default][-6:] or [default]


@contextmanager
def available_competitors(
    cases: Sequence[Case],
    skip: Collection[str],
    hpl: str | None,
    hpl_mpiexec: Sequence[str],
    note: Callable[[str], None],
    keep: Path | None = None,
) -> Iterator[dict[str, Competitor]]:
    """Yield the competitors that are installed and not in `skip`, by name.

    `hpl` is the path of HPL if the user gave one, and `hpl_mpiexec` its launcher. `note` receives a
    message for each competitor that is missing. After the block, the file of each competitor's last
    run is copied into the directory `keep`, if that is given.

    Raises `InputError` before anything is timed if this process is under a launcher, a case cannot
    run, the given `hpl` is missing, no competitor is left, or a file in `keep` would be replaced.
    """
    if is_under_launcher():
        raise InputError("compare starts mpiexec itself; run it without a launcher")
    if any(case.network and case.ranks == 1 for case in cases):
        raise InputError("one rank has no messages to replay; give --replay a larger --grid")
    load_library()
    with (
        tempfile.TemporaryDirectory(prefix=".solvemeter-", dir=".") as folder,
        ExitStack() as reservations,
    ):
        scratch = Path(folder).absolute()
        found: dict[str, Competitor] = {} if cases[0].network else {GEMM: Gemm()}
        for name, method in METHODS.items():
            try:
                method.require_library()
                found[name] = MeasuredSolver(name, scratch)
            except InputError as absence:
                note(str(absence))
        for name, method in _MIXED.items() if cases[0].precision == "double" else ():
            found[name] = MeasuredSolver(method.name, scratch, is_mixed=True)
        for case, (name, solver) in product(cases, found.items()):
            if isinstance(solver, MeasuredSolver) and name not in skip:
                prepare_problem(solver.config(case, None))
        try:
            found["hpl"] = Hpl(find_hpl(hpl), hpl_mpiexec, scratch)
        except InputError as absence:
            if hpl:
                raise
            note(str(absence))
        if cases[0].precision == "single" and "hpl" in found:
            del found["hpl"]
            note("HPL is left out: it has no single precision")
        if not found.keys() - skip:
            raise InputError("--skip leaves nothing to compare")
        chosen = {name: found[name] for name in TITLES if name in found and name not in skip}
        kept = [keep / f"{name}.h5" for name in chosen if name != GEMM] if keep else []
        outputs = {}
        for path in kept:
            make_folder(path.parent)
            if path.exists():
                raise InputError(f"{path} exists; give --keep another directory")
            outputs[scratch / path.name] = reservations.enter_context(reserving(path, force=False))
        yield chosen
        copies = [
            output.save(partial(shutil.copyfile, last))
            for last, output in outputs.items()
            if last.exists()
        ]
        for problem in (problem for copy in copies for problem in copy.problems):
            note(problem)


def compare(
    case: Case,
    competitors: Mapping[str, Competitor],
    blocks: Sequence[int],
    rounds: int,
    resolution: float | None,
    announce: Callable[[str], None],
) -> list[CompetitorResult]:
    """Tune each competitor on one case, time them all in rounds, and return a result for each.

    Tuning tries the block sizes in `blocks`, and its timings are not among those reported. With a
    `resolution`, the rounds stop early once every wall-time ratio is known to within that fraction.
    `announce` receives a description of each activity.

    Unless OPENBLAS_CORETYPE is already set, it is set in this process's environment to the first
    BLAS kernel that a competitor reports, so that all use the same.
    """
    best: dict[str, Timing] = {}
    for name, competitor in competitors.items():
        announce(f"tuning {name}")
        best[name] = _tune(case, competitor, blocks)
        share_blas_kernel(best[name].blas_kernel)

    timings: dict[str, list[Timing]] = {name: [] for name in competitors}
    for number in range(rounds):
        for name in sorted(competitors, key=_ORDER.index, reverse=number % 2 == 1):
            announce(f"round {number + 1}, {name}")
            timings[name] += competitors[name].repeat(case, [best[name]])
        results = [_summarise(case, name, timings) for name in timings]
        if resolution and all(result.resolves(resolution) for result in results):
            break
    return results


def share_blas_kernel(kernel: str | None) -> None:
    """Make the programs that this process starts use a kernel of OpenBLAS, unless one is forced.

    ScaLAPACK and HPL link their own OpenBLAS, which may pick another kernel for this CPU.
    """
    if kernel:
        os.environ.setdefault("OPENBLAS_CORETYPE", kernel)


def _tune(case: Case, competitor: Competitor, blocks: Sequence[int]) -> Timing:
    """Find a competitor's fastest setting, and return a timing that was taken with it.

    The fastest few settings are timed again, so that one lucky timing cannot decide. A replay is
    never lucky, but one stall of the recording can lengthen it. So the better of two decides there.
    """
    timings = sorted(competitor.explore(case, blocks), key=lambda timing: -timing.gflops)
    rounds = [timings[:_FINALISTS]]
    final_rounds, summary = (1, max) if case.network else (_FINAL_ROUNDS, median)
    for _ in range(final_rounds if timings[1:] else 0):
        rounds.append(competitor.repeat(case, rounds[0]))
    return max(zip(*rounds, strict=True), key=lambda each: summary([t.gflops for t in each]))[0]


def _summarise(case: Case, name: str, timings: Mapping[str, list[Timing]]) -> CompetitorResult:
    own, baselines = timings[name], [other for other in _BASELINES if other in timings]
    rates, first = [timing.gflops for timing in own], own[0]
    wall_ratios = {b: paired_ratio(rates, [t.gflops for t in timings[b]]) for b in baselines}
    cpu_rates = {who: [t.cpu_gflops for t in timings[who] if t.cpu_gflops] for who in timings}
    comparable = [b for b in baselines if len(cpu_rates[b]) == len(cpu_rates[name]) == len(own)]
    memory_bytes = [t.peak_rank_memory_bytes for t in own if t.peak_rank_memory_bytes]

    def median_of(metric: str) -> Any:
        values = [value for timing in own if (value := getattr(timing, metric)) is not None]
        return (median_low if metric == "bursts" else median)(values) if values else None

    return CompetitorResult(
        name,
        case.size,
        "{}x{}".format(*case.grid),
        "mixed" if name in _MIXED else case.precision,
        *(first.block, first.blas, first.blas_kernel, first.gemm),
        hpl_variant=vars(first.variant) if first.variant else None,
        gflops=median(rates),
        gflops_by_round=rates,
        spread=(max(rates) - min(rates)) / median(rates) if rates[1:] else None,
        seconds=None if name == GEMM else nominal_flops(case.size) / 1e9 / median(rates),
        cpu_seconds=median_of("cpu_seconds"),
        ratios=dict.fromkeys(_BASELINES) | {b: ratio.median for b, ratio in wall_ratios.items()},
        wall_ratios=wall_ratios,
        cpu_ratios={b: paired_ratio(cpu_rates[name], cpu_rates[b]) for b in comparable},
        peak_rank_memory_bytes=max(memory_bytes, default=None),
        bursts=median_of("bursts"),
        load_balance=median_of("load_balance"),
        parallel_efficiency=median_of("parallel_efficiency"),
        simulated=case.network is not None,
        latency_seconds=case.network.latency if case.network else None,
        bandwidth_bytes_per_second=case.network.bandwidth if case.network else None,
    )
