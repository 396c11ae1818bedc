"""The expected time of a solve, when failures come at random with a given mean time between them.

Every argument in seconds may be an array. docs/advice.md derives the formulas.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from solvemeter.analysis.models.advice.planner import Schedule


@dataclass(frozen=True)
class Costs:
    """The seconds that each part of a solve takes when no failure disturbs it.

    `restart` is the time from a total loss until the solve can begin again. `recovery` is the time
    from any other failure until it can go on; with checkpoints on disk, that is a restart too.
    `checkpoint` is the cost of saving the whole matrix. The first one in memory costs more than its
    share, since the spares then take new memory.
    """

    work: np.ndarray
    restart: np.ndarray
    encoding: np.ndarray
    first_checkpoint: np.ndarray
    checkpoint: np.ndarray
    recovery: np.ndarray

    def each(self, change: Callable[[np.ndarray], np.ndarray]) -> "Costs":
        """Return the costs with the same change made to each."""
        return Costs(*map(change, vars(self).values()))


class Attempt(NamedTuple):
    """The mean time until a piece of a solve is done or all is lost, and its chance to be done."""

    seconds: np.ndarray
    chance: np.ndarray

    def then(self, following: "Attempt") -> "Attempt":
        seconds = self.seconds + self.chance * following.seconds
        return Attempt(seconds, self.chance * following.chance)


def expected_time(
    protection: str, schedule: Schedule, costs: Costs, mtbf: np.ndarray, failures_survived: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the expected seconds, with all restarts, and the chance of at least one total loss.

    `failures_survived` is how many failures a protection in memory can take at once.
    """
    with np.errstate(all="ignore"):
        if protection == "none":
            attempt = _unprotected(costs.work, mtbf)
        elif protection == "disk":
            attempt = _with_checkpoints_on_disk(schedule, costs, mtbf)
        else:
            recovery = _recovery(costs.recovery, mtbf, failures_survived)
            if protection == "checksums":
                steps = _with_checksums(costs.work, recovery, mtbf)
            else:
                steps = _with_checkpoints(schedule, costs, recovery, mtbf)
            attempt = _unprotected(costs.encoding, mtbf).then(steps)
        chance_of_loss = np.clip(1 - attempt.chance, 0, 1)
        restarts = np.where(chance_of_loss > 0, _until_undisturbed(costs.restart, mtbf), 0)
        seconds = (attempt.seconds + chance_of_loss * restarts) / attempt.chance
    return np.where(np.isnan(seconds), np.inf, seconds), chance_of_loss


def saved_share(
    schedule: Schedule, previous_step: np.ndarray | int, step: np.ndarray | int
) -> np.ndarray:
    """Return the share of the matrix that the checkpoint after `step` steps saves."""

    def trailing_share(steps_done: np.ndarray | int) -> np.ndarray:
        return (1 - np.minimum(1, steps_done * schedule.block / schedule.size)) ** 2

    if not schedule.is_on_disk:  # Only what the steps have changed is saved.
        return trailing_share(previous_step)
    if schedule.solver == "lu":  # It writes the finished rows of U, and the trailing matrix.
        return (1 + trailing_share(step)) / 2
    return np.ones_like(step, float)


def _unprotected(seconds: np.ndarray, mtbf: np.ndarray) -> Attempt:
    """Describe a piece during which any failure loses all."""
    return Attempt(-mtbf * np.expm1(-seconds / mtbf), np.exp(-seconds / mtbf))


def _until_undisturbed(seconds: np.ndarray, mtbf: np.ndarray) -> np.ndarray:
    """Return the mean time of a piece that begins again at each failure, after Daly."""
    return mtbf * np.expm1(seconds / mtbf)


def _recovery(seconds: np.ndarray, mtbf: np.ndarray, failures_survived: int) -> Attempt:
    """Describe a recovery. Each failure during it makes it begin again, with more to rebuild."""
    once = _unprotected(seconds, mtbf)
    is_disturbed = -np.expm1(-seconds / mtbf)
    beginnings = sum(is_disturbed**count for count in range(failures_survived))
    return Attempt(once.seconds * beginnings, once.chance * beginnings)


def _with_checksums(work: np.ndarray, recovery: Attempt, mtbf: np.ndarray) -> Attempt:
    """Describe IMe's steps. A failure costs a recovery and no work, unless the recovery fails."""
    fatal_failures = np.maximum(work / mtbf * (1 - recovery.chance), 1e-300)
    work_done = work * -np.expm1(-fatal_failures) / fatal_failures
    return Attempt(work_done * (1 + recovery.seconds / mtbf), np.exp(-fatal_failures))


def _with_checkpoints_on_disk(schedule: Schedule, costs: Costs, mtbf: np.ndarray) -> Attempt:
    """Describe a solve that is started again at every failure, and never loses its checkpoints."""
    seconds = _until_undisturbed(costs.recovery + costs.encoding, mtbf)
    steps = _with_checkpoints(schedule, costs, Attempt(seconds, np.ones_like(seconds)), mtbf)
    encoding = _until_undisturbed(costs.encoding, mtbf) * np.exp(costs.restart / mtbf)
    encoding = np.where(costs.encoding > 0, encoding, 0)
    return Attempt(encoding + steps.seconds, np.ones_like(steps.seconds))


def _with_checkpoints(
    schedule: Schedule, costs: Costs, recovery: Attempt, mtbf: np.ndarray
) -> Attempt:
    """Describe the steps on the solver's own schedule of checkpoints.

    It takes one after its first step, and after the first step that follows a recovery. The others
    come at Daly's interval. The recursion runs backwards from the last step.
    """
    shape = np.broadcast_shapes(costs.work.shape, mtbf.shape)
    cases, steps = np.indices(shape), schedule.steps
    done = 1 - np.array([schedule.work_left_after(step) for step in range(steps + 1)])

    def saving_seconds(step: int, due: np.ndarray | int) -> np.ndarray:
        later = costs.checkpoint * saved_share(schedule, step, due)
        return (later if step else costs.first_checkpoint) * (due < steps)

    def stretch(step: int, due: np.ndarray | int) -> Attempt:
        work = (done[due] - done[step]) * costs.work
        return _unprotected(work + saving_seconds(step, due), mtbf)

    # What is still to go from the checkpoint after each step, and from a recovery to it.
    seconds_to_go, chance_to_end = np.zeros((steps + 1, *shape)), np.ones((steps + 1, *shape))
    for step in reversed(range(steps)):
        one_step = stretch(step, step + 1)
        once = one_step.then(Attempt(seconds_to_go[step + 1], chance_to_end[step + 1]))
        fails = one_step.seconds / mtbf
        is_not_repeated = one_step.chance + fails * (1 - recovery.chance)
        from_recovery = Attempt(
            (once.seconds + fails * recovery.seconds) / is_not_repeated,
            once.chance / is_not_repeated,
        )

        last_cost = saving_seconds(max(step - 1, 0), step)
        wanted = done[step] + schedule.interval_seconds(last_cost, mtbf) / costs.work
        due = np.clip(np.searchsorted(done, wanted), step + 1, steps)
        interval, at_due = stretch(step, due), (due, *cases)
        undisturbed = interval.then(Attempt(seconds_to_go[at_due], chance_to_end[at_due]))
        disturbed, fails = recovery.then(from_recovery), interval.seconds / mtbf
        seconds_to_go[step] = undisturbed.seconds + fails * disturbed.seconds
        chance_to_end[step] = undisturbed.chance + fails * disturbed.chance
    return from_recovery
