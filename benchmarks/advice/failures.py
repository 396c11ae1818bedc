"""Where a strategy's jobs failed, and for which sizes and rank counts that rules it out."""

from dataclasses import dataclass

import polars as pl

from solvemeter.analysis.models.job_outcomes import Outcomes
from solvemeter.harness.storage.result import SUCCEEDED

_NAMED_JOBS = 5
_HAS_FAILED = ~pl.col("status").is_in(SUCCEEDED)


@dataclass(frozen=True)
class Trials:
    """The sizes and rank counts at which one strategy was tried, with a row of `points` for each.

    A point is `solved` unless more of its jobs failed than succeeded, as in the job models.
    """

    points: pl.DataFrame

    @classmethod
    def of(cls, jobs: pl.DataFrame) -> "Trials":
        points = jobs.group_by("size", "compute_ranks").agg(
            solved=_HAS_FAILED.mean() <= 0.5,
            count=pl.len(),
            failed_jobs=pl.col("job").filter(_HAS_FAILED).sort(),
            statuses=pl.col("status").filter(_HAS_FAILED).unique().sort(),
        )
        return cls(points.sort("size", "compute_ranks"))

    def objection(self, size: int, ranks: int) -> str | None:
        """Name the failed jobs that rule out this solve, if any do.

        They do if they are the nearest that were tried, or if the solve lies beyond them.
        """
        failed = self.points.remove("solved")
        if failed.is_empty():
            return None
        if (passed_limits := self._limits_passed(size, ranks)).height:
            failed = passed_limits
        elif self._is_nearest_solved(size, ranks):
            return None
        distance = (pl.col("size") / size).log().abs()
        distance += (pl.col("compute_ranks") / ranks).log().abs()
        return _describe(failed.sort(distance).head(1))

    def _is_nearest_solved(self, size: int, ranks: int) -> bool:
        tried = self.points["size", "compute_ranks"].to_dict(as_series=False)
        outcomes = Outcomes(tried, self.points["solved"].to_list())
        return bool(outcomes.expected_to_solve([{"size": size, "compute_ranks": ranks}])[0])

    def _limits_passed(self, size: int, ranks: int) -> pl.DataFrame:
        """Return the failed points that had no larger size and no fewer ranks than this solve.

        A failure is no limit if a larger system was solved on as few ranks.
        """
        solved = self.points.filter("solved")["size", "compute_ranks"].rows()
        failed = self.points.filter(
            ~pl.col("solved"), pl.col("size") <= size, pl.col("compute_ranks") >= ranks
        )
        is_limit = [
            not any(n >= failed_size and p <= failed_ranks for n, p in solved)
            for failed_size, failed_ranks in failed["size", "compute_ranks"].rows()
        ]
        return failed.filter(pl.Series(is_limit, dtype=pl.Boolean))


def _describe(failed_point: pl.DataFrame) -> str:
    point = failed_point.row(0, named=True)
    jobs = point["failed_jobs"]
    named = ", ".join(map(str, jobs[:_NAMED_JOBS])) + ", ..." * (len(jobs) > _NAMED_JOBS)
    return (
        f"{len(jobs):,} of {point['count']:,} jobs did not solve n = {point['size']:,} with a rank "
        f"count of {point['compute_ranks']:,} (job {named}: {', '.join(point['statuses'])}); "
        "remove the cause and measure that again"
    )
