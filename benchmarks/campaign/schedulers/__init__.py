"""The batch systems that a campaign can submit jobs to, with one module for each.

Start with `Scheduler` in `base.py`, which is the interface that each module implements.
"""

from solvemeter.benchmarks.campaign.schedulers import local, lsf, pbs, slurm
from solvemeter.benchmarks.campaign.schedulers.base import Scheduler

SCHEDULERS: dict[str, Scheduler] = {"local": local, "slurm": slurm, "pbs": pbs, "lsf": lsf}
