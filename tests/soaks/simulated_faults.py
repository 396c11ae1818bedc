"""A soak test of recovery from simulated faults, on seeded random systems, grids and schedules.

Every solve must pass, and one with checkpoints must give the same bits as without faults. Any given
matrix files are among the dense systems. With 24 ranks, every tolerance is covered. The results
are in docs/explanation/performance.md. Run it from the checkout's root:

    mpiexec -n 24 python -m mpi4py -m tests.soaks.simulated_faults [MATRIX ...]
"""

import random
import sys
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import click
import numpy as np
from mpi4py import MPI

from solvemeter.errors import SingularMatrixError
from solvemeter.harness.faults.injection import FaultInjector
from solvemeter.harness.faults.schedule import Fault
from solvemeter.solvers.diagnosis import verify
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.plan import PRECISIONS, Checkpointing
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.registry import BUILT_IN
from solvemeter.solvers.solution import RESIDUAL_LIMIT, VerificationError
from solvemeter.solvers.solving import solve
from solvemeter.solvers.sparse.plan import PROTECTIONS, IterativePlan
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.generated import GeneratedSystem
from solvemeter.solvers.systems.stored import StoredSystem
from solvemeter.solvers.workload import Request

from benchmarks.figures.measuring import sleeping_barrier
from tests.support.definite_matrices import draw_definite

_SINGULAR = "left out: singular in that precision, without faults"
_CONDITIONS, _CONDITIONS_IN_SINGLE = (None, 1e4, 1e8, 1e13), (None, 10.0, 1e4)
_GRIDS = ((1, 1), (1, 2), (2, 1), (1, 3), (2, 2), (2, 3), (3, 2), (1, 5), (2, 4), (1, 8), (1, 12))


@dataclass(frozen=True)
class Schedule:
    """One test case: a system with its name, a plan for solving it, and the faults to inject."""

    system: System
    name: str
    plan: DensePlan | IterativePlan
    faults: list[Fault]


