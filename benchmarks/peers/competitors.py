"""The programs of a comparison. Each is timed on one case, at one or more settings.

Finding the solves that HPL timed, among the bursts of its whole program.

HPL starts its clock after broadcasting one integer, and then combines the clocks as one real
number. No message of a solve is that short, except perhaps in its last step.
"""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Protocol

import numpy as np

from solvemeter.benchmarks.run.hpl_dat import HplVariant, format_hpl_dat
from solvemeter.benchmarks.run.launch import launch
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.errors import InputError
from solvemeter.flops import nominal_flops
from solvemeter.harness.efficiency import pop_efficiencies
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.records.configuration import Precision, RunConfig
from solvemeter.harness.records.result import SOLVING_PHASES, RankPhaseRow, TracedResult
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.run_file import read_run

_INTEGER_BYTES, _REAL_BYTES = 4, 8
# How far the longest rank's span may be from HPL's own time.
_TOLERANCE, _TOLERANCE_SECONDS = 0.02, 1e-4


@dataclass(frozen=True)
class HplSolve:
    """`cpu_seconds` is a rank's mean, outside MPI."""

    bursts: int
    cpu_seconds: float
    load_balance: float
    parallel_efficiency: float


def find_solves(path: Path, seconds: Sequence[float]) -> list[HplSolve | None]:
    """The last ones in the trace, which HPL says took `seconds`. None where they do not agree."""
    run = read_run(path, ["bursts"]) if path.exists() else None
    if not (run and isinstance(run.result, TracedResult) and run.result.parallel_efficiency):
        return [None] * len(seconds)
    bursts = run.tables["bursts"]
    is_message = np.isin(bursts["call"], ["MPI_Send", "MPI_Recv"]) & (bursts["thread"] == 0)
    is_short = is_message & np.isin(bursts["call_bytes"], [_INTEGER_BYTES, _REAL_BYTES])
    spans_by_rank = []
    for rank in range(run.result.ranks or 0):
        rows = np.flatnonzero(is_short & (bursts["rank"] == rank))
        starts = np.flatnonzero(np.diff(bursts["call_bytes"][rows]) > 0)
        spans_by_rank.append([slice(rows[start] + 1, rows[start + 1] + 1) for start in starts])
    if min(map(len, spans_by_rank)) < len(seconds):
        return [None] * len(seconds)
    return [
        _solve(bursts, [spans[place] for spans in spans_by_rank], each)
        for place, each in enumerate(seconds, -len(seconds))
    ]


def _solve(bursts: Table, spans: Sequence[slice], seconds: float) -> HplSolve | None:
    starts, ends = bursts["start_seconds"], bursts["end_seconds"]
    longest = max(ends[span][-1] - starts[span][0] for span in spans)
    if abs(longest - seconds) > _TOLERANCE * seconds + _TOLERANCE_SECONDS:
        return None
    shares = pop_efficiencies([float((ends[s] - starts[s]).sum()) for s in spans], seconds)
    cpu_seconds = float(np.mean([bursts["cpu_seconds"][span].sum() for span in spans]))
    count = int(sum(span.stop - span.start for span in spans))
    return HplSolve(count, cpu_seconds, shares["load_balance"], shares["parallel_efficiency"])


_HPL_RESULT = re.compile(
    r"(?ms)^W[RC](\d)(\d)([LCR])\w+ +\d+ +(\d+) +\d+ +\d+ +[\d.]+ +([\d.]+e[-+]\d+)"
    r".*?\.{6} (PASSED|FAILED)"
)
_HPL_BROADCASTS = (1, 3, 5)  # The modified forms of the ring, the two rings and the long one.
_HPL_PANELS = "CR"


class ContenderFailed(Exception):
    pass


@dataclass(frozen=True)
class Case:
    size: int
    grid: tuple[int, int]
    precision: Precision

    @property
    def ranks(self) -> int:
        return self.grid[0] * self.grid[1]


