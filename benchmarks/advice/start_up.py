"""What it took to start each measured job, and to start it again after a loss."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.jobs.dataset import read_phases


def with_start_up_times(jobs: pl.DataFrame, paths: Sequence[Path]) -> pl.DataFrame:
    """Add three columns to the jobs of those files. Each is null where it was not measured.

    `load_seconds` is the time to load or generate the matrix. `launch_seconds` is the time that
    the job spent in start-up and shutdown; if it has none, it is all of the time outside the solve.
    `restart_seconds` is the mean time from the end of an attempt until the next could go on.
    """
    seconds = pl.col("end_seconds") - pl.col("start_seconds")
    is_restart, is_load = pl.col("phase") == "restart", pl.col("phase") == "generate"
    is_reload = is_load & is_restart.shift(1, fill_value=False)
    restarts = is_reload.sum()
    times = (
        read_phases(paths)
        .filter(~pl.col("phase").is_in(["startup", "shutdown"]))
        .group_by("job")
        .agg(
            load_seconds=seconds.filter(is_load).first(),
            phases_seconds=pl.max("end_seconds") - pl.min("start_seconds"),
            restart_seconds=pl.when(restarts > 0).then(
                seconds.filter(is_restart | is_reload).sum() / restarts
            ),
        )
    )
    solves_seconds = pl.col("solve_seconds") * pl.col("repetitions").fill_null(1)
    outside = pl.col("runtime_seconds") - pl.coalesce("phases_seconds", solves_seconds)
    # The clock of a single run starts when its ranks are already up.
    saw_launch = pl.col("source").ne_missing("run") & (outside > 0)
    jobs = jobs.join(times, "job", "left", maintain_order="left")
    return jobs.with_columns(launch_seconds=pl.when(saw_launch).then(outside))
