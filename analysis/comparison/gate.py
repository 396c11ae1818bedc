"""The regression gate: what became slower, and what could not be judged."""

from collections.abc import Iterator

from solvemeter.analysis.comparison.changes import Change, Comparison
from solvemeter.analysis.comparison.matching import Matched
from solvemeter.analysis.comparison.outcomes import outcomes_by_configuration
from solvemeter.analysis.comparison.phase_times import OUTER_PHASES

# Noise that could hide this ratio could hide any regression, so passing would mean nothing.
_GROSS_RATIO = 2


def slowdowns(comparison: Comparison, allowed_ratio: float) -> list[Change]:
    """Return the times that are resolved as higher, and are above the ratio. The worst is first."""
    higher = (change for change in _times(comparison) if change.ratio.verdict == "higher")
    slower = (change for change in higher if change.ratio.value > allowed_ratio)
    return sorted(slower, key=lambda change: -change.ratio.value)


def doubts(comparison: Comparison, allowed_ratio: float) -> list[Change]:
    """Return the times that are above the ratio, but within the noise. The worst is first."""
    unresolved = (change for change in _times(comparison) if change.ratio.verdict == "unresolved")
    above = (change for change in unresolved if change.ratio.value > allowed_ratio)
    return sorted(above, key=lambda change: -change.ratio.value)


def unjudged(comparison: Comparison, matched: Matched, allowed_ratio: float) -> Iterator[str]:
    """Say which configurations finished on both sides and still cannot be passed, and why."""
    times = _times(comparison)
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
    for change in doubts(comparison, max(allowed_ratio, _GROSS_RATIO)):
        if change.phase not in OUTER_PHASES:  # A launcher's times are that noisy as a rule.
            yield (
                f"{change.label}: its {change.figure} is {change.ratio} times that before, "
                "which needs more repetitions to resolve"
            )
    for label, phase in comparison.lost_phases:
        yield f"{label}: the phase {phase} is absent afterwards"


def _times(comparison: Comparison) -> list[Change]:
    return [change for change in comparison.changes if change.metric.endswith("seconds")]
