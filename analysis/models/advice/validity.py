"""The sizes and rank counts for which the measured jobs support advice.

A solve is ruled out if it is too far from the measured jobs, or near or beyond jobs that failed.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from solvemeter.analysis.models.advice.scaling_laws import MIN_EXPONENT_ERRORS, ScalingLaw
from solvemeter.analysis.models.jobs.outcomes import Outcomes
from solvemeter.harness.records.result import SUCCEEDED

#: Any measurement may be extrapolated by this factor in size.
_MIN_SIZE_FACTOR = 1.25
_MAX_SIZE_FACTOR_UP, _MAX_SIZE_FACTOR_DOWN = 10, 2
_MAX_RANK_FACTOR = 4
#: With a larger standard deviation of the logarithm, the 95% interval would extend beyond a factor
#: of four on each side.
_MAX_EXTRAPOLATION_ERROR = 0.7

_NAMED_JOBS = 5
_HAS_FAILED = ~pl.col("status").is_in(SUCCEEDED)


def why_out_of_range(work: ScalingLaw, size: int, ranks: int) -> str | None:
    """Return why the work's scaling law cannot be extrapolated to this solve, or None if it can.

    The message ends with the runs that would help. A wider measured range shows better how the work
    grows, so it may be extrapolated further.
    """
    sizes, rank_counts = work.points.astype(int).T
    size_span, rank_span = sizes.max() / sizes.min(), rank_counts.max() / rank_counts.min()
    up = np.clip(size_span**3, _MIN_SIZE_FACTOR, _MAX_SIZE_FACTOR_UP)
    down = np.clip(size_span, _MIN_SIZE_FACTOR, _MAX_SIZE_FACTOR_DOWN)
    rank_factor = min(rank_span, _MAX_RANK_FACTOR)

    causes = []
    if not sizes.min() / down <= size <= sizes.max() * up:
        causes.append(f"n = {size:,} is too far from the measured n = {_span(sizes)}")
    if not rank_counts.min() / rank_factor <= ranks <= rank_counts.max() * rank_factor:
        measured = _span(rank_counts)
        causes.append(f"a rank count of {ranks:,} is too far from the measured {measured}")
    if not causes and work.extrapolation_error(size, ranks) > _MAX_EXTRAPOLATION_ERROR:
        causes.append(_explain_large_error(work, size, ranks))
    return f"{', and '.join(causes)}; {suggest_runs(work, size, ranks)}" if causes else None


def _explain_large_error(work: ScalingLaw, size: int, ranks: int) -> str:
    """Return why the extrapolation error is too large: distance alone, or irregular times."""
    solve = f"n = {size:,} with a rank count of {ranks:,}"
    if (
        replace(work, exponent_errors=MIN_EXPONENT_ERRORS).extrapolation_error(size, ranks)
        > _MAX_EXTRAPOLATION_ERROR
    ):
        return f"no job is near enough to {solve}"
    factor = np.exp(np.ptp(work.residuals))
    return (
        f"its measured times stray by a factor of {factor:.1f} from the way a solve's time grows, "
        f"so they cannot be carried to {solve}"
    )


def suggest_runs(work: ScalingLaw, size: int, ranks: int) -> str:
    """Suggest sizes and rank counts to measure for this solve, in the syntax of a campaign file.

    For a solve far above the measured jobs, the suggested runs are smaller than the solve itself.
    """
    max_size, max_ranks = work.points.max(axis=0)
    sizes = [-(-size // 4), -(-size // 2)] if size > 4 * max_size else [size]
    rank_counts = [-(-ranks // 4), -(-ranks // 2)] if ranks > 4 * max_ranks else [ranks]
    if work.is_of_cubes:
        sides = [round(each ** (1 / 3)) for each in sizes]
        return f"measure poisson = {sides} with compute_ranks = {rank_counts}"
    return f"measure size = {sizes} with compute_ranks = {rank_counts}"


def _span(values: np.ndarray) -> str:
    return " to ".join(f"{end:,}" for end in sorted({values.min(), values.max()}))


@dataclass(frozen=True)
class StrategyOutcomes:
    """The sizes and rank counts at which one strategy was tried, and whether it solved there.

    `points` has a row for each. A point is `solved` unless more of its jobs failed than succeeded,
    as in the job model.
    """

    points: pl.DataFrame

    @classmethod
    def of(cls, jobs: pl.DataFrame) -> "StrategyOutcomes":
        points = jobs.group_by("size", "compute_ranks").agg(
            solved=_HAS_FAILED.mean() <= 0.5,
            count=pl.len(),
            failed_jobs=pl.col("job").filter(_HAS_FAILED).sort(),
            statuses=pl.col("status").filter(_HAS_FAILED).unique().sort(),
        )
        return cls(points.sort("size", "compute_ranks"))

    def why_ruled_out(self, size: int, ranks: int) -> str | None:
        """Return a message that names the failed jobs that rule out this solve, or None.

        Failed jobs rule it out if they are the nearest that were tried, or if they had no larger
        size and no fewer ranks than the solve. The second rule ignores a failure if a system at
        least as large was solved on no more ranks. The message covers only the nearest size and
        rank count that failed.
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
        return _describe_failure(failed.sort(distance).head(1))

    def _is_nearest_solved(self, size: int, ranks: int) -> bool:
        tried = self.points["size", "compute_ranks"].to_dict(as_series=False)
        outcomes = Outcomes(tried, self.points["solved"].to_list())
        return bool(outcomes.expected_to_solve([{"size": size, "compute_ranks": ranks}])[0])

    def _limits_passed(self, size: int, ranks: int) -> pl.DataFrame:
        """Return the failed points that had no larger size and no fewer ranks than this solve.

        A failed point is ignored if a system at least as large was solved on no more ranks.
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


def _describe_failure(failed_point: pl.DataFrame) -> str:
    point = failed_point.row(0, named=True)
    jobs = point["failed_jobs"]
    named = ", ".join(map(str, jobs[:_NAMED_JOBS])) + ", ..." * (len(jobs) > _NAMED_JOBS)
    return (
        f"{len(jobs):,} of {point['count']:,} jobs did not solve n = {point['size']:,} with a rank "
        f"count of {point['compute_ranks']:,} (job {named}: {', '.join(point['statuses'])}); "
        "remove the cause and measure that again"
    )
