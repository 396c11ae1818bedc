"""Measure the residuals of IMe and mixed precision on hard systems, with and without lost ranks.

The systems are the given matrix files, and generated ones with condition numbers up to 1e13. Each
cell has the scaled residual without a loss, the largest after a loss, and in mixed precision the
steps of refinement. The script needs 4 ranks, and exits with 1 if a residual is too large. Run it
from the checkout's root:

    mpiexec -n 4 python -m mpi4py -m benchmarks.figures.accuracy [MATRIX ...]
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import click
from mpi4py import MPI

from solvemeter.benchmarks.cli.printing import number, print_table
from solvemeter.errors import SingularMatrixError
from solvemeter.harness.faults.injection import FaultInjector
from solvemeter.harness.faults.schedule import Fault
from solvemeter.solvers.diagnosis import verify
from solvemeter.solvers.solution import RESIDUAL_LIMIT
from solvemeter.solvers.solving import solve
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.generated import GeneratedSystem
from solvemeter.solvers.systems.stored import StoredSystem

_SOLVERS = {"IMe": ("ime", "double"), "Mixed IMe": ("ime", "mixed"), "Mixed LU": ("lu", "mixed")}
_CONDITIONS = (1e2, 1e5, 1e7, 1e9, 1e11, 1e13)
_GRID, _STEPS, _CATCH_UP = (1, 3), 12, 2
_STEP_OF_CATCH_UP = _CATCH_UP * _GRID[1]


def fault_schedules(solver: str) -> Iterator[list[Fault]]:
    """Yield the faults of each solve: first none, then one loss for each rank and moment.

    The three moments are before, in and after one of IMe's catch-ups (its deferred updates), or one
    of LU's checkpoints.
    """
    yield []
    middle = ("catch-up", _CATCH_UP) if solver == "ime" else ("checkpoint", _CATCH_UP)
    for moment in (("step", _STEP_OF_CATCH_UP - 1), middle, ("step", _STEP_OF_CATCH_UP)):
        yield from ([Fault((rank,), *moment)] for rank in range(_GRID[1] + 1))


def solve_with_losses(
    system: System, solver: str, precision: str, comm: MPI.Intracomm
) -> tuple[str, bool]:
    """Solve a system under every fault schedule, and return a table cell and whether all passed.

    Collective. The cell has the scaled residual without a loss, the largest after a loss, and in
    mixed precision the steps of refinement. Verification is off during the solves, so that no
    refinement repairs x after a loss.
    """
    solutions, block = [], -(-system.size // _STEPS)
    for faults in fault_schedules(solver):
        injector = FaultInjector(faults, comm.Barrier)
        solution = solve(
            system,
            comm,
            solver=solver,
            precision=precision,
            grid=_GRID,
            block=block,
            tolerance=1,
            observer=injector,
            verified=False,
        )
        assert solution.was_recovered == bool(faults)
        solutions.append(solution)
    fault_free, *recovered = checks = [verify(system, each.x, comm) for each in solutions]
    cell = f"{number(fault_free.residual)}; {number(max(check.residual for check in recovered))}"
    if precision == "mixed":
        fallback = "" if solutions[0].has_single_factors else ", fell back"
        cell += f"; {solutions[0].refinement_steps}{fallback}"
    return cell, all(check.residual < RESIDUAL_LIMIT for check in checks)


@click.command(help=__doc__)
@click.option("--size", default=1200, show_default=True, help="The generated systems' size.")
@click.argument("matrices", nargs=-1, type=Path)
def main(size: int, matrices: tuple[Path, ...]) -> None:
    comm, rows, has_failed = MPI.COMM_WORLD, [], False
    systems: dict[str, System] = {path.name: StoredSystem(path) for path in matrices}
    systems |= {f"condition {c:.0e}": GeneratedSystem(size, condition=c) for c in _CONDITIONS}
    for name, system in systems.items():
        row = [name]
        for solver, precision in _SOLVERS.values():
            try:
                cell, passed = solve_with_losses(system, solver, precision, comm)
            except SingularMatrixError:
                cell, passed = "singular", True
            row.append(cell if passed else f"FAILED: {cell}")
            has_failed |= not passed
        rows.append(row)
    if comm.rank == 0:
        print_table(["System", *_SOLVERS], rows)
        sys.exit(has_failed)


if __name__ == "__main__":
    main()
