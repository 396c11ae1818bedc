"""The choice of the steps at which checkpoints are taken. The module needs no MPI."""

from typing import Any

import numpy as np

from solvemeter.solvers.distribution.dense_plan import DensePlan


def daly_interval_seconds(checkpoint_seconds: Any, mtbf_seconds: Any) -> Any:
    """Return the working time between checkpoints that minimises the expected run time.

    This is Daly's higher-order form of Young's √(2δM): doi:10.1016/j.future.2004.11.016. The
    arguments may be arrays.
    """
    ratio = checkpoint_seconds / (2 * mtbf_seconds)
    young = np.sqrt(2 * checkpoint_seconds * mtbf_seconds)
    daly = young * (1 + np.sqrt(ratio) / 3 + ratio / 9) - checkpoint_seconds
    return np.where(ratio < 1, daly, mtbf_seconds)[()]


def first_checkpoint_step(plan: DensePlan, step: int) -> int:
    """Return the step of the first checkpoint of a solve that starts or resumes at `step`.

    This is one checkpoint interval later, or the next step if the plan has a mean time between
    failures.
    """
    if plan.checkpointing.mtbf_seconds:
        # An early checkpoint measures both the rate of work and the cost of a checkpoint.
        return step + 1
    return step + plan.checkpoint_interval_steps


def next_checkpoint_step(
    plan: DensePlan, previous_step: int, step: int, work_seconds: float, checkpoint_seconds: float
) -> int:
    """Return the step at which the next checkpoint is due, after the one taken at `step`.

    The steps since `previous_step` took `work_seconds`, and the checkpoint took
    `checkpoint_seconds`. These times matter only if the plan has a mean time between failures. A
    result of `plan.steps` or more means that no further checkpoint is due.
    """
    if not plan.checkpointing.mtbf_seconds:
        return step + plan.checkpoint_interval_steps

    work_left = plan.work_left_after
    seconds_per_work = work_seconds / (work_left(previous_step) - work_left(step))
    interval_seconds = daly_interval_seconds(checkpoint_seconds, plan.checkpointing.mtbf_seconds)
    for due in range(step + 1, plan.steps):
        if (work_left(step) - work_left(due)) * seconds_per_work >= interval_seconds:
            return due
    return plan.steps
