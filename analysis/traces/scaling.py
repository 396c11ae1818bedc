"""The scaling of one program over several rank counts, relative to the run with the fewest ranks.

The metrics are those of POP, the Performance Optimisation and Productivity model.
"""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict

from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS, SEVERAL_THREADS, busy_threads
from solvemeter.harness.records import configuration as configs
from solvemeter.harness.records.result import (
    COUNTED_CPU,
    SOLVING_PHASES,
    SUCCEEDED,
    ParallelResult,
    TracedResult,
)
from solvemeter.harness.records.settings import declarations
from solvemeter.harness.storage.hdf5 import enum_names
from solvemeter.harness.storage.run_file import RunFile, read_bursts_in_blocks, read_run

# The factors that need counters are given only if they covered this fraction of the computation.
_MIN_COUNTED_FRACTION = 0.95
_CONDITIONS = ("cpu", "mpi", "blas", "blas_kernel", "blas_threads")
_SOLVE_SETTINGS = [
    *("matrix", "rhs", "faults"),
    *(name for name, d in declarations(configs.RunConfig).items() if d.dimension),
]
_SOLVE_FACTS = "size nrhs precision block tolerance gemm restarts resumed_from_step"


class Layout(NamedTuple):
    """The ranks, nodes and process grid of a run. Only runs with the same layout are pooled."""

    ranks: int
    nodes: int
    grid: str


@dataclass(frozen=True)
class _Point:
    """The efficiencies and computation totals of one run in a scaling study.

    `useful_seconds` and `instructions` are sums over the run's ranks, for one repetition.
    `busy_threads` is the mean number of a rank's threads that the counts come from, or NaN if they
    cover only the thread that calls MPI.
    """

    parallel_efficiency: float
    load_balance: float
    communication_efficiency: float
    useful_seconds: float
    instructions: float
    ipc: float
    cycles_per_second: float
    busy_threads: float


@dataclass(frozen=True)
class Series:
    """The runs of one program at several rank counts, which make up one scaling table.

    Their computation can be compared only if `same_problem` is true.
    """

    title: str
    runs_by_layout: dict[Layout, list[_Point]]
    same_problem: bool = True

    def medians(self, field: str) -> np.ndarray:
        """Return the median of a field of the runs for each layout, or NaN if a run lacks it."""
        columns = ([getattr(run, field) for run in runs] for runs in self.runs_by_layout.values())
        return np.array([np.median(values) for values in columns])

    def metrics(self) -> dict[str, np.ndarray]:
        """Return POP's efficiencies and scalabilities by name, each with a value for each layout.

        The elapsed `seconds` are included, as the mean useful time per rank divided by the parallel
        efficiency. The scalabilities and the speedup are 1 for the fewest ranks, and higher is
        better. They and the global efficiency are left out unless all runs solved the same problem.
        Counts of several threads are not compared with counts that cover only one.
        """
        efficiencies = ("parallel_efficiency", "load_balance", "communication_efficiency")
        metrics = {name: self.medians(name) for name in efficiencies}
        useful = self.medians("useful_seconds")
        ranks = [layout.ranks for layout in self.runs_by_layout]
        metrics["seconds"] = useful / ranks / metrics["parallel_efficiency"]
        if not self.same_problem:
            return metrics
        work, ipc, clock = map(self.medians, ("instructions", "ipc", "cycles_per_second"))
        threads = np.array(
            [run.busy_threads for runs in self.runs_by_layout.values() for run in runs]
        )
        if np.isnan(threads).any() and (threads > SEVERAL_THREADS).any():
            work = ipc = clock = np.full(len(ranks), np.nan)
        return metrics | {
            "speedup": metrics["seconds"][0] / metrics["seconds"],
            "computation_scalability": useful[0] / useful,
            "global_efficiency": useful[0] / useful * metrics["parallel_efficiency"],
            "instruction_scalability": work[0] / work,
            "ipc_scalability": ipc / ipc[0],
            "frequency_scalability": clock / clock[0],
        }


def scaling_series(paths: Sequence[Path]) -> Iterator[Series]:
    """Group runs into scaling studies, each of one program at two or more rank counts.

    Only successful runs that have efficiencies are used. Runs that differ in their CPU, libraries
    or power limits are kept in separate series, as are runs of different problems. As an exception,
    a program that is not a solve, and has a different problem at each rank count, gives one series
    with `same_problem` false.
    """
    by_program: dict[tuple[str, str], dict[str, list[tuple[Path, RunFile]]]] = defaultdict(dict)
    for path in paths:
        run = read_run(path)
        if run.result.status in SUCCEEDED and getattr(run.result, "parallel_efficiency", None):
            limits = run.result.cpu_frequency_mhz, run.result.power_cap_watts
            conditions = json.dumps([limits, *(getattr(run.provenance, n) for n in _CONDITIONS)])
            name, problem = program_and_problem(run)
            by_program[name, conditions].setdefault(problem, []).append((path, run))
    for (name, _), by_problem in by_program.items():
        scaled = {
            problem: runs for problem, runs in by_problem.items() if _has_several_rank_counts(runs)
        }
        for problem, runs in scaled.items():
            yield Series(f"{name} {problem}".strip(), _points(runs))
        runs = [run for runs in by_problem.values() for run in runs]
        # A program's arguments often change with the rank count, so such runs still form a series.
        # Solves with different settings do not.
        has_problem_per_rank_count = len({_ranks(run) for _, run in runs}) == len(by_problem)
        if (
            not scaled
            and _has_several_rank_counts(runs)
            and has_problem_per_rank_count
            and runs[0][1].kind != "solve"
        ):
            yield Series(name, _points(runs), same_problem=False)


