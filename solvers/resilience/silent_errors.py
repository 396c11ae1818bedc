"""The decision whether a failed check shows a silent error, and how far to roll back.

A check can also fail through rounding, on a hard matrix. Rounding repeats itself and a flipped bit
does not. So a symptom that returns after a rollback to a checkpoint leads to a new start from the
input, and one that returns even then is dismissed.
"""

import math
from dataclasses import dataclass

from solvemeter.solvers.observer import REPAIRED, ROLLED_BACK, Observer
from solvemeter.solvers.resilience.process_group import ProcessGroup

#: After this many failed checks in a row, the solve goes on unchecked and its verification decides.
_MAX_FAILED_CHECKS = 64
#: Two symptoms are the same if they differ by less than this fraction.
_SAME_SYMPTOM = 1e-3


class RollBack(Exception):
    """A signal that every rank raises, so that the recovery loop discards the spoilt state."""


@dataclass
class Alarm:
    """A suspected silent error, from the check that failed until a later one passes."""

    step: int
    symptom: float
    failed_checks: int = 1
    #: Whether the same symptom returned after a rollback, so that the checkpoint is suspect too.
    has_recurred: bool = False
    was_rolled_back: bool = False
    has_started_anew: bool = False


class ErrorWatch:
    """The record of a solve's failed checks, which is the same on every rank."""

    def __init__(self, group: ProcessGroup, observer: Observer) -> None:
        self._group, self._observer = group, observer
        self.alarm: Alarm | None = None
        #: False once a symptom was dismissed, since later checks would only repeat it.
        self.is_active = True

    def suspects(self, step: int, symptom: float) -> bool:
        """Record a failed check, and return whether to treat it as a silent error. Collective.

        `symptom` is the size of the mismatch. If the result is true, the caller repairs the state
        or raises `RollBack`.
        """
        if not self.is_active:
            return False
        self._group.confirm()  # A death can leave garbage in a message.
        earlier, self.alarm = self.alarm, Alarm(step, math.inf if math.isnan(symptom) else symptom)
        if earlier:
            is_same = math.isclose(earlier.symptom, self.alarm.symptom, rel_tol=_SAME_SYMPTOM)
            self.alarm.has_recurred = earlier.was_rolled_back and earlier.step == step and is_same
            self.alarm.was_rolled_back = earlier.was_rolled_back
            self.alarm.failed_checks += earlier.failed_checks
            is_rounding = self.alarm.has_recurred and earlier.has_started_anew
            if is_rounding or self.alarm.failed_checks > _MAX_FAILED_CHECKS:
                self.dismiss()
                return False
        self._observer.suspect_error(step)
        return True

    def pass_check(self, step: float = math.inf) -> None:
        """Record a check that passed at this step, or by default at the end of the solve."""
        if self.alarm and step >= self.alarm.step:
            self._observer.settle_error(ROLLED_BACK if self.alarm.was_rolled_back else REPAIRED)
            self.alarm = None

    def dismiss(self) -> None:
        """Give up the alarm, and raise no further ones in this solve."""
        self._observer.settle_error(None)
        self.alarm, self.is_active = None, False
