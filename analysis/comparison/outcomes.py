"""Whether each configuration's jobs finish as often after a change as they did before it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction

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
