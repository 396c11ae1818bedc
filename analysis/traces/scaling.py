"""The scaling of one program over several numbers of cores, relative to the run with the fewest.

The metrics are those of POP, the Performance Optimisation and Productivity model. They need to know
how the problem grows with the cores, which only a solve's file records. For another program the
user chooses a kind of scaling, or gets the metrics of each kind.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from solvemeter.analysis.traces.cores import ALWAYS_ON_CPU, shares_cores
from solvemeter.analysis.traces.events import SEVERAL_THREADS
from solvemeter.analysis.traces.identity import Identity
from solvemeter.analysis.traces.scaling_figures import Figures
from solvemeter.analysis.traces.span import EVERYTHING, Selection
from solvemeter.harness.energy.curve import Floats

#: The kinds of scaling: the problem is fixed, grows with the cores, or grows with the ranks alone.
KINDS = STRONG, WEAK, WEAK_PER_RANK = "strong", "weak", "weak-per-rank"
# A program that uses less than this fraction of its CPUs sleeps, or computes on another device.
_HARDLY_ON_CPU = 0.05


@dataclass(frozen=True)
class Run:
    """A run that can be part of a scaling study. `measure` reads its figures, which takes time."""

    name: str
    identity: Identity
    measure: Callable[[], Figures]


@dataclass(frozen=True)
class Column:
    """The repetitions of one run in a scaling study, by their names and figures.

    `shares_cores` says that they had more ranks or threads than CPUs. `is_partial` says that they
    were interrupted before the selected part ended, so that their work compares with no other.
    """

    identity: Identity
    shares_cores: bool
    is_partial: bool
    names: list[str]
    figures: list[Figures]

    @property
    def is_estimate(self) -> bool:
        """Whether a run's threads and their useful time were estimated from samples."""
        return any(run.get("threads_estimated") for run in self.figures)


