"""Computing what became of each flipped bit of a solve, and what its removal cost."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from solvemeter.harness.energy.job import RunAccount
from solvemeter.harness.faults.flips import Alarm, Flipped
from solvemeter.harness.faults.injection import FaultLog
from solvemeter.harness.records.result import FAILED, HARMLESS, FlipRow


def flip_rows(
    account: RunAccount, repetition: int, log: FaultLog, status: str | None, intervals: list[int]
) -> list[FlipRow]:
    """Return a row for each injected flip, and for each silent error that was not injected.

    `status` is that of the repetition, or None if it did not end, and `intervals` are the indices
    of its solving intervals in the timeline. Flips that led to one alarm share its cost equally.
    """
    confirmed = {number: alarm for number, alarm in enumerate(log.alarms) if alarm.outcome}
    blamed = Counter(flip.alarm for flip in log.flips)

    def row(flip: Flipped | None, number: int | None) -> FlipRow:
        alarm = None if number is None else confirmed.get(number)
        costs: Sequence[float | None] = (0.0, 0.0) if status == "passed" else (None, None)
        if alarm:
            shares = max(1, blamed[number])
            costs = [None if c is None else c / shares for c in _cost(account, alarm, intervals)]
        outcome = (alarm and alarm.outcome) or HARMLESS
        moment = flip or alarm
        assert moment
        return FlipRow(
            repetition=repetition,
            injected=flip is not None,
            rank=float(flip.rank) if flip else None,
            step=moment.step,
            time_seconds=moment.time_seconds,
            bit=float(flip.bit) if flip else None,
            value=float.fromhex(flip.value) if flip else None,
            detected=alarm is not None,
            detected_step=float(alarm.step) if alarm else None,
            outcome=outcome if status == "passed" else FAILED if status else "",
            cost_seconds=costs[0],
            cost_joules=costs[1],
        )

    unexplained = (row(None, number) for number in confirmed if number not in blamed)
    return [*(row(flip, flip.alarm) for flip in log.flips), *unexplained]


def notes_on_flips(log: FaultLog, rows: Sequence[FlipRow]) -> Iterator[str]:
    """Yield notes on flips that never occurred, on real silent errors and on dismissed alarms."""
    if log.pending_flips:
        yield (
            f"{len(log.pending_flips)} of the scheduled flips never occurred, as the solve did not "
            "reach that step or the rank needed no data there"
        )
    if real := sum(not row.injected for row in rows):
        yield f"{real} of the detected silent errors had not been injected; test the hardware"
    if any(alarm.is_settled and not alarm.outcome for alarm in log.alarms):
        yield (
            "the solve time includes steps that were repeated to rule out a silent error; they "
            "gave the same result"
        )


def _cost(account: RunAccount, alarm: Alarm, intervals: list[int]) -> tuple[float, float | None]:
    """Return the solving time from an alarm until the solve had caught up, and its energy.

    The power is taken to be constant within each phase. The energy is None if it is unknown.
    """
    boundaries = np.asarray(account.timeline.boundaries)
    covered = np.diff(boundaries.clip(alarm.time_seconds, alarm.caught_up_seconds))[intervals]
    is_used = covered > 0
    shares = covered[is_used] / np.diff(boundaries)[intervals][is_used]
    joules = float(shares @ account.energy.interval_joules[intervals][is_used])
    return float(covered.sum()), joules if np.isfinite(joules) else None
