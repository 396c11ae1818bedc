"""HPL as a competitor of `compare`. It runs under a trace, in which its solves are then found."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from solvemeter.analysis.traces.span import Span
from solvemeter.benchmarks.peers.competitors import Case, CompetitorFailed, Timing, replayed
from solvemeter.benchmarks.run.hpl_dat import HplVariant, format_hpl_dat
from solvemeter.errors import InputError
from solvemeter.flops import nominal_flops
from solvemeter.harness.efficiency import Efficiencies, pop_efficiencies
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.records.result import TracedResult
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.run_file import read_run
from solvemeter.kernels.arrays import Doubles

_HPL_RESULT = re.compile(
    r"(?ms)^W[RC](\d)(\d)([LCR])\w+ +\d+ +(\d+) +\d+ +\d+ +[\d.]+ +([\d.]+e[-+]\d+)"
    r".*?\.{6} (PASSED|FAILED)"
)
_BLAS_KERNEL = re.compile(r"(?m)^Core: (\w+)")
_HPL_BROADCASTS = (1, 3, 5)  # HPL's modified ring, modified two-ring and modified long broadcast.
_HPL_PANELS = "CR"
_INTEGER_BYTES, _REAL_BYTES = 4, 8
# A solve found in the trace may differ from HPL's own time by this fraction plus these seconds.
_MISMATCH_FRACTION, _MISMATCH_SECONDS = 0.02, 1e-4


@dataclass(frozen=True)
class Hpl:
    """The HPL benchmark as a competitor, run under `solvemeter trace`.

    `program` is the path of xhpl, or of hpcc, which runs its other tests first.
    """

    program: str
    mpiexec: Sequence[str]
    scratch: Path

    def explore(self, case: Case, blocks: Sequence[int]) -> list[Timing]:
        """Time HPL at the settings that are worth trying, in two stages.

        The first stage varies the block size and the look-ahead depth. The second keeps the best of
        those, and varies the broadcast and the panel factorisation.
        """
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
        """Time HPL again at the setting of each timing in `like`, in the same order.

        A single launch runs every combination of the settings, and the extra timings are discarded.
        """
        blocks = sorted({timing.block or 1 for timing in like})
        timings = self._time(case, blocks, [timing.variant or HplVariant() for timing in like])
        by_setting = {(timing.block, timing.variant): timing for timing in timings}
        return [by_setting[timing.block, timing.variant] for timing in like]

    def _time(
        self, case: Case, blocks: Sequence[int], variants: Sequence[HplVariant]
    ) -> list[Timing]:
        """Launch HPL once, and return a timing for each combination of the settings."""
        for name in ("HPL.dat", "hpccinf.txt"):
            (self.scratch / name).write_text(format_hpl_dat(case.size, case.grid, blocks, variants))
        report = self.scratch / "hpccoutf.txt"
        report.write_text("")
        # A packaged HPL is built for the packaged MPI, which need not be the one that Python loads.
        # Open MPI takes its prefix from the launcher's path, and refuses the empty one of /bin.
        own_mpiexec = shutil.which("mpiexec", path=Path(self.program).parent.resolve())
        mpiexec = self.mpiexec or ([own_mpiexec] if own_mpiexec else [])
        plan = Launcher.find(program=mpiexec).plan(Placement(case.ranks))
        environment = plan.environment | {"OPENBLAS_VERBOSE": "2"}
        # A trace without counters adds no measurable time to HPL.
        trace = [*processes.SOLVEMETER, "trace", "-o", "hpl.h5", "--counter-source", "clocks"]
        (self.scratch / "hpl.h5").unlink(missing_ok=True)
        command = [*trace, "--", *plan.command, self.program]
        output = processes.output_of(command, environment, cwd=self.scratch)
        # Drop the trace's summary, since HPL's own output says more about a failure.
        output = re.split(r"(?m)^Command  ", output)[0]
        return self._add_trace_metrics(
            case, parse_hpl_output(output + report.read_text(errors="replace"))
        )

    def _add_trace_metrics(self, case: Case, timings: list[Timing]) -> list[Timing]:
        """Return the timings with the CPU time and efficiencies that HPL's trace shows for them."""
        gigaflop, path = nominal_flops(case.size) / 1e9, self.scratch / "hpl.h5"
        solves = _find_solves(path, [gigaflop / timing.gflops for timing in timings])
        if case.network and None in solves:
            raise CompetitorFailed("HPL cannot be replayed, since its trace shows no solve")
        for number, solve in enumerate(solves):
            if solve is None:
                continue
            cpu_seconds = float(solve.cpu_by_rank.mean())
            timings[number] = timing = replace(
                timings[number],
                bursts=solve.bursts,
                cpu_seconds=cpu_seconds,
                cpu_gflops=gigaflop / cpu_seconds,
                load_balance=solve.efficiencies["load_balance"],
                parallel_efficiency=solve.efficiencies["parallel_efficiency"],
            )
            if case.network:
                timings[number] = replayed(timing, case, path, solve.cpu_by_rank, solve.span)
        return timings


