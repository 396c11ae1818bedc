"""Finding the solves that HPL timed, among the bursts of its whole program.

HPL starts its clock after broadcasting one integer, and then combines the clocks as one real
number. No message of a solve is that short, except perhaps in its last step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from solvemeter.harness.efficiency import pop_efficiencies
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.result import TracedResult
from solvemeter.harness.storage.run_file import read_run

_INTEGER_BYTES, _REAL_BYTES = 4, 8
# How far the longest rank's span may be from HPL's own time.
_TOLERANCE, _TOLERANCE_SECONDS = 0.02, 1e-4


@dataclass(frozen=True)
class HplSolve:
    """`cpu_seconds` is a rank's mean, outside MPI."""

    bursts: int
    cpu_seconds: float
    load_balance: float
    parallel_efficiency: float


def find_solves(path: Path, seconds: Sequence[float]) -> list[HplSolve | None]:
    """The last ones in the trace, which HPL says took `seconds`. None where they do not agree."""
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
        _solve(bursts, [spans[place] for spans in spans_by_rank], each)
        for place, each in enumerate(seconds, -len(seconds))
    ]


def _solve(bursts: Table, spans: Sequence[slice], seconds: float) -> HplSolve | None:
    starts, ends = bursts["start_seconds"], bursts["end_seconds"]
    longest = max(ends[span][-1] - starts[span][0] for span in spans)
    if abs(longest - seconds) > _TOLERANCE * seconds + _TOLERANCE_SECONDS:
        return None
    shares = pop_efficiencies([float((ends[s] - starts[s]).sum()) for s in spans], seconds)
    cpu_seconds = float(np.mean([bursts["cpu_seconds"][span].sum() for span in spans]))
    count = int(sum(span.stop - span.start for span in spans))
    return HplSolve(count, cpu_seconds, shares["load_balance"], shares["parallel_efficiency"])