@dataclass(frozen=True)
class Series:
    """The runs of one program on several numbers of cores, which make up one scaling table.

    `chosen` is the kind of scaling that the user chose, if any.
    """

    title: str
    runs: Sequence[Run]
    chosen: str | None = None
    selection: Selection = EVERYTHING

    @property
    def is_of_solves(self) -> bool:
        return self.runs[0].identity.flops is not None

    @property
    def has_one_problem(self) -> bool:
        """Whether all runs had the same arguments, or were solves of the same size."""
        return len({run.identity.problem for run in self.runs}) == 1

    @property
    def has_window(self) -> bool:
        """Whether a window of time is selected, which holds another part of each run's work."""
        return (self.selection.start_seconds, self.selection.end_seconds) != (None, None)

    @property
    def kind(self) -> str | None:
        """The kind of scaling, or None if it is not known."""
        if self.is_of_solves:
            return STRONG if self.has_one_problem else WEAK
        return self.chosen

    @property
    def kinds(self) -> list[str]:
        """The kinds of scaling for which the runs are compared, which may be none.

        Equal arguments do not tell the kind, since a program may take its size for each rank.
        """
        if self.has_window:
            return []
        if self.kind or not self.has_one_problem:
            return [self.kind] if self.kind else []
        ranks = {run.identity.ranks for run in self.runs}
        threads = {run.identity.threads or 1 for run in self.runs}
        return list(KINDS if len(ranks) > 1 and len(threads) > 1 else KINDS[:2])

    @cached_property
    def columns(self) -> list[Column]:
        """The columns of the table, from the fewest cores to the most, and partial ones last."""
        measured = [(run, run.measure()) for run in self.runs]
        # A phase of an interrupted run is whole if it was entered as often as in a finished run.
        finished = {each["visits"] for _, each in measured if not each["is_cut_off"]} - {0}
        is_idle = all(
            each["on_cpu"] * np.fmax(1, each["ranks_per_cpu"] * (run.identity.threads or 1))
            < _HARDLY_ON_CPU
            for run, each in measured
        )
        columns: dict[tuple[bool, object, bool, str], Column] = {}
        for run, figures in measured:
            own = run.identity
            is_partial = bool(figures["is_cut_off"]) and figures["visits"] not in finished
            threads = figures.get("confined_threads", own.threads or 1)
            load, on_cpu = figures["ranks_per_cpu"], figures["on_cpu"]
            is_shared = not is_idle and shares_cores(load, threads, on_cpu)
            key = is_partial, own.layout, is_shared, own.problem
            column = columns.setdefault(key, Column(own, is_shared, is_partial, [], []))
            column.names.append(run.name)
            column.figures.append(figures | {"on_cpu": np.nan} if is_idle else figures)
        return [columns[key] for key in sorted(columns)]

    def medians(self, name: str) -> Floats:
        """Return the median of a figure in each column, or NaN if one of its runs lacks it."""
        values = ([run.get(name, np.nan) for run in each.figures] for each in self.columns)
        return np.array([np.median(each) for each in values])

    @cached_property
    def on_cpu(self) -> Floats:
        """The fraction of each column's computation that ran on a CPU, or NaN if it is unknown.

        Only the first thread's CPU time is recorded. If that thread left its CPU in a run with
        several, it may just have slept while the others worked, so the fraction is unknown.
        """
        has_threads = np.array([(each.identity.threads or 1) > 1 for each in self.columns])
        of_first = self.medians("on_cpu")
        return np.where(has_threads & (of_first < ALWAYS_ON_CPU), np.nan, of_first)

    @property
    def uses_cpu_time(self) -> bool:
        """Whether computation is compared by CPU time, because wall time would count more."""
        is_shared = any(each.shares_cores for each in self.columns)
        return is_shared or bool((self.on_cpu < ALWAYS_ON_CPU).any())

    def metrics(self, kind: str = STRONG) -> dict[str, Floats]:
        """Return the speed-up and POP's scalabilities for a kind of scaling, with NaN if unknown.

        Each has a value for each column, which is 1 for the first, and higher is better. The
        speed-up is in work per second. Counts of several threads are not compared with counts that
        cover only one.
        """
        cores = np.array([each.identity.cores for each in self.columns], float)
        is_shared = np.array([each.shares_cores for each in self.columns])
        is_whole, growth = np.array([not c.is_partial for c in self.columns]), self._growth(kind)
        seconds, parallel = self.medians("seconds"), self.medians("parallel_efficiency")
        wall_seconds = parallel * cores * seconds / growth
        on_cpu = self.on_cpu if self.uses_cpu_time else np.ones_like(cores)
        own_cores = np.where(is_shared, np.nan, 1)

        instructions, ipc, clock = map(self.medians, ("instructions", "ipc", "cycles_per_second"))
        counted = np.array([run["busy_threads"] for each in self.columns for run in each.figures])
        if np.isnan(counted).any() and (counted > SEVERAL_THREADS).any():
            instructions = ipc = clock = np.full(len(cores), np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            metrics = {
                "speedup": _relative(growth / seconds),
                "global_efficiency": parallel * _relative(own_cores / wall_seconds),
                "computation_scalability": _relative(1 / (wall_seconds * on_cpu)),
                "instruction_scalability": _relative(growth / instructions),
                "ipc_scalability": _relative(ipc),
                "frequency_scalability": _relative(clock / on_cpu),
                "on_cpu_scalability": _relative(on_cpu * own_cores),
            }
        if not self.uses_cpu_time:
            metrics["on_cpu_scalability"] = np.full(len(cores), np.nan)
        return {name: np.where(np.isfinite(v) & is_whole, v, np.nan) for name, v in metrics.items()}

    def _growth(self, kind: str) -> Floats:
        """Return the size of each column's problem, in any unit, under a kind of scaling."""
        sizes = (
            own.flops or {STRONG: 1, WEAK: own.cores, WEAK_PER_RANK: own.ranks}[kind]
            for own in (column.identity for column in self.columns)
        )
        return np.fromiter(sizes, float)


def _relative(values: Floats) -> Floats:
    return values / values[0]
