"""A run's time and energy by phase. It needs none of the analysis libraries.

A run's bursts, summed by MPI function and by part. It needs none of the analysis libraries.
"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from msgspec import Struct

from solvemeter.harness.records.result import NO_PART, PhaseRow, counter_column
from solvemeter.harness.storage.hdf5 import Table, enum_names
from solvemeter.harness.storage.run_file import RunFile, read_bursts_in_blocks


class CallTotal(Struct):
    """Over all ranks. Time and bytes leave out the `unmeasured_calls`, which lack one of them."""

    calls: int
    seconds: float | None
    bytes: int | None
    unmeasured_calls: int


class PartTotal(Struct):
    """Over all ranks. Each counter is summed over the share of the time in which it was counted."""

    part: str
    seconds: float
    cpu_seconds: float
    mpi_seconds: float
    counters: dict[str, int | None]
    counted_shares: dict[str, float]


def call_totals(path: Path) -> dict[str, CallTotal] | None:
    """The most time first. None if the run has no bursts."""
    sums = _Sums()
    for block in read_bursts_in_blocks(path, ("call", "calls", "call_seconds", "call_bytes")):
        unknown = np.full(len(block["call"]), np.nan)
        calls = block.get("calls", np.ones_like(unknown))
        seconds, size = (block.get(name, unknown) for name in ("call_seconds", "call_bytes"))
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
        if name.startswith("MPI")
    }
    return totals if sums.by_name else None


def part_totals(path: Path, events: Iterable[str]) -> list[PartTotal]:
    """Of the bursts that have a label."""
    columns = {event: counter_column(event) for event in events}
    times = ("start_seconds", "end_seconds", "cpu_seconds", "call_seconds")
    sums = _Sums()
    for block in read_bursts_in_blocks(path, ("part", *times, *columns.values())):
        if "part" not in block:
            return []
        seconds = block["end_seconds"] - block["start_seconds"]
        terms = {"seconds": seconds, "cpu": block["cpu_seconds"], "mpi": block["call_seconds"]}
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


class _Sums:
    """Of the terms that are known, for each name that occurs."""

    def __init__(self) -> None:
        self.by_name: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def add(self, codes: np.ndarray, terms: Table) -> None:
        names = enum_names(codes)
        present = np.flatnonzero(np.bincount(codes))
        for term, values in terms.items():
            totals = np.bincount(codes, np.nan_to_num(values))
            for code in present:
                self.by_name[names[code]][term] += float(totals[code])


class PhaseTotal(Struct):
    phase: str
    seconds: float
    energy_joules: float | None
    energy_measured: bool
    too_short: bool


def phase_totals(run: RunFile) -> list[PhaseTotal]:
    """Each phase once, in order of appearance. `run` needs its table of phases."""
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