def program_and_problem(run: RunFile) -> tuple[str, str]:
    """Return the name of a run's program, and a text that identifies the problem that it solved.

    For a solve, these are the solver and its settings other than the ranks and the grid. For
    another program, they are its file or script name, and its arguments and parameters. An imported
    trace has an empty text.
    """
    config, result = run.configuration, run.result
    if isinstance(config, configs.ImportedTraceConfig):
        return config.application, ""
    if isinstance(config, configs.RunConfig):
        settings = {name: getattr(config, name) for name in _SOLVE_SETTINGS}
        del settings["solver"], settings["grid"]
        settings["checkpoint_dir"] = config.checkpoint_dir and "given"  # Each run has its own.
        settings |= {name: getattr(result, name) for name in _SOLVE_FACTS.split()}
        settings["block"] = config.block  # A block size that the run chose depends on the grid.
        return config.solver, ", ".join(f"{name} {v}" for name, v in settings.items() if v)
    words = result.program if isinstance(result, TracedResult) else asdict(config)["command"]
    if words[1:] and re.fullmatch(r"python[\d.]*", Path(words[0]).name):
        words = words[next((n for n, word in enumerate(words[1:], 1) if word[:1] != "-"), 0) :]
    parameters = [f"{name}={value}" for name, value in getattr(config, "parameters", {}).items()]
    return Path(words[0]).name if words else "", shlex.join([*words[1:], *parameters])


def _ranks(run: RunFile) -> int:
    """Return the number of a run's compute ranks, or of all its ranks if it is not a solve."""
    return getattr(run.result, "compute_ranks", None) or getattr(run.result, "ranks", 0)


def _has_several_rank_counts(runs: Sequence[tuple[Path, RunFile]]) -> bool:
    """Return whether the runs have more than one rank count."""
    return len({_ranks(run) for _, run in runs}) > 1


def _points(runs: Sequence[tuple[Path, RunFile]]) -> dict[Layout, list[_Point]]:
    points = defaultdict(list)
    for path, run in runs:
        layout = Layout(_ranks(run), len(run.provenance.hosts), getattr(run.result, "grid", ""))
        points[layout].append(_point(path, run))
    return dict(sorted(points.items()))


def _point(path: Path, run: RunFile) -> _Point:
    """Return a run's efficiencies, with its useful time and counters averaged over repetitions.

    The time is summed over the same bursts as the efficiencies cover, and the counters also over
    what other threads computed during MPI calls. Instructions are extrapolated to the bursts
    without counters. The values that need counters are NaN if the counters covered less than
    `_MIN_COUNTED_FRACTION` of the useful time. The clock rate is that of one busy thread.
    """
    columns = "rank", "thread", "phase", "start_seconds", "end_seconds", INSTRUCTIONS, CYCLES
    sums, covers_threads = np.zeros(5), False
    for block in read_bursts_in_blocks(path, (*columns, COUNTED_CPU)):
        covers_threads = COUNTED_CPU in block
        seconds = block["end_seconds"] - block["start_seconds"]
        if run.kind == "solve":
            codes, names = block["phase"], enum_names(block["phase"])
            seconds *= np.isin(names, SOLVING_PHASES)[codes] & (block["rank"] < _ranks(run))
        counts = np.array([block.get(event, seconds * np.nan) for event in (INSTRUCTIONS, CYCLES)])
        is_counted = np.isfinite(counts).all(axis=0) & (seconds > 0)
        useful_seconds = seconds * (block.get("thread", 0) == 0)
        terms = np.array([useful_seconds, seconds * busy_threads(block, seconds), *counts])
        sums += [useful_seconds.sum(), *terms[:, is_counted].sum(axis=1)]
    sums /= getattr(run.result, "repetitions", None) or 1
    useful, counted, busy, instructions, cycles = sums.tolist()
    if counted < _MIN_COUNTED_FRACTION * useful or not cycles:
        counted = busy = instructions = cycles = np.nan
    result = run.result
    assert isinstance(result, ParallelResult)
    efficiencies = result.parallel_efficiency, result.load_balance, result.communication_efficiency
    parallel, balance, communication = np.array(efficiencies, float)
    rates = instructions * useful / counted, instructions / cycles, cycles / busy
    threads = busy / counted if covers_threads else np.nan
    return _Point(parallel, balance, communication, useful, *rates, threads)
