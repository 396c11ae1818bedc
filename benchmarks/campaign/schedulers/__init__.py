"""The batch systems, one module each."""

from solvemeter.benchmarks.campaign.schedulers import local, lsf, pbs, slurm
from solvemeter.benchmarks.campaign.schedulers.base import Scheduler

SCHEDULERS: dict[str, Scheduler] = {"local": local, "slurm": slurm, "pbs": pbs, "lsf": lsf}
