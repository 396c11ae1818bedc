"""The expected time of a solve when failures occur at random with a given MTBF.

Every argument in seconds may be an array. A total loss is a failure after which the solve must
start from the beginning. docs/explanation/advice.md derives the formulas.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from solvemeter.analysis.models.advice.planner import Schedule
from solvemeter.analysis.models.advice.question import WITHOUT_ROLLBACK


@dataclass(frozen=True)
class Costs:
    """The seconds that each part of a solve takes when no failure disturbs it.

    `restart` is the time from a total loss until the solve can begin again. `recovery` is the time
    from any other failure until it can continue; with checkpoints on disk, that is a restart too.
    `checkpoint` is the cost of saving the entire matrix. The first checkpoint in memory has a
    higher cost of its own, since the spares then allocate their memory.
    """

    work: np.ndarray
    restart: np.ndarray
    encoding: np.ndarray
    first_checkpoint: np.ndarray
    checkpoint: np.ndarray
    recovery: np.ndarray

    def each(self, change: Callable[[np.ndarray], np.ndarray]) -> "Costs":
        """Return new costs in which the function `change` has been applied to every field."""
        return Costs(*map(change, vars(self).values()))


class _Segment(NamedTuple):
    """A segment of a solve under random failures, which ends in completion or a total loss.

    `seconds` is the mean time until either happens, and `chance` is the probability of completion.
    """

    seconds: np.ndarray
    chance: np.ndarray

    def then(self, following: "_Segment") -> "_Segment":
        """Return the segment made of this one and, if it completes, the `following` one."""
        seconds = self.seconds + self.chance * following.seconds
        return _Segment(seconds, self.chance * following.chance)


def expected_time(
    protection: str, schedule: Schedule, costs: Costs, mtbf: np.ndarray, failures_survived: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a solve's expected seconds, restarts included, and its chance of a total loss.

    A total loss is a failure after which the solve starts from the beginning, and its chance is
    that of one attempt. The seconds are infinite if the solve would never end. `protection` is
    "none", "disk", "checkpoints", "checksums" or "reconstruction". The last three are in memory,
    and can repair `failures_survived` simultaneous failures.
    """
    with np.errstate(all="ignore"):
        if protection == "none":
            attempt = _unprotected(costs.work, mtbf)
        elif protection == "disk":
            attempt = _with_checkpoints_on_disk(schedule, costs, mtbf)
        else:
            recovery = _recovery(costs.recovery, mtbf, failures_survived)
            if protection in WITHOUT_ROLLBACK:
                steps = _without_rollback(costs.work, recovery, mtbf)
            else:
                steps = _with_checkpoints(schedule, costs, recovery, mtbf)
            attempt = _unprotected(costs.encoding, mtbf).then(steps)
        chance_of_loss = np.clip(1 - attempt.chance, 0, 1)
        restarts = np.where(chance_of_loss > 0, _until_undisturbed(costs.restart, mtbf), 0)
        seconds = (attempt.seconds + chance_of_loss * restarts) / attempt.chance
    return np.where(np.isnan(seconds), np.inf, seconds), chance_of_loss


def saved_fraction(
    schedule: Schedule, previous_step: np.ndarray | int, step: np.ndarray | int
) -> np.ndarray:
    """Return the fraction of the matrix that the checkpoint after `step` steps saves.

    `previous_step` is the step of the checkpoint before it. An iterative solve always saves all of
    its vectors.
    """
    if (block := schedule.block) is None:
        return np.ones_like(step, float)

    def trailing_fraction(steps_done: np.ndarray | int) -> np.ndarray:
        return (1 - np.minimum(1, steps_done * block / schedule.size)) ** 2

    if not schedule.is_on_disk:  # Only what the steps have changed is saved.
        return trailing_fraction(previous_step)
    if not schedule.saves_all_factors:  # It has the finished rows of U and the trailing matrix.
        return (1 + trailing_fraction(step)) / 2
    return np.ones_like(step, float)


def _unprotected(seconds: np.ndarray, mtbf: np.ndarray) -> _Segment:
    """Return the segment for work of this duration in which any failure is a total loss."""
    return _Segment(-mtbf * np.expm1(-seconds / mtbf), np.exp(-seconds / mtbf))


def _until_undisturbed(seconds: np.ndarray, mtbf: np.ndarray) -> np.ndarray:
    """Return the mean time to finish work that starts again at each failure (Daly's formula)."""
    return mtbf * np.expm1(seconds / mtbf)


