"""The rules of `diff --fail-if-slower`, the regression gate.

A configuration regresses if it became slower, or if its jobs finish less often. The gate also stops
if the jobs cannot show whether that happened. docs/how-to/gate-ci.md states the rules for users.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from solvemeter.analysis.comparison.changes import OUTER_PHASES, Change, Comparison
from solvemeter.analysis.comparison.matching import FINISHED, Matched

#: The statuses of jobs that ran and produced no answer. For any other unfinished job, it is unknown
#: whether it would have succeeded.
_FAILURES = ("failed", "singular", "unrecoverable", "unrecovered", "timeout")

# An unresolved ratio stops the gate if it is this far above the allowed one. A whole job's time has
# the wider margin because it includes the launch. tests/soaks/false_alarms.py measures how often
# these margins stop unchanged code.
_MARGIN, _WHOLE_JOB_MARGIN = 0.4, 0.7
# However strict the limit, an unresolved phase must add this fraction to its job's time to count.
_MIN_FRACTION_OF_JOB = 0.05


@dataclass(frozen=True)
class _Outcomes:
    """The number of jobs with each outcome, for one configuration on one side of a `diff`."""

    counts: Counter[str] = field(default_factory=Counter)

    @property
    def finished(self) -> int:
        return self.counts[FINISHED]

    @property
    def failed(self) -> Counter[str]:
        return Counter({name: n for name, n in self.counts.items() if name in _FAILURES})

    @property
    def lost(self) -> Counter[str]:
        """The counts, by outcome, of the jobs that neither finished nor failed.

        Such a job vanished, was cancelled, never ran, or has lost its file.
        """
        return self.counts - self.failed - Counter({FINISHED: self.finished})

    @property
    def decided(self) -> int:
        """The number of jobs that either finished or failed."""
        return self.finished + self.failed.total()


def outcome_regressions(matched: Matched) -> Iterator[str]:
    """Yield a message for each configuration whose jobs finish less often after the change.

    An improvement in another configuration does not compensate for it.
    """
    for number, (before, after) in _outcomes_by_configuration(matched).items():
        if regression := _describe_regression(before, after):
            yield f"{matched.labels[number]}: {regression}"


def slowdowns(changes: Sequence[Change], allowed_ratio: float) -> list[Change]:
    """Return the significant rises in time whose ratio exceeds `allowed_ratio`, worst first."""
    higher = (change for change in _times(changes) if change.ratio.verdict == "higher")
    slower = (change for change in higher if change.ratio.value > allowed_ratio)
    return sorted(slower, key=lambda change: -change.ratio.value)


def unresolved_rises(changes: Sequence[Change], allowed_ratio: float) -> list[Change]:
    """Return the rises in time whose ratio exceeds `allowed_ratio` but is not significant.

    These are within the noise, or have no interval. The highest ratio comes first.
    """
    unresolved = (change for change in _times(changes) if change.ratio.verdict == "unresolved")
    above = (change for change in unresolved if change.ratio.value > allowed_ratio)
    return sorted(above, key=lambda change: -change.ratio.value)


def large_unresolved_rises(changes: Sequence[Change], allowed_ratio: float) -> list[Change]:
    """Return the rises in time that are within the noise but too large to pass, the worst first.

    Such a ratio exceeds `allowed_ratio` by more than 0.4, or 0.7 for a whole job's runtime. A phase
    counts only if its rise alone would take its whole job past `allowed_ratio`, and add at least
    5%. Startup and shutdown never count.
    """
    job_seconds = {
        (change.number, change.conditions): change.before
        for change in changes
        if change.metric == "runtime_seconds"
    }
    min_fraction = max(allowed_ratio - 1, _MIN_FRACTION_OF_JOB)

    def is_serious(change: Change) -> bool:
        margin = _WHOLE_JOB_MARGIN if change.metric == "runtime_seconds" else _MARGIN
        # The launcher's own phases are often this noisy.
        if change.ratio.value <= allowed_ratio + margin or change.phase in OUTER_PHASES:
            return False
        if change.phase is None:
            return True
        rise_seconds = change.before * (change.ratio.value - 1)
        return rise_seconds > min_fraction * job_seconds.get((change.number, change.conditions), 0)

    return list(filter(is_serious, unresolved_rises(changes, allowed_ratio)))


def undecided_reasons(
    comparison: Comparison, matched: Matched, allowed_ratio: float
) -> Iterator[str]:
    """Yield a message for each reason why the gate cannot decide whether a configuration is slower.

    The reasons are a lack of repetitions or of comparable times, a large rise that is within the
    noise, and a phase that has disappeared.
    """
    times = _times(comparison.changes)
    compared = {change.number for change in times}
    with_interval = {change.number for change in times if change.ratio.low is not None}
    for number, (before, after) in _outcomes_by_configuration(matched).items():
        if before.finished and after.finished and number not in with_interval:
            if number in compared:
                cause = "one usable job gives no estimate of the noise, so it must be repeated"
            else:
                cause = "it has no time, since its jobs restarted, resumed or missed checkpoints"
            yield f"{matched.labels[number]}: {cause}"
    if not compared:
        yield "any configuration: none has a time on both sides"
    for change in large_unresolved_rises(comparison.changes, allowed_ratio):
        yield (
            f"{change.label}: its {change.metric_label} takes {change.ratio} times as long as "
            "before, which is within the noise; run more repetitions"
        )
    for label, phase in comparison.lost_phases:
        yield f"{label}: the phase {phase} is absent after the change"


def _outcomes_by_configuration(matched: Matched) -> dict[int, tuple[_Outcomes, _Outcomes]]:
    """Count the outcomes before and after, by the configuration's number."""
    found: dict[int, tuple[_Outcomes, _Outcomes]] = defaultdict(lambda: (_Outcomes(), _Outcomes()))
    counts = matched.jobs.group_by("number", "side", "outcome", maintain_order=True).len()
    for number, side, outcome, count in counts.rows():
        found[number][side].counts[outcome] = count
    return dict(found)


def _describe_regression(before: _Outcomes, after: _Outcomes) -> str | None:
    """Describe how a configuration's job outcomes became worse, or return None if they did not.

    Fractions of jobs are compared, because the two sides may have different numbers of repetitions.
    Worse means that more jobs failed or were lost, that some were lost and none finished, or that a
    configuration which used to finish has no jobs.
    """
    jobs_before, jobs_after = before.counts.total(), after.counts.total()
    if before.finished and not jobs_after:
        return "it finished before the change, but has no jobs after it"

    failed_before, failed_after = before.failed.total(), after.failed.total()
    excess = math.ceil(failed_after - _fraction(failed_before, before.decided) * after.decided)
    if excess > 0:
        return (
            f"{excess:,} more {'job' if excess == 1 else 'jobs'} failed: {_listed(after.failed)} "
            f"of {after.decided:,}, against {failed_before:,} of {before.decided:,} before"
        )

    lost_before, lost_after = before.lost.total(), after.lost.total()
    has_lost_more = _fraction(lost_after, jobs_after) > _fraction(lost_before, jobs_before)
    if has_lost_more or (lost_after and not after.finished):
        return (
            f"jobs have no result: {_listed(after.lost)} of {jobs_after:,}, "
            f"against {lost_before:,} of {jobs_before:,} before"
        )
    return None


def _fraction(part: int, whole: int) -> Fraction:
    return Fraction(part, whole or 1)


def _listed(counts: Counter[str]) -> str:
    return " and ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())


def _times(changes: Sequence[Change]) -> list[Change]:
    return [change for change in changes if change.metric.endswith("seconds")]
