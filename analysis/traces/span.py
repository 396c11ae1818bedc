"""The part of a run that an analysis covers: which ranks, and which stretches of their time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from solvemeter.errors import InputError
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.interception.calls import ENDING_CALLS
from solvemeter.harness.records.result import STARTUP, SUCCEEDED
from solvemeter.harness.storage.hdf5 import Table, enum_names, rows_of
from solvemeter.harness.storage.run_file import RunFile, read_bursts_in_blocks, read_run

#: The resolution of the clock. Less time than this in a span is an error of rounding.
TICK_SECONDS = 1e-9
SPAN_COLUMNS = (
    *("rank", "thread", "phase", "in_span"),
    *("start_seconds", "end_seconds", "call", "call_seconds"),
)


@dataclass(frozen=True)
class Selection:
    """A phase, a window of time, or both, to which the user restricts an analysis.

    The times are on the run's clock, as in its table of phases. A selection of nothing is false,
    and stands for the span that the run's efficiencies cover.
    """

    phase: str | None = None
    start_seconds: float | None = None
    end_seconds: float | None = None

    def __bool__(self) -> bool:
        return (self.phase, self.start_seconds, self.end_seconds) != (None, None, None)

    def __str__(self) -> str:
        """Describe the selection, as in "the phase halo from 2 s to 3.5 s"."""
        bounds = {"from": self.start_seconds, "to": self.end_seconds}
        times = [f"{word} {time:.10g} s" for word, time in bounds.items() if time is not None]
        return " ".join(["the run" if self.phase is None else f"the phase {self.phase}", *times])


#: The selection of the whole span that a run's efficiencies cover.
EVERYTHING = Selection()


@dataclass(frozen=True)
class Span:
    """The stretches of time that an analysis covers on each of its ranks.

    `edges` maps each rank to the starts and ends of its stretches, alternating and in order.
    `is_cut_off` says that a rank's record ends before the selection does. The span stops there,
    unless it `goes_past_cut`.
    """

    edges: dict[int, Floats]
    is_cut_off: bool = False
    goes_past_cut: bool = False

    @property
    def seconds_by_rank(self) -> dict[int, float]:
        return {rank: float(np.diff(edges)[::2].sum()) for rank, edges in self.edges.items()}

    @property
    def seconds(self) -> float:
        """The elapsed time, which is the longest time that any rank spent in the span."""
        return max(self.seconds_by_rank.values(), default=0)

    def overlap(self, ranks: NDArray[np.integer], starts: Floats, ends: Floats) -> Floats:
        """Return how many seconds of each interval on a rank lie in the span."""
        seconds = np.zeros(len(ranks))
        for rank, rows in _by_rank(ranks):
            edges = self.edges.get(rank, np.empty(0))
            if len(edges) == 2:
                seconds[rows] = np.clip(ends[rows], *edges) - np.clip(starts[rows], *edges)
            elif len(edges):
                covered = np.append(0, np.cumsum(np.diff(edges) * (np.arange(1, len(edges)) % 2)))
                seconds[rows] = np.interp(ends[rows], edges, covered)
                seconds[rows] -= np.interp(starts[rows], edges, covered)
        return seconds

    def contains(self, ranks: NDArray[np.integer], times: Floats) -> NDArray[np.bool_]:
        """Return whether each moment on a rank lies in the span. The end of a stretch does not."""
        is_inside = np.zeros(len(ranks), bool)
        for rank, rows in _by_rank(ranks):
            is_inside[rows] = np.searchsorted(self.edges.get(rank, ()), times[rows], "right") % 2
        return is_inside


def runs_of(values: NDArray[np.integer]) -> Iterator[tuple[int, slice]]:
    """Yield each run of equal values in an array, as the value and the slice that has it."""
    firsts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()][: len(values)]
    for first, end in zip(firsts, [*firsts[1:], len(values)], strict=False):
        yield int(values[first]), slice(first, end)


def _by_rank(ranks: NDArray[np.integer]) -> Iterator[tuple[int, slice | NDArray[np.intp]]]:
    """Yield each rank in an array, with the rows that have it."""
    if (ranks[1:] >= ranks[:-1]).all():
        yield from runs_of(ranks)
    else:
        order = np.argsort(ranks, kind="stable")
        yield from ((rank, order[rows]) for rank, rows in runs_of(ranks[order]))


def find_span(
    path: Path,
    selection: Selection = EVERYTHING,
    blocks: Iterable[Table] | None = None,
    until_cut: bool = False,
) -> Span:
    """Return the stretches of time on each rank that a selection covers in a run with bursts.

    Without a phase, that is the span of the run's efficiencies, or its part within the window: for
    a trace, from the return of MPI_Init to the call of MPI_Finalize, and for a solve, the compute
    ranks' solving phases. A caller that reads the bursts anyway can pass their `blocks`, with the
    `SPAN_COLUMNS`. Raise `InputError` if the selection covers nothing.

    If a rank's record was cut off, a selection that begins before that moment ends there, and so
    does any span with `until_cut`. Any other span goes on to the end of the run, so that it has the
    calls and the computation in which the ranks were stuck.
    """
    run = read_run(path, ["phases"])
    stretches: dict[int, list[Floats]] = defaultdict(list)
    record_ends: dict[int, float] = {}
    phases: dict[str, None] = {}
    is_open: dict[int, bool] = {}
    for block in blocks or read_bursts_in_blocks(path, SPAN_COLUMNS):
        if "start_seconds" not in block:
            break
        if not block.keys() & {"phase", "in_span"}:
            # On each rank, a trace from another tool lasts until its last call ends.
            leaves = np.fmax(
                block["end_seconds"] + block.get("call_seconds", math.inf), block["end_seconds"]
            )
            for rank, rows in _by_rank(block["rank"]):
                last = max(leaves[rows].max(), *(each[1] for each in stretches[rank]), 0)
                stretches[rank] = [np.array([0, min(last, run.result.seconds or last)])]
                record_ends[rank] = stretches[rank][0][1]
            continue
        if "thread" in block and block["thread"].any():
            block = {name: column[block["thread"] == 0] for name, column in block.items()}
        if "phase" in block:
            names = enum_names(block["phase"])
            phases |= dict.fromkeys(names[code] for code in _distinct(block["phase"]))
            is_covered = _covers(run, selection, names).take(block["phase"])
        else:  # The ranks of an import are interleaved.
            block = rows_of(block, np.argsort(block["rank"], kind="stable"))
            is_covered = block["in_span"] & (selection.phase is None)
        leaves, is_final = return_times(block, run)
        for rank, rows in runs_of(block["rank"]):
            changes = np.diff(is_covered[rows], prepend=False, append=False).nonzero()[0]
            edges = np.empty(len(changes))
            edges[::2] = block["start_seconds"][rows][changes[::2]]
            edges[1::2] = leaves[rows][changes[1::2] - 1]
            if is_open.get(rank) and is_covered[rows][0]:  # The last block's stretch goes on.
                edges[0], stretches[rank][-1] = stretches[rank][-1][-2], stretches[rank][-1][:-2]
            stretches[rank].append(edges)
            is_open[rank] = is_covered[rows][-1]
            record_ends[rank] = math.inf if is_final[rows][-1] else leaves[rows][-1]

    ranks = getattr(run.result, "compute_ranks", None) or math.inf
    has_ended = run.result.status in SUCCEEDED or getattr(run.result, "parallel_efficiency", None)
    cut_seconds = math.inf if has_ended else min(record_ends.values(), default=0)
    start = -math.inf if selection.start_seconds is None else selection.start_seconds
    end = math.inf if selection.end_seconds is None else selection.end_seconds
    joined = {rank: np.concatenate(each) for rank, each in stretches.items() if rank < ranks}
    if run.kind == "trace":  # The spare ranks of an exported solve have no part in its span.
        joined = {rank: edges for rank, edges in joined.items() if len(edges)}
    goes_on = cut_seconds < end and not until_cut and (not selection or start >= cut_seconds)
    for rank, edges in joined.items() if goes_on and run.kind == "traced" else ():
        if len(edges) and edges[-1] == record_ends[rank]:
            edges[-1] = max(edges[-1], end_of_run(run))
    window = start, max(start, end if goes_on else min(end, cut_seconds))
    clipped = {rank: edges.clip(*window) for rank, edges in joined.items()}
    span = Span(clipped, bool(cut_seconds < end), bool(goes_on))
    if selection and not span.seconds:
        raise InputError(_why_empty(path, selection, list(phases), stretches))
    return span


def _distinct(codes: NDArray[np.integer]) -> list[int]:
    """Return the distinct values of an array in which equal ones mostly follow each other."""
    return np.union1d(codes[:1], codes[1:][codes[1:] != codes[:-1]]).tolist()


def _covers(run: RunFile, selection: Selection, phases: list[str]) -> NDArray[np.bool_]:
    """Return for each of a run's phases whether a selection covers it."""
    if selection.phase is not None:
        # A phase of MPI_Pcontrol that an interrupted job never closed has the second name.
        return np.isin(phases, [selection.phase, f"phase 1 ({selection.phase})"])
    if run.kind == "solve":
        return np.isin(phases, run.solve.solving_phases)
    return np.array([run.kind != "traced" or phase != STARTUP for phase in phases])


