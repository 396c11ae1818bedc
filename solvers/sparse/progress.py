"""The progress of a CG solve towards convergence, and the checkpoints that follow from it."""

import math
from dataclasses import dataclass

from solvemeter.solvers.resilience.schedule import daly_interval_seconds
from solvemeter.solvers.sparse.cg import Scalars
from solvemeter.solvers.sparse.plan import IterativePlan

_QUARTERS = 4


@dataclass
class Progress(Scalars):
    """All that a solve carries from one iteration to the next, apart from its vectors.

    It is the same on every rank, and a checkpoint stores it.
    """

    #: The furthest that log ‖r‖ has gone from its start to its goal, from 0 to 1.
    fraction: float = 0.0
    #: The `fraction` at the last checkpoint.
    saved_fraction: float = 0.0
    #: The difference between r and b - A·x that a reconstruction has caused, in the norm of D⁻¹.
    allowed_gap: float = 0.0
    #: The largest norm of x that a check has seen, in the norm of D.
    largest_x: float = 0.0
    #: The norm of b - A·x when r was last replaced with it, or 0 if it never was.
    replaced_at: float = 0.0

    def advance_fraction(self, b_norm: float, rtol: float) -> None:
        """Update `fraction` for the current residual."""
        if 0 < self.rr < math.inf and b_norm:
            reached = (math.log(self.rr) / 2 - math.log(b_norm)) / math.log(rtol)
            self.fraction = min(1.0, max(self.fraction, reached))

    def estimated_steps(self, limit: int) -> int:
        """Estimate the total of iterations from the convergence so far, for an unfinished solve."""
        estimate = math.ceil(self.step / self.fraction) if self.fraction > 1e-9 else limit
        return max(self.step + 1, min(estimate, limit))


class CheckpointSchedule:
    """The choice of the iterations at which a solve that begins at `step` takes checkpoints."""

    def __init__(self, plan: IterativePlan, step: int) -> None:
        self._options, self._takes_checkpoints = plan.checkpointing, plan.takes_checkpoints
        # With an MTBF, an early checkpoint measures both the rate of work and its own cost.
        interval = 1 if self._options.mtbf_seconds else self._options.every_steps
        self._due, self._previous = step + interval if interval else None, step

    def is_due(self, progress: Progress) -> bool:
        if not self._takes_checkpoints or progress.step == self._previous:
            return False
        if self._due is not None:
            return progress.step >= self._due
        return (
            int(_QUARTERS * progress.saved_fraction)
            < int(_QUARTERS * progress.fraction)
            < _QUARTERS
        )

    def record(self, step: int, work_seconds: float, checkpoint_seconds: float) -> None:
        """Schedule the next checkpoint after one at `step`. Every rank passes the same times."""
        if mtbf_seconds := self._options.mtbf_seconds:
            seconds = daly_interval_seconds(checkpoint_seconds, mtbf_seconds)
            self._due = step + max(1, math.ceil(seconds / work_seconds * (step - self._previous)))
        elif self._options.every_steps:
            self._due = step + self._options.every_steps
        self._previous = step
