"""Measuring one run for a scaling study: its time, its efficiencies and its computation."""

from pathlib import Path

import numpy as np
from msgspec.structs import asdict

from solvemeter.analysis.traces.breakdown import break_down
from solvemeter.analysis.traces.cores import confined_threads, ranks_per_cpu
from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS, busy_threads
from solvemeter.analysis.traces.identity import Identity
from solvemeter.analysis.traces.span import Selection, Span, find_span
from solvemeter.harness.records.result import COUNTED_CPU, PhaseRow
from solvemeter.harness.storage.hdf5 import enum_names
from solvemeter.harness.storage.run_file import RunFile, count_rows, read_bursts_in_blocks, read_run

#: A run's figures by name, with NaN for one that is unknown.
Figures = dict[str, float]

# The factors that need counters are given only if they covered this fraction of the computation.
_MIN_COUNTED_FRACTION = 0.95
_OPENMP_FACTORS = (
    *("openmp_parallel_efficiency", "openmp_serial_efficiency"),
    *("openmp_load_balance", "openmp_scheduling_efficiency"),
)
_COLUMNS = (
    *("rank", "thread", "phase", "start_seconds", "end_seconds", "cpu_seconds"),
    *(INSTRUCTIONS, CYCLES, COUNTED_CPU),
)


def measure_run(path: Path, identity: Identity, selection: Selection) -> Figures:
    """Return a run's efficiencies by their JSON keys, and the figures below, within a selection.

    - `seconds` is the elapsed time, and `instructions` is a sum over the ranks. Both are for one
      repetition of a solve.
    - `on_cpu` is the fraction of the ranks' computation for which they were running on a CPU.
    - `cycles_per_second` is the clock rate of one busy thread, by wall time.
    - `busy_threads` is the mean number of a rank's threads that the counts come from, or NaN if
      they cover only the thread that calls MPI.
    - `ranks_per_cpu` is the highest ratio of ranks to the CPUs that they were confined to.
    - `confined_threads` is the number of a rank's threads that those CPUs had to run.
    - `visits` is how often the selected phase was entered, or NaN if the record ends inside it.
    - `is_cut_off` is 1 if the record ends before the selection does.
    - `covers_threads` is 1 if the parallel efficiency covers all threads, and `threads_estimated`
      if it does so by an estimate.
    """
    run = read_run(path, ["ranks", "phases"])
    span = find_span(path, selection) if selection or run.kind == "traced" else None
    figures = _efficiencies(path, run, identity, selection)
    figures |= _computation(path, run, identity.ranks, span)
    useful_seconds = figures.pop("useful_seconds")
    of_ranks = figures.get("mpi_parallel_efficiency") or figures.get("parallel_efficiency", np.nan)
    figures["seconds"] = span.seconds if span else useful_seconds / identity.ranks / of_ranks
    for name in ("seconds", "instructions"):
        figures[name] /= getattr(run.result, "repetitions", None) or 1
    is_cut_off = bool(span and span.is_cut_off)
    figures["visits"] = sum(row.phase == selection.phase for row in run.rows(PhaseRow))
    if span and is_cut_off and _end_of(span) >= _end_of(find_span(path, until_cut=True)):
        figures["visits"] = np.nan
    figures["confined_threads"] = confined_threads(run, identity.threads)
    return figures | {"ranks_per_cpu": ranks_per_cpu(run), "is_cut_off": float(is_cut_off)}


def _efficiencies(path: Path, run: RunFile, identity: Identity, selection: Selection) -> Figures:
    """Return those of a run's efficiencies that are known, by their JSON keys.

    Threads that a campaign gave to the program, and that never computed, count as idle.
    """
    known = stored = asdict(run.result)
    if selection or count_rows(path, "communicators"):  # Otherwise the result has all there are.
        known = break_down(path, selection).efficiencies
    names = (name for name in known if name.endswith(("_efficiency", "load_balance")))
    figures = {name: known[name] for name in names if known[name] is not None}
    if used := stored.get("threads"):
        if used == 1 and "parallel_efficiency" in figures:
            figures = dict.fromkeys(_OPENMP_FACTORS, 1.0) | figures
        for name in figures.keys() & {"parallel_efficiency", *_OPENMP_FACTORS[:2]}:
            figures[name] *= used / (identity.threads or used)
    flags = {"covers_threads": used, "threads_estimated": stored.get("threads_estimated")}
    return figures | {name: float(bool(value)) for name, value in flags.items()}


def _computation(path: Path, run: RunFile, ranks: int, span: Span | None) -> Figures:
    """Sum the time and the counters of a run's bursts, within a span or as its efficiencies do.

    The counters also cover what other threads computed during MPI calls. Instructions are
    extrapolated to the bursts without counters. The values that need counters are NaN if the
    counters covered less than `_MIN_COUNTED_FRACTION` of the useful time.
    """
    sums, covers_threads = np.zeros(6), False
    for block in read_bursts_in_blocks(path, _COLUMNS):
        covers_threads = COUNTED_CPU in block
        times = block["start_seconds"], block["end_seconds"]
        whole = times[1] - times[0]
        seconds = span.overlap(block["rank"], *times) if span else whole
        if run.kind == "solve" and not span:
            names = enum_names(block["phase"])
            is_solving = np.isin(names, run.solve.solving_phases)[block["phase"]]
            seconds = whole * (is_solving & (block["rank"] < ranks))
        share = seconds / np.where(whole > 0, whole, np.inf)
        is_first = block.get("thread", 0) == 0
        cpu_seconds = np.where(is_first & (share > 0), block.get("cpu_seconds", np.nan) * share, 0)
        counts = np.array([block.get(event, np.nan) * share for event in (INSTRUCTIONS, CYCLES)])
        is_counted = np.isfinite(counts).all(axis=0) & (seconds > 0)
        terms = np.array([seconds * is_first, seconds * busy_threads(block, whole), *counts])
        sums += [terms[0].sum(), cpu_seconds.sum(), *terms[:, is_counted].sum(axis=1)]
    useful, cpu, counted, busy, instructions, cycles = sums.tolist()
    if counted < _MIN_COUNTED_FRACTION * useful or not cycles:
        counted = busy = instructions = cycles = np.nan
    return {
        "useful_seconds": useful,
        "on_cpu": float(np.minimum(1, cpu / useful)) if useful else np.nan,
        "instructions": instructions * useful / counted,
        "ipc": instructions / cycles,
        "cycles_per_second": cycles / busy,
        "busy_threads": busy / counted if covers_threads else np.nan,
    }


def _end_of(span: Span) -> float:
    return max((edges[-1] for edges in span.edges.values() if len(edges)), default=0)
