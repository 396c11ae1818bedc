"""The regression gate: what became slower, and what could not be judged.

Whether each configuration's jobs finish as often after a change as they did before it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from solvemeter.analysis.comparison.changes import OUTER_PHASES, Change, Comparison
from solvemeter.analysis.comparison.matching import FINISHED, Matched

#: These jobs had their chance and gave no answer. Any other unfinished job leaves that unknown.
_FAILURES = ("failed", "singular", "unrecoverable", "unrecovered", "timeout")


@dataclass(frozen=True)
class Outcomes:
    """How the jobs of one configuration ended on one side."""

    counts: Counter[str] = field(default_factory=Counter)

    @property
    def finished(self) -> int:
        return self.counts[FINISHED]

    @property
    def failed(self) -> Counter[str]:
        return Counter({name: n for name, n in self.counts.items() if name in _FAILURES})

    @property
    def lost(self) -> Counter[str]:
        """The jobs that have no result: vanished, cancelled, never run, or without their file."""
        return self.counts - self.failed - Counter({FINISHED: self.finished})

    @property
    def decided(self) -> int:
        """The number of jobs that either finished or failed."""
        return self.finished + self.failed.total()


def outcomes_by_configuration(matched: Matched) -> dict[int, tuple[Outcomes, Outcomes]]:
    """Count the outcomes before and after, by the configuration's number."""
    found: dict[int, tuple[Outcomes, Outcomes]] = defaultdict(lambda: (Outcomes(), Outcomes()))
    counts = matched.jobs.group_by("number", "side", "outcome", maintain_order=True).len()
    for number, side, outcome, count in counts.rows():
        found[number][side].counts[outcome] = count
    return dict(found)


def breakages(matched: Matched) -> Iterator[str]:
    """Describe each configuration that fares worse afterwards. No other can make up for it."""
    for number, (before, after) in outcomes_by_configuration(matched).items():
        if fault := _what_broke(before, after):
            yield f"{matched.labels[number]}: {fault}"


def _what_broke(before: Outcomes, after: Outcomes) -> str | None:
    """Compare shares of jobs, since the two sides may differ in their repetitions."""
    jobs_before, jobs_after = before.counts.total(), after.counts.total()
    if before.finished and not jobs_after:
        return "it finished before, and is absent afterwards"

    failed_before, failed_after = before.failed.total(), after.failed.total()
    excess = math.ceil(failed_after - _share(failed_before, before.decided) * after.decided)
    if excess > 0:
        return (
            f"{excess:,} more {'job' if excess == 1 else 'jobs'} failed: {_listed(after.failed)} "
            f"of {after.decided:,}, against {failed_before:,} of {before.decided:,} before"
        )

    lost_before, lost_after = before.lost.total(), after.lost.total()
    has_lost_more = _share(lost_after, jobs_after) > _share(lost_before, jobs_before)
    if has_lost_more or (lost_after and not after.finished):
        return (
            f"jobs have no result: {_listed(after.lost)} of {jobs_after:,}, "
            f"against {lost_before:,} of {jobs_before:,} before"
        )
    return None


def _share(part: int, whole: int) -> Fraction:
    return Fraction(part, whole or 1)


def _listed(counts: Counter[str]) -> str:
    return " and ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())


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
