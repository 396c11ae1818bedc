"""Whether a run fits this machine's memory."""

import math

from solvemeter.benchmarks.run.problem import Problem
from solvemeter.errors import InputError
from solvemeter.harness import machine
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.systems.stored import StoredSystem

_ENTRY_BYTES = {"single": 4, "double": 8, "mixed": 4 + 8}
_INTERPRETER_BYTES = 60 * 10**6


def size_for_memory(share: float, memory_bytes: int, precision: str) -> int:
    """The largest size whose matrix fits, rounded down to a multiple of common block sizes.

    >>> size_for_memory(0.5, 16 * 10**9, "double")
    31488
    """
    if not 0 < share < 1:
        raise InputError("a share of memory must lie between 0% and 100%")
    size = math.isqrt(int(share * memory_bytes) // _ENTRY_BYTES[precision])
    return size // 768 * 768 or max(1, size)


def require_memory(problem: Problem, ranks_here: int) -> None:
    plan, system = problem.plan, problem.system
    input_bytes = 0
    if isinstance(system, StoredSystem):
        input_bytes = system.held_bytes // plan.ranks + system.replicated_bytes
    needed_bytes = ranks_here * (problem.method.rank_bytes(plan) + input_bytes + _INTERPRETER_BYTES)
    available_bytes = machine.available_memory_bytes()
    if needed_bytes > available_bytes:
        raise InputError(
            f"size {plan.size} needs about {needed_bytes / 1e9:,.1f} GB of memory for the "
            f"{ranks_here} ranks on {machine.node_name()}, but {available_bytes / 1e9:,.1f} GB "
            "is available; choose a smaller size, or use more nodes"
        )


def fits_beside(plan: Plan, comm: Comm) -> bool:
    """Return whether every node has free memory for one more solve by this plan. Collective."""
    ranks_here = comm.allgather(machine.node_name()).count(machine.node_name())
    needed_bytes = ranks_here * METHODS[plan.method.name].rank_bytes(plan)
    return all(comm.allgather(needed_bytes < machine.available_memory_bytes()))
