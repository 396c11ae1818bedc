"""What a batch system, or a launcher, says that it gave this process."""

import os
from pathlib import Path

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID")


def count_nodes() -> int:
    """Outside an allocation there is one."""
    slurm_nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    if slurm_nodes.isdecimal():
        return int(slurm_nodes)
    for variable in ("PBS_NODEFILE", "LSB_DJOB_HOSTFILE"):
        path = Path(os.environ.get(variable, ""))
        if path.is_file():
            return max(1, len(set(path.read_text().split())))
    return 1


def launched_ranks() -> int | None:
    """How many ranks a launcher says that it started, where it says so."""
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdecimal()), None)


def launched_rank() -> int:
    names = (*_RANK_VARIABLES, "SLURM_PROCID") if is_under_launcher() else ()
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def is_under_launcher() -> bool:
    return any(name in os.environ for name in _RANK_VARIABLES) or (launched_ranks() or 1) > 1
