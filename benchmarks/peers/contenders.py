"""The programs of a comparison. Each is timed on one case, at one or more settings."""

import json
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from solvemeter.benchmarks.run.hpl_dat import format_hpl_dat
from solvemeter.benchmarks.run.launch import launch
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.errors import InputError
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.storage.configuration import Precision, RunConfig
from solvemeter.harness.storage.run_file import read_run

_HPL_RESULT = re.compile(
    r"(?ms)^W[RC](\d)\w+ +\d+ +(\d+) +\d+ +\d+ +[\d.]+ +([\d.]+e[-+]\d+).*?\.{6} (PASSED|FAILED)"
)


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
    """`gflops` counts LU's operations for every solver. `depth` is that of HPL's look-ahead."""

    gflops: float
    block: int | None
    blas: str | None
    blas_kernel: str | None
    depth: int | None = None
    peak_rank_memory_bytes: int | None = None


class Contender(Protocol):
    def explore(self, case: Case, blocks: Sequence[int]) -> list[Timing]:
        """One timing for each setting that is worth trying."""

    def repeat(self, case: Case, best: Timing) -> Timing:
        """Another timing at the same setting."""


@dataclass(frozen=True)
class MeasuredSolver:
    """A whole `solvemeter run`, with measurement on."""

    solver: str
    scratch: Path

    def explore(self, case: Case, blocks: Sequence[int]) -> list[Timing]:
        return [self._time(case, block) for block in blocks]

    def repeat(self, case: Case, best: Timing) -> Timing:
        return self._time(case, best.block)

    def config(self, case: Case, block: int | None) -> RunConfig:
        output = str(self.scratch / "run.h5")
        return RunConfig(output=output, force=True, solver=self.solver, block=block, **vars(case))

    def _time(self, case: Case, block: int | None) -> Timing:
        config = self.config(case, block)
        result = launch(config, Reporter())
        if not result.gflops:
            raise ContenderFailed(f"{self.solver} failed: {result.error}")
        used = read_run(Path(config.output)).provenance
        memory_bytes = result.peak_rank_memory_bytes
        return Timing(result.gflops, block, used.blas, used.blas_kernel, None, memory_bytes)


class Gemm:
    """Every rank multiplies square matrices at once: the rate that no solver can pass."""

    def explore(self, case: Case, blocks: Sequence[int]) -> list[Timing]:
        plan = Launcher.find().plan(Placement(case.ranks))
        program = [sys.executable, "-P", "-m", "solvemeter.benchmarks.peers.gemm"]
        command = [*plan.command, *program, str(case.size), case.precision]
        output = processes.output_of(command, plan.environment)
        if not (found := re.search(r"^\{.*\}$", output, re.MULTILINE)):
            raise ContenderFailed(f"GEMM failed: {processes.output_tail(output)}")
        report = json.loads(found[0])
        return [Timing(report["gflops"], None, report["blas"], report["blas_kernel"])]

    def repeat(self, case: Case, best: Timing) -> Timing:
        return self.explore(case, ())[0]


@dataclass(frozen=True)
class Hpl:
    """`program` is xhpl, or hpcc, which runs its other tests first."""

    program: str
    mpiexec: Sequence[str]
    scratch: Path

    def explore(self, case: Case, blocks: Sequence[int]) -> list[Timing]:
        return self._time(case, blocks, depths=(0, 1))

    def repeat(self, case: Case, best: Timing) -> Timing:
        return self._time(case, [best.block or 1], [best.depth or 0])[0]

    def _time(self, case: Case, blocks: Sequence[int], depths: Sequence[int]) -> list[Timing]:
        for name in ("HPL.dat", "hpccinf.txt"):
            (self.scratch / name).write_text(format_hpl_dat(case.size, case.grid, blocks, depths))
        report = self.scratch / "hpccoutf.txt"
        report.write_text("")
        # A packaged HPL is built for the packaged MPI, which need not be the one that Python loads.
        beside = shutil.which("mpiexec", path=Path(self.program).parent)
        mpiexec = self.mpiexec or ([beside] if beside else [])
        plan = Launcher.find(program=mpiexec).plan(Placement(case.ranks))
        environment = plan.environment | {"OPENBLAS_VERBOSE": "2"}
        output = processes.output_of([*plan.command, self.program], environment, cwd=self.scratch)
        return parse_hpl_output(output + report.read_text(errors="replace"))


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
    return [Timing(float(rate), int(nb), blas, name, int(depth)) for depth, nb, rate, _ in results]