@dataclass(frozen=True)
class Timing:
    """`gflops` counts LU's operations for every solver. `cpu_gflops` is per CPU time outside MPI.

    `cpu_seconds` is a rank's mean, outside MPI. Only our solvers have a `gemm`.
    """

    gflops: float
    block: int | None
    blas: str | None
    blas_kernel: str | None
    variant: HplVariant | None = None
    peak_rank_memory_bytes: int | None = None
    cpu_seconds: float | None = None
    cpu_gflops: float | None = None
    gemm: str | None = None
    bursts: int | None = None
    load_balance: float | None = None
    parallel_efficiency: float | None = None


class Contender(Protocol):
    def explore(self, case: Case, blocks: Sequence[int]) -> list[Timing]:
        """One timing for each setting that is worth trying."""

    def repeat(self, case: Case, like: Sequence[Timing]) -> list[Timing]:
        """Another timing at the setting of each."""


@dataclass(frozen=True)
class MeasuredSolver:
    """A whole `solvemeter run`, with measurement on."""

    solver: str
    scratch: Path
    is_mixed: bool = False

    def explore(self, case: Case, blocks: Sequence[int]) -> list[Timing]:
        return [self._time(case, block) for block in blocks]

    def repeat(self, case: Case, like: Sequence[Timing]) -> list[Timing]:
        return [self._time(case, timing.block) for timing in like]

    def config(self, case: Case, block: int | None) -> RunConfig:
        case = replace(case, precision="mixed") if self.is_mixed else case
        output = str(self.scratch / f"{self.solver}{'-mixed' * self.is_mixed}.h5")
        return RunConfig(output=output, force=True, solver=self.solver, block=block, **vars(case))

    def _time(self, case: Case, block: int | None) -> Timing:
        config = self.config(case, block)
        result = launch(config, Reporter())
        if not result.gflops:
            raise ContenderFailed(f"{self.solver} failed: {result.error}")
        run = read_run(Path(config.output), (RankPhaseRow.table,))
        solving = (row for row in run.rows(RankPhaseRow) if row.phase in SOLVING_PHASES)
        cpu_seconds = sum(row.useful_cpu_seconds for row in solving) / case.ranks
        is_without_mpi = result.parallel_efficiency is not None and cpu_seconds > 0
        return Timing(
            result.gflops,
            block,
            run.provenance.blas,
            run.provenance.blas_kernel,
            peak_rank_memory_bytes=result.peak_rank_memory_bytes,
            cpu_seconds=cpu_seconds if is_without_mpi else None,
            cpu_gflops=nominal_flops(case.size) / 1e9 / cpu_seconds if is_without_mpi else None,
            gemm=result.gemm,
            bursts=result.bursts,
            load_balance=result.load_balance,
            parallel_efficiency=result.parallel_efficiency,
        )


class Gemm:
    """Every rank multiplies square matrices at once, with BLAS."""

    def explore(self, case: Case, blocks: Sequence[int]) -> list[Timing]:
        plan = Launcher.find().plan(Placement(case.ranks))
        program = [*processes.PYTHON, "-m", "solvemeter.benchmarks.peers.gemm"]
        command = [*plan.command, *program, str(case.size), case.precision]
        output = processes.output_of(command, plan.environment)
        if not (found := re.search(r"^\{.*\}$", output, re.MULTILINE)):
            raise ContenderFailed(f"GEMM failed: {processes.output_tail(output)}")
        return [Timing(block=None, **json.loads(found[0]))]

    def repeat(self, case: Case, like: Sequence[Timing]) -> list[Timing]:
        return self.explore(case, ())


