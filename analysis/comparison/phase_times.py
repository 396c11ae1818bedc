"""The times of a program's phases, before and after a change."""

from collections.abc import Sequence

import polars as pl

from solvemeter.analysis.comparison.configurations import Configurations, log_moments
from solvemeter.analysis.comparison.matching import Matched, Side
from solvemeter.analysis.jobs.dataset import read_phase_times

#: Stands for the sum of a program's own phases, in which work that moved to a new phase shows.
OWN_PHASES = "(own phases together)"
#: A trace begins and ends with these phases, which belong to the launcher and to MPI.
OUTER_PHASES = ("startup", "shutdown")
# `measure` gives its whole command this one phase.
_WHOLE_COMMAND = "command"
# A phase below both of these limits, on both sides, says more of the machine than of the program.
_LEAST_SECONDS, _LEAST_SHARE_OF_A_JOB = 0.01, 0.01


def phase_moments(
    sides: Sequence[Side], groups: Sequence[Sequence[Configurations]], matched: Matched
) -> pl.DataFrame:
    """Give `log_moments` for each `side`, configuration `number`, `conditions` and `phase`.

    `is_in_every_job` tells whether each job of the configuration had the phase. A solve's phases
    are left out, because its time is compared as `solve_seconds`.
    """
    times = pl.concat(
        _times_on(side, own, matched.numbers_on(index)).with_columns(side=index)
        for index, (side, own) in enumerate(zip(sides, groups, strict=True))
    )
    own = times.filter(~pl.col("phase").is_in(OUTER_PHASES))
    own = own.filter(pl.col("phase").n_unique().over("number") > 1)
    sums = own.group_by(pl.exclude("phase", "seconds"), maintain_order=True).agg(
        pl.sum("seconds"), phase=pl.lit(OWN_PHASES)
    )
    times = pl.concat([times, sums[times.columns]])

    least_seconds = (_LEAST_SHARE_OF_A_JOB * pl.col("runtime_seconds")).clip(None, _LEAST_SECONDS)
    excess = (pl.col("seconds") - least_seconds).median().over("side", "number", "phase")
    times = times.with_columns(excess=excess)
    times = times.filter(pl.col("excess").max().over("number", "phase") >= 0)
    times = times.with_columns(value="seconds", reading=pl.lit(None, pl.Float64))
    moments = log_moments(times, ["side", "number", "conditions", "phase", "jobs", "caveat"])
    return moments.with_columns(is_in_every_job=pl.col("count") == pl.col("jobs"))


def _times_on(side: Side, groups: Sequence[Configurations], numbers: pl.DataFrame) -> pl.DataFrame:
    programs = pl.concat(
        each.jobs.filter(pl.col("solver").is_null())
        .join(each.table["configuration", "jobs", "caveat"], "configuration", maintain_order="left")
        .select("job", "jobs", "caveat", "runtime_seconds", conditions=pl.lit(each.label))
        for each in groups
    )
    times = read_phase_times(side.files if len(programs) else [])
    times = times.remove((pl.col("phase") == _WHOLE_COMMAND) & (pl.len().over("job") == 1))
    return times.join(programs.join(numbers, "job"), "job", maintain_order="left")
