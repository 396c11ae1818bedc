"""A run's time and energy by phase. It needs none of the analysis libraries."""

from collections import defaultdict

from msgspec import Struct

from solvemeter.harness.storage.rows import PhaseRow
from solvemeter.harness.storage.run_file import RunFile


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