def return_times(bursts: Table, run: RunFile) -> tuple[Floats, NDArray[np.bool_]]:
    """Return when each burst's call returned, and whether that call was MPI_Finalize.

    MPI_Finalize is given no time, and a call that never returned lasts until the end of the run.
    `run` must have been read with its table of phases.
    """
    is_final = np.isin(enum_names(bursts["call"]), ENDING_CALLS).take(bursts["call"])
    leaves = bursts["end_seconds"] + bursts["call_seconds"]
    leaves[is_final] = bursts["end_seconds"][is_final]
    is_unknown = np.isnan(leaves)
    leaves[is_unknown] = np.maximum(bursts["end_seconds"][is_unknown], end_of_run(run))
    return leaves, is_final


def end_of_run(run: RunFile) -> float:
    """Return when a run ended, or 0 if it has no phases. That table must have been read."""
    return float(np.max(run.tables["phases"].get("end_seconds", 0)))


def _why_empty(
    path: Path, selection: Selection, phases: list[str], stretches: dict[int, list[Floats]]
) -> str:
    if not stretches:
        return f"{path} has no timeline of bursts, so no phase or window can be selected"
    if selection.phase is not None and selection.phase not in phases:
        known = f"its bursts are in {', '.join(phases)}" if phases else "it has no phases"
        return f"{path} has no burst in the phase {selection.phase}; {known}"
    times = np.concatenate([edges for each in stretches.values() for edges in each])
    if not len(times):
        return f"{path} has no bursts in {selection}"
    whole = Selection(selection.phase) or "the span that can be analysed"
    extent = f"{whole} lasts from {times.min():g} s to {times.max():g} s"
    return f"{path} has no bursts in {selection}; {extent}"