@dataclass(frozen=True)
class Hpl:
    """`program` is xhpl, or hpcc, which runs its other tests first. It runs traced."""

    program: str
    mpiexec: Sequence[str]
    scratch: Path

    def explore(self, case: Case, blocks: Sequence[int]) -> list[Timing]:
        """The block sizes and look-ahead depths, then the rest at the best of those."""
        timings = self._time(case, blocks, [HplVariant(depth=depth) for depth in (0, 1)])
        best = max(timings, key=lambda timing: timing.gflops)
        assert best.block and best.variant
        others = [
            replace(best.variant, broadcast=broadcast, panel=panel)
            for broadcast, panel in product(_HPL_BROADCASTS, _HPL_PANELS)
        ]
        more = self._time(case, [best.block], others)
        return timings + [timing for timing in more if timing.variant != best.variant]

    def repeat(self, case: Case, like: Sequence[Timing]) -> list[Timing]:
        """One launch runs every combination of the settings, of which these are picked."""
        blocks = sorted({timing.block or 1 for timing in like})
        timings = self._time(case, blocks, [timing.variant or HplVariant() for timing in like])
        by_setting = {(timing.block, timing.variant): timing for timing in timings}
        return [by_setting[timing.block, timing.variant] for timing in like]

    def _time(
        self, case: Case, blocks: Sequence[int], variants: Sequence[HplVariant]
    ) -> list[Timing]:
        for name in ("HPL.dat", "hpccinf.txt"):
            (self.scratch / name).write_text(format_hpl_dat(case.size, case.grid, blocks, variants))
        report = self.scratch / "hpccoutf.txt"
        report.write_text("")
        # A packaged HPL is built for the packaged MPI, which need not be the one that Python loads.
        beside = shutil.which("mpiexec", path=Path(self.program).parent)
        mpiexec = self.mpiexec or ([beside] if beside else [])
        plan = Launcher.find(program=mpiexec).plan(Placement(case.ranks))
        environment = plan.environment | {"OPENBLAS_VERBOSE": "2"}
        # Without counters a trace costs HPL no time that could be measured.
        trace = [*processes.SOLVEMETER, "trace", "-o", "hpl.h5", "--counter-source", "clocks"]
        (self.scratch / "hpl.h5").unlink(missing_ok=True)
        command = [*trace, "--", *plan.command, self.program]
        output = processes.output_of(command, environment, cwd=self.scratch)
        # Its own words say more about a failure than the summary of the trace does.
        output = re.split(r"(?m)^Command  ", output)[0]
        return self._with_bursts(
            case, parse_hpl_output(output + report.read_text(errors="replace"))
        )

    def _with_bursts(self, case: Case, timings: list[Timing]) -> list[Timing]:
        gigaflop, path = nominal_flops(case.size) / 1e9, self.scratch / "hpl.h5"
        solves = find_solves(path, [gigaflop / timing.gflops for timing in timings])
        return [
            replace(timing, cpu_gflops=gigaflop / solve.cpu_seconds, **vars(solve))
            if solve
            else timing
            for timing, solve in zip(timings, solves, strict=True)
        ]


def find_hpl(given: str | None = None) -> str:
    for name in [given] if given else ["xhpl", "hpcc"]:
        if found := shutil.which(name):
            return str(Path(found).absolute())
    remedy = "install hpcc, or give compare the path of xhpl with --hpl"
    raise InputError(f"HPL was not found{f' at {given}' if given else ''}; {remedy}")


def parse_hpl_output(output: str) -> list[Timing]:
    results = _HPL_RESULT.findall(output)
    if not results:
        raise ContenderFailed(f"HPL gave no result: {processes.output_tail(output)}")
    if any(verdict != "PASSED" for *_, verdict in results):
        raise ContenderFailed("HPL's residual check failed")
    kernel = re.search(r"^Core: (\w+)", output, re.MULTILINE)
    blas, name = ("openblas", kernel[1]) if kernel else (None, None)
    return [
        Timing(float(rate), int(nb), blas, name, HplVariant(int(depth), int(broadcast), panel))
        for depth, broadcast, panel, nb, rate, _ in results
    ]