def draw_schedule(seed: int, matrices: list[Path], max_ranks: int) -> Schedule:
    """Draw a random test case that needs at most `max_ranks` ranks."""
    draw = random.Random(seed)
    solver, precision = draw.choice(["lu", "ime"]), draw.choice(list(PRECISIONS))
    if matrices and draw.random() < 0.4:
        path = draw.choice(matrices)
        system, name = _open(path), path.name
    else:
        conditions = _CONDITIONS_IN_SINGLE if precision == "single" else _CONDITIONS
        size, condition = draw.randint(2, 300), draw.choice(conditions)
        system = GeneratedSystem(size, seed=seed, condition=condition, nrhs=draw.randint(1, 3))
        name = system.identity()
    while True:
        block = draw.randint(-(-system.size // 24), -(-system.size // 2))
        every = draw.choice([None, 1, 3]) if METHODS[solver].keeps_snapshots else None
        shape = system.size, system.nrhs, precision, draw.choice(_GRIDS), block
        tolerance, saving = draw.choice([1, 2, 4, 8]), Checkpointing(every)
        plan = DensePlan(METHODS[solver], *shape, tolerance=tolerance, checkpointing=saving)
        if plan.ranks <= max_ranks:
            faults = [_draw_fault(draw, plan, number) for number in range(draw.randint(1, 3))]
            return Schedule(system, name, plan, faults)


def draw_schedule_of_cg(seed: int, matrices: list[Path], max_ranks: int) -> Schedule:
    """Draw a random test case for CG, whose faults occur at fractions of its convergence."""
    draw = random.Random(seed)
    name, a = draw_definite(np.random.default_rng(seed))
    tolerance = draw.choice([each for each in (1, 2, 4, 8) if each < max_ranks])
    ranks, protection = draw.randint(tolerance + 1, max_ranks), draw.choice(PROTECTIONS)
    every = draw.choice([None, 1, 3]) if protection == "checkpoints" else None
    request = Request(
        tolerance=tolerance, checkpointing=Checkpointing(every), protection=protection
    )
    plan = BUILT_IN["cg"].plan(system := StoredSystem(a), ranks, request)
    moments = draw.sample([0, 1, *(draw.random() for _ in range(4))], draw.randint(1, 3))
    victims = (sorted(draw.sample(range(ranks), draw.randint(1, tolerance))) for _ in moments)
    faults = [
        Fault(tuple(each), "fraction", when) for each, when in zip(victims, moments, strict=True)
    ]
    return Schedule(system, name, plan, faults)


def run_schedule_of_cg(schedule: Schedule, comm: MPI.Intracomm) -> tuple[str, float]:
    """Solve with CG with and without faults, and return the outcome and the added iterations."""
    plan = schedule.plan
    options = {name: getattr(plan, name) for name in ("tolerance", "checkpointing", "protection")}
    fault_free = solve(schedule.system, comm, solver="cg", **options)
    injector = FaultInjector(schedule.faults, comm.Barrier, steps_are_estimated=True)
    solution = solve(schedule.system, comm, solver="cg", observer=injector, **options)
    added = (solution.iterations or 0) - (fault_free.iterations or 0)
    if injector.log.pending or injector.log.alarms:
        return "a fault was never injected, or raised an alarm", added
    if plan.keeps_snapshots and not np.array_equal(solution.x, fault_free.x):
        return "not bit-identical", added
    return "passed", added


def _draw_fault(draw: random.Random, plan: DensePlan, number: int) -> Fault:
    """Draw a fault that the plan can survive. Most take as many ranks as the tolerance covers."""
    groups: dict[int, list[int]] = {}
    for rank in range(plan.ranks):
        position = None if plan.keeps_snapshots else plan.position(rank)
        groups.setdefault(position[0] if position else 0, []).append(rank)
    count = draw.choice([plan.tolerance, draw.randint(1, plan.tolerance)])
    victims = tuple(sorted(rank for group in groups.values() for rank in draw.sample(group, count)))
    has_checkpoint = plan.keeps_snapshots and plan.checkpoint_interval_steps < plan.steps
    if has_checkpoint and number == 0 and draw.random() < 0.3:
        return Fault(victims, "checkpoint", 1)
    if (
        catch_ups := METHODS[plan.workload.name].fault_points(plan).get("catch-up")
    ) and draw.random() < 0.6:
        catch_up = draw.randint(1, catch_ups)
        step = catch_up * plan.grid[1]
        moment = draw.choice([("step", step - 1), ("catch-up", catch_up), ("step", step)])
        return Fault(victims, *moment)
    steps = [0, plan.steps, *draw.choices(range(plan.steps), k=4)]
    return Fault(victims, "step", draw.choice(steps))


@cache
def _open(path: Path) -> System:
    return StoredSystem(path)


def run_schedule(schedule: Schedule, comm: MPI.Intracomm) -> tuple[str, float]:
    """Solve a test case with and without its faults, and return the outcome and scaled residual.

    Verification is off during the solves, so that no refinement repairs x after a loss.
    """
    system, plan = schedule.system, schedule.plan
    shared = ("precision", "grid", "block", "tolerance", "checkpointing")
    options: dict[str, Any] = {name: getattr(plan, name) for name in shared}
    options |= {"solver": plan.workload.name, "verified": False}
    try:
        fault_free = solve(system, comm, **options).x
    except SingularMatrixError:
        return _SINGULAR, 0
    except VerificationError:  # Even without verification, a pivot that is rounded to zero fails.
        return _SINGULAR if plan.precision == "single" else "failed without faults", 0
    if not verify(system, fault_free, comm).residual < RESIDUAL_LIMIT:
        return "failed without faults", 0
    injector = FaultInjector(schedule.faults, comm.Barrier)
    x = solve(system, comm, observer=injector, **options).x
    residual = verify(system, x, comm).residual
    if injector.log.pending:
        return "a fault was never injected", residual
    if plan.keeps_snapshots and not np.array_equal(x, fault_free):
        return "not bit-identical", residual
    return "passed" if residual < RESIDUAL_LIMIT else "failed", residual


@click.command(help=__doc__)
@click.option("--schedules", default=1000, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
@click.option("--cg", is_flag=True, help="Test CG in place of LU and IMe.")
@click.argument("matrices", nargs=-1, type=Path)
def main(schedules: int, first_seed: int, cg: bool, matrices: tuple[Path, ...]) -> None:
    draw, run = (draw_schedule_of_cg, run_schedule_of_cg) if cg else (draw_schedule, run_schedule)
    world, outcomes, worst = MPI.COMM_WORLD, Counter[str](), dict[str, float]()
    for seed in range(first_seed, first_seed + schedules):
        schedule = draw(seed, sorted(matrices), world.size)
        plan = schedule.plan
        comm: Any = world.Split(world.rank < plan.ranks)
        if world.rank < plan.ranks:
            outcome, residual = run(schedule, comm)
            outcomes[outcome] += 1
            kind = schedule.name if cg else f"{plan.workload.name} {plan.precision}"
            worst[kind] = max(residual, worst.get(kind, 0))
            if outcome != "passed" and world.rank == 0:
                print(f"seed {seed}: {outcome}, {residual:.3g}: {schedule.name}", kind, flush=True)
        comm.Free()
        sleeping_barrier(world)
    if world.rank == 0:
        print(*(f"{count} {outcome}" for outcome, count in outcomes.items()), sep=", ")
        print(
            "most added iterations:" if cg else "largest residuals:",
            ", ".join(f"{k} {v:.3g}" for k, v in sorted(worst.items())),
        )
        sys.exit(outcomes["passed"] + outcomes[_SINGULAR] < schedules)


if __name__ == "__main__":
    main()
