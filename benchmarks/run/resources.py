"""Whether a run fits this machine: memory, and places to write. No MPI."""

import math
from pathlib import Path

import numpy as np

from solvemeter.benchmarks.run.problem import RunConfig
from solvemeter.harness import machine
from solvemeter.harness.storage.atomic import require_writable
from solvemeter.solvers.distribution.plan import PRECISIONS, Plan
from solvemeter.solvers.errors import InputError

_INTERPRETER_BYTES = 60 * 10**6


def size_for_memory(share: float, memory_bytes: int, precision: str) -> int:
    """The largest size whose matrix fits, rounded down to a multiple of common block sizes.

    >>> size_for_memory(0.5, 16 * 10**9, "double")
    31488
    """
    if not 0 < share < 1:
        raise InputError("a share of memory must lie between 0% and 100%")
    size = math.isqrt(int(share * memory_bytes) // np.dtype(PRECISIONS[precision]).itemsize)
    return size // 768 * 768 or max(1, size)


def require_memory(plan: Plan, ranks_here: int, input_bytes: int = 0) -> None:
    needed_bytes = ranks_here * (plan.largest_rank_bytes() + input_bytes + _INTERPRETER_BYTES)
    available_bytes = machine.available_memory_bytes()
    if needed_bytes > available_bytes:
        raise InputError(
            f"size {plan.size} needs about {needed_bytes / 1e9:,.1f} GB of memory for the "
            f"{ranks_here} ranks on {machine.node_name()}, but {available_bytes / 1e9:,.1f} GB "
            "is available; choose a smaller size, or use more nodes"
        )


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}") from None


def require_outputs(config: RunConfig) -> None:
    outputs = [Path(name) for name in (config.output, config.solution) if name is not None]
    inputs = [Path(name) for name in (config.matrix, config.rhs) if name is not None]
    for output in outputs:
        if [path.resolve() for path in (*outputs, *inputs)].count(output.resolve()) > 1:
            raise InputError(f"{output} is named twice; give each output a file of its own")
        require_writable(output, config.force)
