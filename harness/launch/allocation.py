"""The nodes that a batch system gave this job."""

import os
from pathlib import Path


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
