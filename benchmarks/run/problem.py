"""The system, plan and faults that a run's configuration describes, and their need for memory.

Nothing here starts MPI.
"""

import math
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from solvemeter.errors import InputError
from solvemeter.harness import machine
from solvemeter.harness.faults.schedule import Fault, Flip, schedule_faults, schedule_flips
from solvemeter.harness.records.configuration import DEFAULT_SIZE, RunConfig
from solvemeter.harness.records.result import SolveResult
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import Checkpointing, Plan
from solvemeter.solvers.distribution.shapes import Shape, grids_of
from solvemeter.solvers.registry import workload_named
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.generated import GeneratedSystem
from solvemeter.solvers.systems.poisson import PoissonSystem
from solvemeter.solvers.systems.stored import StoredSystem
from solvemeter.solvers.workload import OPTIONAL_SETTINGS, Request, Workload

# Mixed precision holds the matrix in both single and double precision.
_ENTRY_BYTES = {"single": 4, "double": 8, "mixed": 4 + 8}
_INTERPRETER_BYTES = 60 * 10**6


@dataclass(frozen=True)
class Problem:
    """Everything that a run is to solve: its workload, linear system, plan and scheduled faults.

    `config` includes the chosen grid and block size, so that any process can rebuild the same
    problem from it.
    """

    config: RunConfig
    workload: Workload[Any]
    system: System
    plan: Plan
    faults: list[Fault]
    flips: list[Flip]

    @classmethod
    def of(
        cls, config: RunConfig, ranks: int | None = None, saved: Shape | None = None, cores: int = 1
    ) -> "Problem":
        """Build the problem that a configuration describes, or raise `InputError` if it is invalid.

        `ranks` is the number of launched processes, by default as many as the grid and its spares
        need. In kill mode with a given grid, further processes stand by and are not in the plan.
        With neither `ranks` nor a grid, the grid has `cores` compute ranks, unless the run will
        find checkpoints that were `saved` on another.
        """
        workload = workload_named(config.solver)
        _refuse_conflicts(config, workload)
        system = _open_system(config)
        if ranks is None and config.grid is None:
            grid = workload.choose_grid(system.size, grids_of(cores))
            config = replace(config, grid=saved.grid if saved else grid)
        needed = count_ranks(config)
        if ranks is None or (config.kills and config.grid and ranks > needed):
            ranks = needed
        plan = workload.plan(system, ranks, request_of(config), saved)
        config = replace(config, **plan.choices())
        faults, flips = _faults(config, workload, plan), _flips(config, workload, plan)
        return cls(config, workload, system, plan, faults, flips)

    def role_of(self, rank: int) -> str:
        """Return the role of a rank: "compute", "spare" or "standby".

        A spare is one of the extra ranks that fault tolerance needs. A standby is a process that
        was launched beyond the plan's ranks.
        """
        if rank >= self.plan.ranks:
            return "standby"
        return "compute" if rank < self.plan.compute_ranks else "spare"

    def planned_result(self) -> SolveResult:
        """Return a result that has only the fields which are known before the solve begins."""
        return SolveResult(
            solver=self.workload.name,
            solver_title=self.workload.title,
            solver_hash=self.workload.source_hash,
            status="planned",
            **self.plan.facts(),
        )


def request_of(config: RunConfig) -> Request:
    """Return the part of a run's configuration that a workload plans from."""
    optional = {name: getattr(config, name) for name in OPTIONAL_SETTINGS}
    common = config.precision, config.grid, config.tolerance, checkpointing_of(config)
    return Request(*common, gathers_x=config.solution is not None, **optional)


def checkpointing_of(config: RunConfig) -> Checkpointing:
    when = config.checkpoint_every, config.mtbf_seconds
    return Checkpointing(*when, config.checkpoint_dir, config.resume, config.force)


def count_ranks(config: RunConfig) -> int:
    """Return the number of ranks that a run needs: those of its grid, plus its spares.

    A configuration without a grid is counted as 1x1.
    """
    return workload_named(config.solver).count_ranks(config.grid or (1, 1), config.tolerance)


def _open_system(config: RunConfig) -> System:
    if config.matrix is not None:
        return StoredSystem(config.matrix, config.rhs, nrhs=config.nrhs, seed=config.seed)
    if config.poisson is not None:
        return PoissonSystem(config.poisson)
    size = config.size or DEFAULT_SIZE
    return GeneratedSystem(size, seed=config.seed, condition=config.condition, nrhs=config.nrhs)


def _faults(config: RunConfig, workload: Workload[Any], plan: Plan) -> list[Fault]:
    """Return the run's given and random faults, or raise `InputError` if one could never occur."""
    faults = schedule_faults(config.faults, config.random_faults, config.fault_seed, plan.ranks)
    counts = workload.fault_points(plan)
    for fault in faults:
        _require_step(fault, plan, "fault")
        if fault.unit not in ("fraction", "step"):
            _require_operation(fault, counts, workload.title)
    return faults


