"""Measure how the time of LU and IMe divides among panels, updates and their other parts.

The parts are the labels of the recorded bursts. Each value is the ranks' mean, in per cent of LU's
total time in the same round. Run it from the checkout's root:

    mpiexec -n 2 python -m mpi4py -m benchmarks.figures.parts
"""

import tempfile
from collections import defaultdict
from pathlib import Path

import click
from mpi4py import MPI

from solvemeter.analysis.traces.totals import part_totals
from solvemeter.analysis.uncertainty import median_with_interval
from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.harness.recording.session import Session
from solvemeter.harness.records.result import RankPhaseRow
from solvemeter.harness.storage.run_file import read_run
from solvemeter.solvers.solving import solve
from solvemeter.solvers.systems.generated import GeneratedSystem

_SOLVERS = ("lu", "ime")
_TITLES = {
    **{"update": "Updates", "catch-up": "Catch-ups", "panel": "Panels"},
    **{"triangular solve": "Triangular solves", "swap": "Row swaps"},
}


def seconds_by_part(path: Path) -> dict[str, float]:
    """Return a recorded run's seconds outside MPI in each part of a step, summed over the ranks.

    The keys are the parts' titles, then "In MPI", "The rest" and the total, "All". The last three
    cover the `solve` phase, while a part's time is summed over all phases.
    """
    seconds = dict.fromkeys(_TITLES.values(), 0.0)
    seconds |= {_TITLES[part.part]: part.seconds for part in part_totals(path, ())}
    rows = read_run(path, [RankPhaseRow.table]).rows(RankPhaseRow)
    useful = sum(row.useful_seconds for row in rows if row.phase == "solve")
    in_mpi = sum(row.mpi_seconds for row in rows if row.phase == "solve")
    rest = useful - sum(seconds.values())
    return seconds | {"In MPI": in_mpi, "The rest": rest, "All": useful + in_mpi}


@click.command(help=__doc__)
@click.option("--size", default=7680, show_default=True)
@click.option("--rounds", default=21, show_default=True)
def main(size: int, rounds: int) -> None:
    comm = MPI.COMM_WORLD
    percents: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        paths = {solver: Path(folder, f"{solver}.h5") for solver in _SOLVERS}
        for number in range(rounds):
            for solver in sorted(_SOLVERS, reverse=number % 2 == 1):
                with Session(paths[solver], force=True, counter_source="clocks") as session:
                    grid = 1, comm.size
                    solve(GeneratedSystem(size), comm, solver=solver, grid=grid, observer=session)
            if comm.rank == 0:
                seconds = {solver: seconds_by_part(path) for solver, path in paths.items()}
                for solver, by_part in seconds.items():
                    for part, own in by_part.items():
                        percents[part][solver].append(100 * own / seconds["lu"]["All"])
    if comm.rank == 0:
        rows = (
            [part, *(str(median_with_interval(each)) for each in of.values())]
            for part, of in percents.items()
        )
        print_table(["Part", "LU", "IMe"], rows)


if __name__ == "__main__":
    main()
