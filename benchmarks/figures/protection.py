"""Measure the time and memory that fault tolerance costs, compared with an unprotected solve.

Spares may share cores with compute ranks here. So each cost in time is either CPU time outside MPI,
or wall time as a fraction of an unprotected solve's in the same round. The script starts mpiexec
itself. Run it from the checkout's root:

    python -m benchmarks.figures.protection
"""

import math
from collections import defaultdict
from collections.abc import Collection
from itertools import product

import click

from solvemeter.analysis.uncertainty import median_with_interval
from solvemeter.harness.records.result import FaultRow, PhaseRow, RankPhaseRow, RankRow
from solvemeter.harness.storage.run_file import RunFile

from .measuring import run_once

_GRID = (1, 2)
_IDLE_SIZE = 8


def compute_cpu_seconds(run: RunFile, phases: Collection[str]) -> float:
    """Return the CPU time outside MPI in the given phases, summed over the compute ranks."""
    rows = (row for row in run.rows(RankPhaseRow) if row.rank < math.prod(_GRID))
    return sum(row.useful_cpu_seconds for row in rows if row.phase in phases)


def peak_bytes(run: RunFile, role: str) -> int:
    """Return the largest peak memory among the ranks that have this role."""
    return max(row.peak_memory_bytes or 0 for row in run.rows(RankRow) if row.role == role)


def one_round(solver: str, size: int, number: int) -> dict[str, float]:
    """Make four runs of a solver, and return its protection's costs as ratios, by description.

    The runs are an unprotected one, a protected one, a protected one with a fault, and a tiny one
    that shows an idle rank's memory. `number` is the round's number, which decides the order of the
    first two.
    """
    order = (1, 0) if number % 2 else (0, 1)  # Alternate, so that a steady drift cancels.
    runs = {f: run_once(solver=solver, size=size, grid=_GRID, tolerance=f) for f in order}
    plain, protected = runs[0], runs[1]
    idle = run_once(solver=solver, size=_IDLE_SIZE, grid=_GRID, tolerance=1)
    # The fault is midway between two checkpoints, where a random one falls on average.
    faulted = run_once(solver=solver, size=size, grid=_GRID, tolerance=1, faults=("0@0.375",))
    work = compute_cpu_seconds(protected, ("encode", "solve", "checkpoint"))
    saves = [row for row in protected.rows(PhaseRow) if row.phase in ("encode", "checkpoint")]
    (fault,), seconds = faulted.rows(FaultRow), plain.solve.solve_seconds
    assert seconds and fault.recovery_seconds is not None and fault.redone_seconds is not None
    spare_bytes, compute_bytes = peak_bytes(protected, "spare"), peak_bytes(protected, "compute")
    used_bytes, local_matrix_bytes = (
        compute_bytes - peak_bytes(idle, "compute"),
        8 * size**2 / math.prod(_GRID),
    )
    longest = max(row.end_seconds - row.start_seconds for row in saves)
    return {
        "compute ranks' CPU time, protected / plain": work / compute_cpu_seconds(plain, ["solve"]),
        "the longest encoding or checkpoint / solve": longest / seconds,
        "one recovery / solve": fault.recovery_seconds / seconds,
        "with the work redone / solve": (fault.recovery_seconds + fault.redone_seconds) / seconds,
        "peak memory, less an idle rank's / local matrix": used_bytes / local_matrix_bytes,
        "peak memory, spare / compute rank": spare_bytes / compute_bytes,
    }


@click.command(help=__doc__)
@click.option("--size", default=7680, show_default=True)
@click.option("--rounds", default=9, show_default=True)
def main(size: int, rounds: int) -> None:
    results = defaultdict(list)
    for number, solver in product(range(rounds), ("ime", "lu")):
        for name, value in one_round(solver, size, number).items():
            results[f"{solver}: {name}"].append(value)
    for name, values in results.items():
        print(f"{name:<56}{median_with_interval(values)}")


if __name__ == "__main__":
    main()