def _flips(config: RunConfig, workload: Workload[Any], plan: Plan) -> list[Flip]:
    """Return the run's bit flips, or raise `InputError` if one could never occur."""
    if config.flips and not workload.exposes_data:
        raise InputError(
            f"bits cannot be flipped in the data of {workload.title}; use another solver"
        )
    flips = schedule_flips(config.flips, config.fault_seed, plan.ranks, 8 * plan.dtype.itemsize)
    for flip in flips:
        _require_step(flip.moment, plan, "flip")
    return flips


def _require_step(moment: Fault, plan: Plan, noun: str) -> None:
    if moment.unit == "step" and plan.steps is not None and moment.when > plan.steps:
        count = f"this run has {plan.steps} steps"
        raise InputError(f"a {noun} is due at step {moment.when}, but {count}")


def _require_operation(fault: Fault, counts: dict[str, int | None], title: str) -> None:
    """Raise `InputError` unless a solve has the operation in which a fault is due.

    `counts` has the solver's fault points, and `title` names the solver.
    """
    due = f"a fault is due in {fault.unit} {fault.when}"
    if fault.unit not in counts:
        moments = " or ".join(f"{name}:N" for name in ("step", *counts))
        raise InputError(f"{due}, but this run has 0; with {title}, give a fraction or {moments}")
    if (count := counts[fault.unit]) is not None and not 1 <= fault.when <= count:
        verb = "takes" if fault.unit == "checkpoint" else "has"
        raise InputError(f"{due}, but this run {verb} {count}, counted from 1")
    if fault.when < 1:
        raise InputError(f"{due}, but they are counted from 1")


def _refuse_conflicts(config: RunConfig, workload: Workload[Any]) -> None:
    if config.faults or config.random_faults or config.kills:
        workload.require_protection()
    if config.matrix is not None and (config.size or config.condition is not None):
        raise InputError("--matrix already defines the system; leave out --size and --condition")
    others = config.matrix, config.size, config.memory_share, config.condition
    if config.poisson and (config.nrhs != 1 or any(each is not None for each in others)):
        options = "--matrix, --size, --condition and --nrhs"
        raise InputError(f"--poisson already defines the system; leave out {options}")
    if config.rhs is not None and config.matrix is None:
        raise InputError("--rhs needs --matrix")
    if config.rhs and config.nrhs != 1:
        raise InputError("--rhs already defines the right-hand sides; leave out --nrhs")
    if config.repeat > 1 and (config.kills or config.checkpoint_dir):
        raise InputError("--repeat cannot be used with --fault-mode kill or --checkpoint-dir")


def size_for_memory(fraction: float, memory_bytes: int, precision: str) -> int:
    """Return the order n of the largest matrix that fits into a fraction of the given memory.

    From 768 on, n is rounded down to a multiple of 768, which the common block sizes divide. Raise
    `InputError` unless 0 < `fraction` < 1.

    >>> size_for_memory(0.5, 16 * 10**9, "double")
    31488
    """
    if not 0 < fraction < 1:
        raise InputError("--size as a percentage of memory must lie between 0% and 100%")
    size = math.isqrt(int(fraction * memory_bytes) // _ENTRY_BYTES[precision])
    return size // 768 * 768 or max(1, size)


def require_memory(problem: Problem, ranks_here: int) -> None:
    """Raise `InputError` if this node has too little free memory for its `ranks_here` ranks."""
    plan, system = problem.plan, problem.system
    input_bytes = 0
    if isinstance(system, StoredSystem):
        input_bytes = system.held_bytes // plan.ranks + system.replicated_bytes
    needed_bytes = ranks_here * (
        problem.workload.rank_bytes(plan) + input_bytes + _INTERPRETER_BYTES
    )
    available_bytes = machine.available_memory_bytes()
    if needed_bytes > available_bytes:
        raise InputError(
            f"size {plan.size} needs about {needed_bytes / 1e9:,.1f} GB of memory for the "
            f"{ranks_here} ranks on {machine.node_name()}, but {available_bytes / 1e9:,.1f} GB "
            "is available; choose a smaller size, or use more nodes"
        )


def has_memory_for_second_solve(plan: Plan, comm: Comm) -> bool:
    """Return whether every node has free memory for one more solve with this plan. Collective."""
    ranks_here = comm.allgather(machine.node_name()).count(machine.node_name())
    needed_bytes = ranks_here * workload_named(plan.workload.name).rank_bytes(plan)
    return all(comm.allgather(needed_bytes < machine.available_memory_bytes()))