def find_hpl(given: str | None = None) -> str:
    """Return the path of the `given` program, or else of xhpl or hpcc, or raise `InputError`."""
    for name in [given] if given else ["xhpl", "hpcc"]:
        if found := shutil.which(name):
            return str(Path(found).absolute())
    remedy = "install hpcc, or give compare the path of xhpl with --hpl"
    raise InputError(f"HPL was not found{f' at {given}' if given else ''}; {remedy}")


def parse_hpl_output(output: str) -> list[Timing]:
    """Return a timing for each result in HPL's output.

    Raises `CompetitorFailed` if there is no result, or if a residual check failed.
    """
    results = _HPL_RESULT.findall(output)
    if not results:
        complaint = processes.output_tail(_BLAS_KERNEL.sub("", output))
        raise CompetitorFailed(f"HPL gave no result: {complaint}")
    if any(check != "PASSED" for *_, check in results):
        raise CompetitorFailed("HPL's residual check failed")
    kernel = _BLAS_KERNEL.search(output)
    blas, name = ("openblas", kernel[1]) if kernel else (None, None)
    return [
        Timing(float(rate), int(nb), blas, name, HplVariant(int(depth), int(broadcast), panel))
        for depth, broadcast, panel, nb, rate, _ in results
    ]


@dataclass(frozen=True)
class _HplSolve:
    """One solve in HPL's trace. `cpu_by_rank` has each rank's CPU time outside MPI."""

    span: Span
    bursts: int
    cpu_by_rank: Doubles
    efficiencies: Efficiencies


def _find_solves(path: Path, seconds: Sequence[float]) -> list[_HplSolve | None]:
    """Find the last `len(seconds)` solves in HPL's trace at `path`, and describe each.

    `seconds` has the time that HPL reported for each solve. An entry is None if the solve is not
    found, or if its time in the trace disagrees.

    HPL starts its clock after broadcasting one integer, and after the solve it combines the clocks
    as one real number. These two messages mark a solve, since none of its own is that short, except
    perhaps in its last step.
    """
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
        _measure_solve(bursts, [spans[place] for spans in spans_by_rank], each)
        for place, each in enumerate(seconds, -len(seconds))
    ]


def _measure_solve(bursts: Table, spans: Sequence[slice], seconds: float) -> _HplSolve | None:
    """Describe one HPL solve, given each rank's span of rows in `bursts`.

    Returns None if the longest span disagrees with `seconds`, the time that HPL reported.
    """
    starts, ends = bursts["start_seconds"], bursts["end_seconds"]
    longest = max(ends[span][-1] - starts[span][0] for span in spans)
    if abs(longest - seconds) > _MISMATCH_FRACTION * seconds + _MISMATCH_SECONDS:
        return None
    efficiencies = pop_efficiencies([float((ends[s] - starts[s]).sum()) for s in spans], seconds)
    edges = {rank: np.array([starts[s][0], ends[s][-1]]) for rank, s in enumerate(spans)}
    cpu_by_rank = np.array([bursts["cpu_seconds"][span].sum() for span in spans])
    count = int(sum(span.stop - span.start for span in spans))
    return _HplSolve(Span(edges), count, cpu_by_rank, efficiencies)
