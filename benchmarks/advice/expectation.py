"""The expected time of a solve, when failures come at random with a given mean time between them.

Every argument in seconds may be an array. docs/advice.md derives the formulas.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import pdtrc

from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.resilience.schedule import daly_interval_seconds


@dataclass(frozen=True)
class Costs:
    """In seconds. `checkpoint` is that of the whole table; `recovery` may be a restart.

    The first checkpoint costs more than its share, since the spares then take new memory.
    """

    work: np.ndarray
    encoding: np.ndarray
    first_checkpoint: np.ndarray
    checkpoint: np.ndarray
    recovery: np.ndarray


def without_protection(plan: Plan, costs: Costs, mtbf: np.ndarray) -> np.ndarray:
    """Each failure loses all."""
    return _until_undisturbed(costs.work, costs.recovery, mtbf)


def with_checksums(plan: Plan, costs: Costs, mtbf: np.ndarray) -> np.ndarray:
    """A failure loses nothing, and each costs one recovery."""
    encoding = _until_undisturbed(costs.encoding, np.zeros(1), mtbf)
    return encoding + costs.work * np.exp(costs.recovery / mtbf)


def with_checkpoints(plan: Plan, costs: Costs, mtbf: np.ndarray) -> np.ndarray:
    """On the solver's own schedule: after one step, at Daly's interval, and so after a recovery."""
    work, first, checkpoint, recovery, mtbf = np.broadcast_arrays(
        costs.work, costs.first_checkpoint, costs.checkpoint, costs.recovery, mtbf
    )
    steps, cases = plan.steps, np.arange(work.size)
    rows_left = 1 - np.minimum(1, np.arange(steps + 1) * plan.block / plan.size)
    done = 1 - np.array([plan.work_left_after(step) for step in range(steps + 1)])

    # Backwards: the time still to go from a checkpoint, and from a recovery at that checkpoint.
    to_go = np.zeros((steps + 1, work.size))
    for step in reversed(range(steps)):
        # Only what the steps have changed is saved.
        saving = checkpoint * rows_left[step] ** 2 if step else first
        one_step = (done[step + 1] - done[step]) * work + saving * (step + 1 < steps)
        after_recovery = _until_undisturbed(one_step, recovery, mtbf) + to_go[step + 1]

        wanted = done[step] + daly_interval_seconds(first if step == 1 else saving, mtbf) / work
        due = np.clip(np.searchsorted(done, wanted), step + 1, steps)
        stretch = (done[due] - done[step]) * work + saving * (due < steps)
        survives, fails = np.exp(-stretch / mtbf), -np.expm1(-stretch / mtbf)
        to_go[step] = survives * to_go[due, cases] + fails * (
            mtbf * np.exp(recovery / mtbf) + after_recovery
        )
    return _until_undisturbed(costs.encoding, np.zeros(1), mtbf) + after_recovery


FORMULAS = {
    "none": without_protection,
    "checkpoints": with_checkpoints,
    "checksums": with_checksums,
}


def chance_of_too_many(
    plan: Plan, costs: Costs, mtbf: np.ndarray, seconds: np.ndarray
) -> np.ndarray:
    """That, in those `seconds`, so many more failures come during a recovery that it cannot end."""
    if not plan.tolerance:
        return np.zeros_like(seconds)
    each = pdtrc(plan.tolerance - 1, costs.recovery / mtbf)
    return -np.expm1(-each * seconds / mtbf)


def _until_undisturbed(seconds: np.ndarray, restart: np.ndarray, mtbf: np.ndarray) -> np.ndarray:
    """Daly's time for work that starts again at each failure: doi:10.1016/j.future.2004.11.016."""
    return mtbf * np.exp(restart / mtbf) * np.expm1(seconds / mtbf)