def _recovery(seconds: np.ndarray, mtbf: np.ndarray, failures_survived: int) -> _Segment:
    """Return the segment for one recovery, which each further failure makes start again.

    Each such failure adds to what must be rebuilt, so `failures_survived` further failures are a
    total loss. `seconds` is the time of an undisturbed recovery.
    """
    once = _unprotected(seconds, mtbf)
    is_disturbed = -np.expm1(-seconds / mtbf)
    starts = sum(is_disturbed**count for count in range(failures_survived))
    return _Segment(once.seconds * starts, once.chance * starts)


def _without_rollback(work: np.ndarray, recovery: _Segment, mtbf: np.ndarray) -> _Segment:
    """Return the segment for all steps of IMe with checksums, or of CG with reconstruction.

    A failure costs a recovery and no repeated work, unless the recovery itself fails.
    """
    fatal_failures = np.maximum(work / mtbf * (1 - recovery.chance), 1e-300)
    work_done = work * -np.expm1(-fatal_failures) / fatal_failures
    return _Segment(work_done * (1 + recovery.seconds / mtbf), np.exp(-fatal_failures))


def _with_checkpoints_on_disk(schedule: Schedule, costs: Costs, mtbf: np.ndarray) -> _Segment:
    """Return the segment for a solve that restarts from a checkpoint on disk at every failure.

    The checkpoints are never lost, so the segment always completes.
    """
    seconds = _until_undisturbed(costs.recovery + costs.encoding, mtbf)
    steps = _with_checkpoints(schedule, costs, _Segment(seconds, np.ones_like(seconds)), mtbf)
    encoding = _until_undisturbed(costs.encoding, mtbf) * np.exp(costs.restart / mtbf)
    encoding = np.where(costs.encoding > 0, encoding, 0)
    return _Segment(encoding + steps.seconds, np.ones_like(steps.seconds))


def _with_checkpoints(
    schedule: Schedule, costs: Costs, recovery: _Segment, mtbf: np.ndarray
) -> _Segment:
    """Return the segment for all steps of a solve that rolls back to a checkpoint on failure.

    The solver takes a checkpoint after its first step, and after the first step that follows a
    recovery. The others come at Daly's interval. The recursion runs backwards from the last step.
    """
    shape = np.broadcast_shapes(costs.work.shape, mtbf.shape)
    cases, steps = np.indices(shape), schedule.steps
    done = 1 - np.array([schedule.work_left_after(step) for step in range(steps + 1)])

    def saving_seconds(step: int, due: np.ndarray | int) -> np.ndarray:
        later = costs.checkpoint * saved_fraction(schedule, step, due)
        return (later if step else costs.first_checkpoint) * (due < steps)

    def segment(step: int, due: np.ndarray | int) -> _Segment:
        work = (done[due] - done[step]) * costs.work
        return _unprotected(work + saving_seconds(step, due), mtbf)

    # The arrays hold the rest of the solve from a checkpoint at each step. `from_recovery` is the
    # rest of the solve after a recovery to that checkpoint.
    seconds_to_go, chance_to_end = np.zeros((steps + 1, *shape)), np.ones((steps + 1, *shape))
    for step in reversed(range(steps)):
        one_step = segment(step, step + 1)
        once = one_step.then(_Segment(seconds_to_go[step + 1], chance_to_end[step + 1]))
        fails = one_step.seconds / mtbf
        is_not_repeated = one_step.chance + fails * (1 - recovery.chance)
        from_recovery = _Segment(
            (once.seconds + fails * recovery.seconds) / is_not_repeated,
            once.chance / is_not_repeated,
        )

        last_cost = saving_seconds(max(step - 1, 0), step)
        wanted = done[step] + schedule.interval_seconds(last_cost, mtbf) / costs.work
        due = np.clip(np.searchsorted(done, wanted), step + 1, steps)
        interval, at_due = segment(step, due), (due, *cases)
        undisturbed = interval.then(_Segment(seconds_to_go[at_due], chance_to_end[at_due]))
        disturbed, fails = recovery.then(from_recovery), interval.seconds / mtbf
        seconds_to_go[step] = undisturbed.seconds + fails * disturbed.seconds
        chance_to_end[step] = undisturbed.chance + fails * disturbed.chance
    return from_recovery
