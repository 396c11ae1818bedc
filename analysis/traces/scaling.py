"""The POP metrics of one program at several rank counts, against the fewest."""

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

from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS
from solvemeter.harness.records import configuration as configs
from solvemeter.harness.records.result import (
    SOLVING_PHASES,
    SUCCEEDED,
    ParallelResult,
    TracedResult,
)
from solvemeter.harness.records.settings import declarations
from solvemeter.harness.storage.hdf5 import enum_names
from solvemeter.harness.storage.run_file import RunFile, read_bursts_in_blocks, read_run

# The counters' factors are given only if they saw this share of the computation.
_LEAST_COUNTED_SHARE = 0.95
_CONDITIONS = ("cpu", "mpi", "blas", "blas_kernel", "blas_threads")
_SOLVE_SETTINGS = [
    *("matrix", "rhs", "faults"),
    *(name for name, d in declarations(configs.RunConfig).items() if d.dimension),
]
_SOLVE_FACTS = "size nrhs precision block tolerance gemm restarts resumed_from_step"


class Layout(NamedTuple):
    """Runs are taken together only if they have the same."""

    ranks: int
    nodes: int
    grid: str


@dataclass(frozen=True)
class Point:
    """One run. `useful_seconds` and `instructions` are sums over its ranks, for one repetition."""

    parallel_efficiency: float
    load_balance: float
    communication_efficiency: float
    useful_seconds: float
    instructions: float
    ipc: float
    cycles_per_second: float


@dataclass(frozen=True)
class Series:
    """Runs of one program. Only if they `share_problem` can their computation be compared."""

    title: str
    runs_by_layout: dict[Layout, list[Point]]
    share_problem: bool = True

    def medians(self, figure: str) -> np.ndarray:
        """For each layout. NaN where a run lacks it."""
        columns = ([getattr(run, figure) for run in runs] for runs in self.runs_by_layout.values())
        return np.array([np.median(values) for values in columns])

    def metrics(self) -> dict[str, np.ndarray]:
        """The names are POP's. Each of the scalabilities is 1 for the fewest ranks."""
        shares = ("parallel_efficiency", "load_balance", "communication_efficiency")
        metrics = {name: self.medians(name) for name in shares}
        useful = self.medians("useful_seconds")
        ranks = [layout.ranks for layout in self.runs_by_layout]
        metrics["seconds"] = useful / ranks / metrics["parallel_efficiency"]
        if not self.share_problem:
            return metrics
        work, ipc, clock = map(self.medians, ("instructions", "ipc", "cycles_per_second"))
        return metrics | {
            "speedup": metrics["seconds"][0] / metrics["seconds"],
            "computation_scalability": useful[0] / useful,
            "global_efficiency": useful[0] / useful * metrics["parallel_efficiency"],
            "instruction_scalability": work[0] / work,
            "ipc_scalability": ipc / ipc[0],
            "frequency_scalability": clock / clock[0],
        }


def scaling_series(paths: Sequence[Path]) -> Iterator[Series]:
    """Of the runs that succeeded and have efficiencies. Unlike conditions are kept apart."""
    by_program: dict[tuple[str, str], dict[str, list[tuple[Path, RunFile]]]] = defaultdict(dict)
    for path in paths:
        run = read_run(path)
        if run.result.status in SUCCEEDED and getattr(run.result, "parallel_efficiency", None):
            limits = run.result.cpu_frequency_mhz, run.result.power_cap_watts
            conditions = json.dumps([limits, *(getattr(run.provenance, n) for n in _CONDITIONS)])
            name, problem = program_and_problem(run)
            by_program[name, conditions].setdefault(problem, []).append((path, run))
    for (name, _), by_problem in by_program.items():
        scaled = {problem: runs for problem, runs in by_problem.items() if _is_scaled(runs)}
        for problem, runs in scaled.items():
            yield Series(f"{name} {problem}".strip(), _points(runs))
        runs = [run for runs in by_problem.values() for run in runs]
        # Arguments often follow the rank count. Solves with other settings are other things.
        is_one_each = len({_ranks(run) for _, run in runs}) == len(by_problem)
        if not scaled and _is_scaled(runs) and is_one_each and runs[0][1].kind != "solve":
            yield Series(name, _points(runs), share_problem=False)


def program_and_problem(run: RunFile) -> tuple[str, str]:
    """What ran, and on what: all of its settings but the ranks."""
    config, result = run.configuration, run.result
    if isinstance(config, configs.TraceConfig):
        return config.application, ""
    if isinstance(config, configs.RunConfig):
        settings = {name: getattr(config, name) for name in _SOLVE_SETTINGS}
        del settings["solver"], settings["grid"]
        settings["checkpoint_dir"] = config.checkpoint_dir and "given"  # Each run has its own.
        settings |= {name: getattr(result, name) for name in _SOLVE_FACTS.split()}
        settings["block"] = config.block  # One that was left open follows the grid.
        return config.solver, ", ".join(f"{name} {v}" for name, v in settings.items() if v)
    words = result.program if isinstance(result, TracedResult) else asdict(config)["command"]
    if words[1:] and re.fullmatch(r"python[\d.]*", Path(words[0]).name):
        words = words[next((n for n, word in enumerate(words[1:], 1) if word[:1] != "-"), 0) :]
    parameters = [f"{name}={value}" for name, value in getattr(config, "parameters", {}).items()]
    return Path(words[0]).name if words else "", shlex.join([*words[1:], *parameters])


def _ranks(run: RunFile) -> int:
    return getattr(run.result, "compute_ranks", None) or getattr(run.result, "ranks", 0)


def _is_scaled(runs: Sequence[tuple[Path, RunFile]]) -> bool:
    return len({_ranks(run) for _, run in runs}) > 1


def _points(runs: Sequence[tuple[Path, RunFile]]) -> dict[Layout, list[Point]]:
    points = defaultdict(list)
    for path, run in runs:
        layout = Layout(_ranks(run), len(run.provenance.hosts), getattr(run.result, "grid", ""))
        points[layout].append(_point(path, run))
    return dict(sorted(points.items()))


def _point(path: Path, run: RunFile) -> Point:
    """Over the same bursts as the run's own efficiencies."""
    columns = "rank", "thread", "phase", "start_seconds", "end_seconds", INSTRUCTIONS, CYCLES
    sums = np.zeros(4)
    for block in read_bursts_in_blocks(path, columns):
        seconds = block["end_seconds"] - block["start_seconds"]
        seconds *= block.get("thread", 0) == 0
        if run.kind == "solve":
            codes, names = block["phase"], enum_names(block["phase"])
            seconds *= np.isin(names, SOLVING_PHASES)[codes] & (block["rank"] < _ranks(run))
        counts = np.array([block.get(event, seconds * np.nan) for event in (INSTRUCTIONS, CYCLES)])
        is_counted = np.isfinite(counts).all(axis=0) & (seconds > 0)
        sums += [seconds.sum(), seconds[is_counted].sum(), *counts[:, is_counted].sum(axis=1)]
    useful, counted, instructions, cycles = sums / (getattr(run.result, "repetitions", None) or 1)
    if counted < _LEAST_COUNTED_SHARE * useful or not cycles:
        counted = instructions = cycles = np.nan
    result = run.result
    assert isinstance(result, ParallelResult)
    shares = result.parallel_efficiency, result.load_balance, result.communication_efficiency
    parallel, balance, communication = np.array(shares, float)
    rates = instructions * useful / counted, instructions / cycles, cycles / counted
    return Point(parallel, balance, communication, useful, *rates)
