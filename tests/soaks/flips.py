"""A soak test of silent errors, with one seeded bit flip in each solve, and with none.

The flips cover all bits, steps, ranks, precisions and protections of LU, IMe and CG. NumPy judges
each x from the original matrix. The solves without a flip include hard matrices, and count the
false alarms. The results are in docs/explanation/performance.md. Run it from the checkout's root:

    mpiexec -n 4 python -m mpi4py -m tests.soaks.flips
"""

import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import click
import numpy as np
from mpi4py import MPI
from threadpoolctl import threadpool_limits

from solvemeter import (
    Checkpointing,
    GeneratedSystem,
    InputError,
    SingularMatrixError,
    StoredSystem,
    System,
    VerificationError,
    solve,
)
from solvemeter.harness.faults.injection import FaultInjector, FaultLog
from solvemeter.harness.faults.schedule import schedule_flips
from solvemeter.solvers.registry import BUILT_IN

from benchmarks.figures.measuring import sleeping_barrier
from tests.support import hard_matrices
from tests.support.definite_matrices import draw_definite

WRONG = "WRONG X PASSED"
RIGHT = ("harmless", "repaired", "rolled back")
_GRIDS = ((1, 1), (1, 2), (2, 1), (1, 3), (2, 2), (3, 1), (2, 3))


@dataclass(frozen=True)
class Case:
    """One solve: its system with the dense A and b, the options of `solve`, and its ranks."""

    name: str
    system: System
    a: Any
    b: Any
    options: dict[str, Any]
    ranks: int


