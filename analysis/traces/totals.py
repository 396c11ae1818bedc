"""A run's totals by phase, by part and by MPI function. The `analysis` extra is not needed."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from msgspec import Struct

from solvemeter.analysis.traces.span import TICK_SECONDS, Selection, Span, find_span
from solvemeter.harness.records.result import NO_PART, PhaseRow, counter_column
from solvemeter.harness.storage.hdf5 import Table, enum_names, rows_of
from solvemeter.harness.storage.run_file import RunFile, read_bursts_in_blocks


class PhaseTotal(Struct):
    """The total time and energy of one phase. The energy is None if any of it is unknown.

    `too_short` is true if every interval of the phase was too short for the meter to resolve.
    """

    phase: str
    seconds: float
    energy_joules: float | None
    energy_measured: bool
    too_short: bool


class PartTotal(Struct):
    """The time and counters of one labelled part of a program, summed over all ranks.

    `counted_shares` has the fraction of the time in which each event was counted. Its sum in
    `counters` covers only that time.
    """

    part: str
    seconds: float
    cpu_seconds: float
    mpi_seconds: float
    counters: dict[str, int | None]
    counted_shares: dict[str, float]


class CallTotal(Struct):
    """The calls, time and bytes of one MPI function, summed over all ranks.

    `unmeasured_calls` counts the calls whose time or size is unknown, which those sums leave out.
    """

    calls: int
    seconds: float | None
    bytes: int | None
    unmeasured_calls: int


def phase_totals(run: RunFile) -> list[PhaseTotal]:
    """Return the total time and energy of each phase, in order of first appearance.

    A phase that occurs several times is summed. `run` must have been read with its table of phases.
    """
    intervals, totals = defaultdict(list), []
    for row in run.rows(PhaseRow):
        intervals[row.phase].append(row)
    for phase, rows in intervals.items():
        seconds = sum(row.end_seconds - row.start_seconds for row in rows)
        known = [row.energy_joules for row in rows if row.energy_joules is not None]
        joules = sum(known) if len(known) == len(rows) else None
        caveats = all(row.measured for row in rows), all(row.too_short for row in rows)
        totals.append(PhaseTotal(phase, seconds, joules, *caveats))
    return totals


def selected_totals(
    path: Path, events: Iterable[str], selection: Selection
) -> tuple[list[PartTotal], dict[str, CallTotal] | None]:
    """Return a run's totals by part and by MPI function, within a selection if there is one."""
    span = find_span(path, selection) if selection else None
    return part_totals(path, events, span), call_totals(path, span)


def part_totals(path: Path, events: Iterable[str], span: Span | None = None) -> list[PartTotal]:
    """Return the time and the counts of `events` for each labelled part of a run's bursts.

    A part is a named piece of a program's work, such as one stage of a solver step. Bursts without
    one are left out. The totals are sums over all ranks. The counts include what other threads
    computed during the part's MPI calls, but the times do not. With a `span`, only the bursts that
    began in it count.
    """
    columns = {event: counter_column(event) for event in events}
    times = ("start_seconds", "end_seconds", "cpu_seconds", "call_seconds")
    sums = _Sums()
    for block in read_bursts_in_blocks(path, ("part", "rank", "thread", *times, *columns.values())):
        if "part" not in block:
            return []
        if span:
            block = rows_of(block, span.contains(block["rank"], block["start_seconds"]))
        is_first = block.get("thread", 0) == 0
        seconds = (block["end_seconds"] - block["start_seconds"]) * is_first
        cpu_seconds = block["cpu_seconds"] * is_first
        terms = {"seconds": seconds, "cpu": cpu_seconds, "mpi": block["call_seconds"]}
        for event, column in columns.items():
            terms |= {f"{event} sum": block[column]}
            terms |= {f"{event} seconds": seconds * np.isfinite(block[column])}
        sums.add(block["part"], terms)
    return [
        PartTotal(
            part,
            *(each["seconds"], each["cpu"], each["mpi"]),
            {e: int(each[f"{e} sum"]) if each[f"{e} seconds"] else None for e in columns},
            {e: each[f"{e} seconds"] / (each["seconds"] or 1) for e in columns},
        )
        for part, each in sums.by_name.items()
        if part != NO_PART
    ]


def call_totals(path: Path, span: Span | None = None) -> dict[str, CallTotal] | None:
    """Return a run's totals for each MPI function, in descending order of total time.

    With a `span`, the totals have the calls that began in it, and the time that lies in it. The
    result is None if the run has no bursts.
    """
    sums = _Sums()
    columns = (
        "call",
        "calls",
        "call_seconds",
        "call_bytes",
        *(("rank", "end_seconds") if span else ()),
    )
    for block in read_bursts_in_blocks(path, columns):
        unknown = np.full(len(block["call"]), np.nan)
        calls = block.get("calls", np.ones_like(unknown))
        seconds, size = (block.get(name, unknown) for name in ("call_seconds", "call_bytes"))
        if span:
            ranks, began = block["rank"], block["end_seconds"]
            seconds = span.overlap(ranks, began, began + np.nan_to_num(seconds)) + 0 * seconds
            is_inside = span.contains(ranks, began)
            calls, size = calls * is_inside, size * is_inside
        terms = {"calls": calls, "seconds": seconds, "bytes": size}
        terms |= {"timed": np.isfinite(seconds), "sized": np.isfinite(size)}
        sums.add(block["call"], terms | {"unmeasured": calls * np.isnan(seconds + size)})
    totals = {
        name: CallTotal(
            int(each["calls"]),
            each["seconds"] if each["timed"] else None,
            int(each["bytes"]) if each["sized"] else None,
            int(each["unmeasured"]),
        )
        for name, each in sorted(sums.by_name.items(), key=lambda item: -item[1]["seconds"])
        if name.startswith("MPI") and (each["calls"] or each["seconds"] > TICK_SECONDS)
    }
    return totals if sums.by_name else None


class _Sums:
    """Running sums of several quantities for each name of an enumeration. NaN counts as 0."""

    def __init__(self) -> None:
        self.by_name: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def add(self, codes: np.ndarray, terms: Table) -> None:
        names, codes = enum_names(codes), codes.astype(np.intp)
        present = np.flatnonzero(np.bincount(codes))
        for term, values in terms.items():
            if np.isnan(totals := np.bincount(codes, values)).any():
                totals = np.bincount(codes, np.nan_to_num(values))
            for code in present:
                self.by_name[names[code]][term] += float(totals[code])
