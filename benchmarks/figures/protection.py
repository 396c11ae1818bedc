"""What fault tolerance costs, beside an unprotected solve in the same rounds.

Spares may share cores with compute ranks here, so the costs are CPU time outside MPI, or wall time
as a share of an unprotected solve's.
"""

from collections import defaultdict
from collections.abc import Collection
from statistics import fmean, median

import click

from solvemeter.analysis.run_file import RunFile
from solvemeter.benchmarks.figures.runs import run_once

_GRID = (1, 2)


def compute_cpu_seconds(run: RunFile, phases: Collection[str]) -> float:
    """The mean over the compute ranks."""
    seconds = dict.fromkeys(range(run.result["compute_ranks"]), 0.0)
    for row in run.rows("rank_phases"):
        if row["rank"] in seconds and row["phase"] in phases:
            seconds[row["rank"]] += row["useful_cpu_seconds"]
    return fmean(seconds.values())


def spare_memory_ratio(run: RunFile) -> float:
    peaks: dict[str, int] = defaultdict(int)
    for row in run.rows("ranks"):
        peaks[row["role"]] = max(peaks[row["role"]], row["peak_memory_bytes"])
    return peaks["spare"] / peaks["compute"]


def one_round(size: int) -> dict[str, float]:
    figures = {}
    for solver in ("ime", "lu"):
        plain = run_once(solver=solver, size=size, grid=_GRID)
        protected = run_once(solver=solver, size=size, grid=_GRID, tolerance=1)
        faulted = run_once(solver=solver, size=size, grid=_GRID, tolerance=1, faults=("0@0.3",))
        solve_seconds = plain.result["solve_seconds"]
        work = compute_cpu_seconds(protected, ("encode", "solve", "checkpoint"))
        figures[f"{solver}: a compute rank's CPU time, protected / plain"] = (
            work / compute_cpu_seconds(plain, ("solve",))
        )
        longest = max(
            row["end_seconds"] - row["start_seconds"]
            for row in protected.rows("phases")
            if row["phase"] in ("encode", "checkpoint")
        )
        figures[f"{solver}: the longest encoding or checkpoint / solve"] = longest / solve_seconds
        recovery_seconds = faulted.rows("faults")[0]["recovery_seconds"]
        figures[f"{solver}: one recovery / solve"] = recovery_seconds / solve_seconds
        figures[f"{solver}: peak memory, spare / compute rank"] = spare_memory_ratio(protected)
    return figures


@click.command()
@click.option("--size", default=7680, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(size: int, rounds: int) -> None:
    results = [one_round(size) for _ in range(rounds)]
    for name in results[0]:
        values = [result[name] for result in results]
        print(f"{name:<56}{median(values):.3f}  ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    main()
