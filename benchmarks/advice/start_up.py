"""What it took to start each measured job, and to start it again after a loss."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.jobs.dataset import read_dataset
from solvemeter.harness.storage.hdf5 import is_dataset, read_about
from solvemeter.harness.storage.run_file import read_run

_PHASES = {
    "job": pl.Int64,
    "phase": pl.String,
    "start_seconds": pl.Float64,
    "end_seconds": pl.Float64,
}


def with_start_up_times(jobs: pl.DataFrame, paths: Sequence[Path]) -> pl.DataFrame:
    """Add three columns to the jobs of those files. Each is null where it was not measured.

    `load_seconds` is the time to load or generate the matrix. `launch_seconds` is the time that
    the job spent outside its phases; if it has none, it is all of the time outside the solve.
    `restart_seconds` is the mean time from the end of an attempt until the next could go on.
    """
    seconds = pl.col("end_seconds") - pl.col("start_seconds")
    is_restart, is_load = pl.col("phase") == "restart", pl.col("phase") == "generate"
    is_reload = is_load & is_restart.shift(1, fill_value=False)
    restarts = is_reload.sum()
    times = (
        _read_phases(paths)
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


def _read_phases(paths: Sequence[Path]) -> pl.DataFrame:
    """Read every job's phases. `job` is a row of the table that `read_jobs` gives."""
    frames, jobs_before = [pl.DataFrame(schema=_PHASES)], 0
    for path in paths:
        if is_dataset(path):
            phases = read_dataset(path, ["phases"], _PHASES).get("phases", pl.DataFrame())
            job_count = read_about(path)[0].jobs
        else:
            table = read_run(path, ["phases"]).tables["phases"]
            columns = {name: table[name].tolist() for name in _PHASES if name in table}
            phases, job_count = pl.DataFrame(columns).with_columns(job=0), 1
        if set(phases.columns) == set(_PHASES):
            phases = phases.select(pl.col(name).cast(kind) for name, kind in _PHASES.items())
            frames.append(phases.with_columns(pl.col("job") + jobs_before))
        jobs_before += job_count
    return pl.concat(frames)
