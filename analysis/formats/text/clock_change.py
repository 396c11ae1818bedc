"""Local times in the hour that repeats when clocks go back."""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import polars as pl

from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.formats.text.times import LATER

_DOUBT = "jobs with a time in a repeated hour that fits both ways; the earlier is taken"
# Clocks go back by at least twice this. A log's own times and durations differ by less.
_SLACK_SECONDS = 900


def with_fitting_times(
    jobs: pl.DataFrame,
    times: tuple[str, ...],
    run_seconds: pl.Expr,
    job_id: pl.Expr,
    reading: Reading,
) -> tuple[pl.DataFrame, pl.Series]:
    """Of each time's two readings, take the one that fits the job. Also returns where both do.

    `times` are in the order of events. The last two are the job's start and its end.
    """
    is_doubtful = pl.repeat(False, len(jobs), eager=True)
    laters = [name + LATER for name in times if name + LATER in jobs.columns]
    if not laters:
        return jobs, is_doubtful
    affected = jobs.with_row_index("place").filter(pl.any_horizontal(pl.col(laters).is_not_null()))
    affected = affected.with_columns(ran=run_seconds, called=job_id)
    fits = [list(_best_fits(job, times)) for job in affected.iter_rows(named=True)]
    for index, name in enumerate(times):
        chosen = pl.Series([best[0][index] for best in fits], dtype=pl.Float64)
        jobs = jobs.with_columns(jobs[name].clone().scatter(affected["place"], chosen))
    doubtful = affected.filter(pl.Series([len(best) > 1 for best in fits], dtype=pl.Boolean))
    reading.doubt(_DOUBT, doubtful["called"])
    return jobs.drop(laters), is_doubtful.scatter(doubtful["place"], True)


def _best_fits(job: dict[str, Any], times: tuple[str, ...]) -> Iterator[tuple[float | None, ...]]:
    """The earliest comes first."""

    def misfit_seconds(moments: tuple[float | None, ...]) -> float:
        known = [moment for moment in moments if moment is not None]
        backwards = sum(max(first - second, 0) for first, second in pairwise(known))
        *_, start, end = moments
        if start is None or end is None or job["ran"] is None:
            return backwards
        return backwards + abs(end - start - job["ran"])

    readings = (dict.fromkeys([job[name], job.get(name + LATER) or job[name]]) for name in times)
    misfits = {moments: misfit_seconds(moments) for moments in product(*readings)}
    least = min(misfits.values())
    # Where something fits exactly, what is out of order by minutes is no rival.
    slack = min(least, _SLACK_SECONDS)
    return (moments for moments, misfit in misfits.items() if misfit <= least + slack)