def draw_case(seed: int, max_ranks: int, is_hard: bool = False) -> Case:
    draw = np.random.default_rng(seed)
    solver = ("lu", "ime", "cg")[seed % 3]
    name, system, a, b = _draw_system(draw, solver, seed, is_hard)
    while True:
        grid, tolerance = _GRIDS[draw.integers(len(_GRIDS))], int(draw.choice([0, 1, 1, 2]))
        if (ranks := BUILT_IN[solver].count_ranks(grid, tolerance)) <= max_ranks:
            break
    options: dict[str, Any] = {"solver": solver, "grid": grid, "tolerance": tolerance}
    if solver == "cg":
        options["rtol"] = float(draw.choice([1e-6, 1e-8, 1e-10]))
        if tolerance:
            options["protection"] = str(draw.choice(["checkpoints", "reconstruction"]))
    else:
        options["precision"] = str(draw.choice(["double", "double", "single", "mixed"]))
        options["block"] = int(draw.integers(-(-len(a) // 16), -(-len(a) // 3) + 1))
    if tolerance and (solver == "lu" or options.get("protection") == "checkpoints"):
        options["checkpointing"] = Checkpointing([None, 1, 5][draw.integers(3)])
    return Case(name, system, a, b, options, ranks)


def _draw_system(draw: Any, solver: str, seed: int, is_hard: bool) -> tuple[str, System, Any, Any]:
    if solver == "cg":
        name, sparse = draw_definite(draw, is_hard)
        b = sparse @ draw.uniform(-1, 1, (sparse.shape[0], 1))
        return name, StoredSystem(sparse, b), sparse.toarray(), b
    size, nrhs = int(draw.integers(24, 200)), int(draw.integers(1, 3))
    if draw.random() < (0.15 if is_hard else 0.6):
        system = GeneratedSystem(size, seed=seed, nrhs=nrhs, condition=[None, 1e3][seed % 2])
        a = system.entries(np.arange(size), np.arange(size))
        return "generated", system, a, a @ system.known_solution()
    name, a = "graded", hard_matrices.graded(size, *draw.choice([0, 2], 2), draw)
    if is_hard:
        classics = list(hard_matrices.CLASSICS.items())
        is_classic = draw.random() < 0.25
        name, a = classics[seed % len(classics)] if is_classic else hard_matrices.draw_matrix(draw)
    b = a @ draw.uniform(-1, 1, (len(a), nrhs))
    return name, StoredSystem(a, b), a, b


def _solve(
    case: Case, comm: MPI.Intracomm, flips: tuple[str, ...], seed: int
) -> tuple[Any, FaultLog]:
    """Return the x of a solve that passed, or else None, with the log of its flips and alarms."""
    injector = FaultInjector([], comm.Barrier, steps_are_estimated="rtol" in case.options)
    injector.schedule_flips(schedule_flips(flips, seed, comm.size, 64), lambda: comm)
    with suppress(VerificationError, SingularMatrixError, InputError):
        return solve(case.system, comm, observer=injector, **case.options).x, injector.log
    return None, injector.log


def is_right(case: Case, x: Any) -> bool:
    """Return whether x meets its solver's criterion, and has a right digit by LAPACK's x."""
    a, b, wide, exact = case.a, case.b, x.astype(float), np.linalg.solve(case.a, case.b)
    residual = b - a @ wide
    if "rtol" in case.options:
        is_close = np.linalg.norm(residual) <= 1.001 * case.options["rtol"] * np.linalg.norm(b)
    else:
        sizes = abs(a).sum(axis=1).max() * abs(wide).max(axis=0) + abs(b).max(axis=0)
        limit = 16 * len(a) * np.finfo(x.dtype).eps / 2
        is_close = (abs(residual).max(axis=0) < limit * sizes).all()
    return bool(is_close and abs(wide - exact).max() < 0.1 * abs(exact).max())


def outcome_of_flip(case: Case, comm: MPI.Intracomm, seed: int) -> str | None:
    """Solve with one flip and return its outcome, or None if the case does not test one."""
    draw = np.random.default_rng([seed, 1])
    bits = 32 if case.options.get("precision") == "single" else 64
    flip = f"{draw.integers(comm.size)}@{draw.random():.3f}:{seed // 3 % bits}"
    x, log = _solve(case, comm, (flip,), seed)
    if not log.flips:
        return None
    if x is None:
        return None if _solve(case, comm, (), seed)[0] is None else "failed"
    if not is_right(case, x):
        return WRONG
    return next((alarm.outcome for alarm in log.alarms if alarm.outcome), "harmless")


def outcome_without_flip(case: Case, comm: MPI.Intracomm, seed: int) -> str:
    x, log = _solve(case, comm, (), seed)
    if any(alarm.outcome for alarm in log.alarms):
        return "FALSE ALARM"
    return ("refused" if x is None else "passed") + ", after a replay" * bool(log.alarms)


def soak(world: MPI.Intracomm, count: int, seed: int, has_flips: bool) -> Counter[tuple[str, str]]:
    """Run cases from `seed` on until `count` have an outcome, and count them by solver."""
    outcomes = Counter[tuple[str, str]]()
    while outcomes.total() < count:
        case, outcome = draw_case(seed, world.size, is_hard=not has_flips), None
        comm: Any = world.Split(world.rank < case.ranks)
        if world.rank < case.ranks:
            outcome = (outcome_of_flip if has_flips else outcome_without_flip)(case, comm, seed)
        comm.Free()
        sleeping_barrier(world)
        if outcome := world.bcast(outcome):
            outcomes[case.options["solver"], outcome] += 1
        if world.rank == 0 and outcome not in (None, *RIGHT, "passed", "refused"):
            print(
                f"seed {seed}: {outcome}: {case.name}, n = {len(case.a)}", case.options, flush=True
            )
        seed += 1
    return outcomes


@click.command(help=__doc__)
@click.option("--flips", default=10_000, show_default=True, help="Solves with a flip.")
@click.option("--clean", default=1000, show_default=True, help="Solves without a flip.")
@click.option("--first-seed", default=0, show_default=True)
def main(flips: int, clean: int, first_seed: int) -> None:
    world = MPI.COMM_WORLD
    threadpool_limits(1)
    flipped, unflipped = soak(world, flips, first_seed, True), soak(world, clean, first_seed, False)
    if world.rank == 0:
        for title, outcomes in (("With a flip", flipped), ("Without a flip", unflipped)):
            print(title, *(f"{s} {o}: {n}" for (s, o), n in sorted(outcomes.items())), sep="\n  ")
        seen = {outcome for _, outcome in flipped + unflipped}
        right = sum(count for (_, outcome), count in flipped.items() if outcome in RIGHT)
        sys.exit(bool(seen & {WRONG, "FALSE ALARM"}) or right < 0.99 * flips)


if __name__ == "__main__":
    main()
