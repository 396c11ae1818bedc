"""The programs that `compare` times: solvemeter's solvers, ScaLAPACK and GEMM.

Each is timed on one case, at one or more settings. hpl.py has one more competitor.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from msgspec import structs

from solvemeter.analysis.traces.replay import Network
from solvemeter.analysis.traces.span import Span
from solvemeter.analysis.traces.what_if import predict_time
from solvemeter.benchmarks.run.hpl_dat import HplVariant
from solvemeter.benchmarks.run.launch import launch
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.errors import InputError
from solvemeter.flops import nominal_flops
from solvemeter.harness.efficiency import pop_efficiencies
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.records.configuration import Precision, RunConfig
from solvemeter.harness.records.result import SOLVING_PHASES, RankPhaseRow
from solvemeter.harness.storage.run_file import read_run
from solvemeter.kernels.arrays import Doubles


class CompetitorFailed(Exception):
    """The error that a competitor gave no timing, or a wrong answer."""


@dataclass(frozen=True)
class Case:
    """A problem of a comparison: a matrix size, a process grid and a precision.

    With a `network`, every time is simulated, by a replay in which each rank has a core to itself.
    """

    size: int
    grid: tuple[int, int]
    precision: Precision
    network: Network | None = None

    @property
    def ranks(self) -> int:
        return self.grid[0] * self.grid[1]


@dataclass(frozen=True)
class Timing:
    """A timed run of a competitor, with the settings that it used.

    `gflops` counts LU's operations for every solver. `cpu_seconds` is the CPU time outside MPI, as
    a mean over the ranks, and `cpu_gflops` is the rate by that time. `gemm` names the kernel of the
    large products, and only solvemeter's own solvers have one.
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


class Competitor(Protocol):
    """The interface of a program that `compare` can tune and time."""

    def explore(self, case: Case, blocks: Sequence[int]) -> list[Timing]:
        """Time the case once at each setting that is worth trying, and return the timings."""

    def repeat(self, case: Case, like: Sequence[Timing]) -> list[Timing]:
        """Time the case again at the setting of each timing in `like`, in the same order."""


@dataclass(frozen=True)
class MeasuredSolver:
    """A competitor that is timed as a complete `solvemeter run`, with measurement on."""

    solver: str
    scratch: Path
    is_mixed: bool = False

    def explore(self, case: Case, blocks: Sequence[int]) -> list[Timing]:
        return [self._time(case, block) for block in blocks]

    def repeat(self, case: Case, like: Sequence[Timing]) -> list[Timing]:
        return [self._time(case, timing.block) for timing in like]

    def config(self, case: Case, block: int | None) -> RunConfig:
        """Return the configuration of the run that times this solver on a case."""
        precision = "mixed" if self.is_mixed else case.precision
        output = str(self.scratch / f"{self.solver}{'-mixed' * self.is_mixed}.h5")
        problem = RunConfig(solver=self.solver, size=case.size, grid=case.grid, precision=precision)
        return structs.replace(problem, output=output, force=True, block=block)

    def _time(self, case: Case, block: int | None) -> Timing:
        config = self.config(case, block)
        result = launch(config, Reporter())
        if not result.gflops:
            raise CompetitorFailed(f"{self.solver} failed: {result.error}")
        run = read_run(Path(config.output), (RankPhaseRow.table,))
        solving = (row for row in run.rows(RankPhaseRow) if row.phase in SOLVING_PHASES)
        cpu_by_rank = np.zeros(case.ranks)
        for row in solving:
            cpu_by_rank[row.rank] += row.useful_cpu_seconds
        cpu_seconds = float(cpu_by_rank.mean())
        is_without_mpi = result.parallel_efficiency is not None and cpu_seconds > 0
        timing = Timing(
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
        return replayed(timing, case, Path(config.output), cpu_by_rank) if case.network else timing


def replayed(
    timing: Timing, case: Case, path: Path, cpu_by_rank: Doubles, span: Span | None = None
) -> Timing:
    """Return a timing with the rate and the efficiencies that a replay of its run's file gives.

    `cpu_by_rank` has each rank's CPU time outside MPI. `span` is the part of the run that is the
    solve, if the file does not say so itself.
    """
    assert case.network
    try:
        seconds = predict_time(path, case.network, own_cores=True, span=span).seconds
    except InputError as refusal:
        raise CompetitorFailed(str(refusal)) from None
    efficiencies = pop_efficiencies(cpu_by_rank.tolist(), seconds)
    return replace(
        timing,
        gflops=nominal_flops(case.size) / 1e9 / seconds,
        load_balance=efficiencies.get("load_balance"),
        parallel_efficiency=efficiencies.get("parallel_efficiency"),
    )


class Gemm:
    """A competitor in which all ranks multiply square matrices with BLAS at the same time."""

    def explore(self, case: Case, blocks: Sequence[int]) -> list[Timing]:
        plan = Launcher.find().plan(Placement(case.ranks))
        program = [*processes.PYTHON, "-m", "solvemeter.benchmarks.peers.gemm"]
        command = [*plan.command, *program, str(case.size), case.precision]
        output = processes.output_of(command, plan.environment)
        if not (found := re.search(r"^\{.*\}$", output, re.MULTILINE)):
            raise CompetitorFailed(f"GEMM failed: {processes.output_tail(output)}")
        return [Timing(block=None, **json.loads(found[0]))]

    def repeat(self, case: Case, like: Sequence[Timing]) -> list[Timing]:
        return self.explore(case, ())
