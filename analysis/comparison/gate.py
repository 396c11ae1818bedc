"""The regression gate: what became slower, and what could not be judged."""

from collections.abc import Iterator, Sequence

from solvemeter.analysis.comparison.changes import Change, Comparison
from solvemeter.analysis.comparison.matching import Matched
from solvemeter.analysis.comparison.outcomes import outcomes_by_configuration
from solvemeter.analysis.comparison.phase_times import OUTER_PHASES

# An unresolved ratio stops the gate if it is this far above the allowed one. A whole job's time has
# the wider margin because it includes the launch. `figures/alarms.py` gives the false alarms.
_MARGIN, _MARGIN_OF_A_WHOLE_JOB = 0.4, 0.7
# However strict the limit, an unresolved phase must have added this share to its job's time.
_LEAST_SHARE_OF_A_JOB = 0.05


def slowdowns(changes: Sequence[Change], allowed_ratio: float) -> list[Change]:
    """Return the times that are resolved as higher, and are above the ratio. The worst is first."""
    higher = (change for change in _times(changes) if change.ratio.verdict == "higher")
    slower = (change for change in higher if change.ratio.value > allowed_ratio)
    return sorted(slower, key=lambda change: -change.ratio.value)


def doubts(changes: Sequence[Change], allowed_ratio: float) -> list[Change]:
    """Return the times that are above the ratio, but within the noise. The worst is first."""
    unresolved = (change for change in _times(changes) if change.ratio.verdict == "unresolved")
    above = (change for change in unresolved if change.ratio.value > allowed_ratio)
    return sorted(above, key=lambda change: -change.ratio.value)


def serious_doubts(changes: Sequence[Change], allowed_ratio: float) -> list[Change]:
    """Return the `doubts` that are too far above the ratio to pass. The worst is first.

    A phase counts only if its rise alone would take its whole job past the limit.
    """
    job_seconds = {
        (change.number, change.conditions): change.before
        for change in changes
        if change.metric == "runtime_seconds"
    }
    least_share = max(allowed_ratio - 1, _LEAST_SHARE_OF_A_JOB)

    def is_serious(change: Change) -> bool:
        margin = _MARGIN_OF_A_WHOLE_JOB if change.metric == "runtime_seconds" else _MARGIN
        # A launcher's own phases are that noisy as a rule.
        if change.ratio.value <= allowed_ratio + margin or change.phase in OUTER_PHASES:
            return False
        if change.phase is None:
            return True
        rise_seconds = change.before * (change.ratio.value - 1)
        return rise_seconds > least_share * job_seconds.get((change.number, change.conditions), 0)

    return list(filter(is_serious, doubts(changes, allowed_ratio)))


def unjudged(comparison: Comparison, matched: Matched, allowed_ratio: float) -> Iterator[str]:
    """Say which configurations finished on both sides and still cannot be passed, and why."""
    times = _times(comparison.changes)
    compared = {change.number for change in times}
    judged = {change.number for change in times if change.ratio.low is not None}
    for number, (before, after) in outcomes_by_configuration(matched).items():
        if before.finished and after.finished and number not in judged:
            if number in compared:
                cause = "it needs repeated jobs, since one alone tells nothing of noise"
            else:
                cause = "its jobs were restarted, resumed or short of checkpoints, so have no time"
            yield f"{matched.labels[number]}: {cause}"
    if not compared:
        yield "any configuration: none has a time on both sides"
    for change in serious_doubts(comparison.changes, allowed_ratio):
        yield (
            f"{change.label}: its {change.figure} is {change.ratio} times that before, "
            "which needs more repetitions to resolve"
        )
    for label, phase in comparison.lost_phases:
        yield f"{label}: the phase {phase} is absent afterwards"


def _times(changes: Sequence[Change]) -> list[Change]:
    return [change for change in changes if change.metric.endswith("seconds")]
