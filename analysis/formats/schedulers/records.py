"""What the readers of scheduler logs share: from records with times as text, to the job table."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.schedulers.merging import ENDED, QUEUED, RUNNING, merged_records
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.formats.text.times import with_fitting_times, with_times
from solvemeter.analysis.jobs import schema
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, START, SUBMIT, TIMES, Row, job_frame, with_flag
from solvemeter.harness.records.result import NOT_ENDED

_BATCH_ROWS = 50_000
_NEEDED = "cluster user hosts flags exit_code runtime_seconds suspended_seconds energy_joules"
_HAS_ENDED = ~pl.col("status").is_in(NOT_ENDED)
# A run time leaves out the time for which the job was suspended.
_START_TO_END = pl.col("runtime_seconds") + pl.col("suspended_seconds").fill_null(0)


def frames_of(rows: Iterable[Row], path: Path, reading: Reading) -> list[pl.DataFrame]:
    """Each row has its `line`, and its `TIMES` as text."""
    frames, rows = [], iter(rows)
    while batch := list(islice(rows, _BATCH_ROWS)):
        frame = job_frame(batch, {"line": pl.Int64, **dict.fromkeys(TIMES, pl.String)})
        times = [name for name in TIMES if name in frame.columns]
        frames.append(with_times(frame, times, path, reading).drop("line"))
    return frames


def jobs_of(records: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """A record's `stage` follows from its status, unless it has one."""
    records = schema.with_columns_present(records, *TIMES, *_NEEDED.split(), "node_shared", "stage")
    stage = pl.col("status").replace_strict({"queued": QUEUED, "running": RUNNING}, default=ENDED)
    records = records.with_columns(pl.col("stage").fill_null(stage))
    jobs = merged_records(records, reading).drop("stage")
    jobs, is_ambiguous = with_fitting_times(jobs, TIMES, _START_TO_END, pl.col("job_id"), reading)
    return _with_durations(with_flag(jobs, "time-ambiguous", pl.lit(is_ambiguous)), reading)


def scheduler_dataset(source: str, jobs: pl.DataFrame, reading: Reading) -> Dataset:
    jobs = with_flag(jobs, "energy-not-final", ~_HAS_ENDED & (pl.col("energy_joules") > 0))
    energy = pl.col("^.*energy_joules$")
    jobs = jobs.with_columns(
        pl.when(_HAS_ENDED & (energy > 0)).then(energy),  # A scheduler prints 0 for unknown.
        pl.when(_HAS_ENDED).then("exit_code"),
        node_shared=pl.when(_overlaps_another(jobs)).then(True).otherwise("node_shared"),
    )
    has_energy, runtime = pl.col("energy_joules").is_not_null(), pl.col("runtime_seconds")
    jobs = jobs.with_columns(
        source=pl.lit(source),
        energy_source=pl.when(has_energy).then(pl.lit(source)),
        energy_measured=pl.when(has_energy).then(True),
        mean_power_watts=pl.when(runtime > 0).then(pl.col("energy_joules") / runtime),
    )
    jobs = with_flag(jobs, "shared-node", pl.col("node_shared"))
    return Dataset(source, reading.time_zone, {"jobs": jobs}, reading.notes)


def _with_durations(jobs: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """What the times imply, where the log does not say it."""
    jobs = jobs.with_columns(pl.when(_HAS_ENDED).then(END))
    wait, span = pl.col(START) - pl.col(SUBMIT), pl.col(END) - pl.col(START)
    is_disordered = (wait < 0) | (span < 0) | (pl.col(END) < pl.col(SUBMIT))
    disordered = jobs.filter(is_disordered)["job_id"]
    reading.doubt(f"jobs whose times are out of order in {reading.time_zone}", disordered)
    implied_end = pl.when(_HAS_ENDED).then(pl.col(START) + _START_TO_END)
    jobs = with_flag(jobs, "end-estimated", pl.col(END).is_null() & implied_end.is_not_null())
    return jobs.with_columns(
        pl.col(END).fill_null(implied_end),
        pl.col("runtime_seconds").fill_null(pl.when(span >= 0).then(span)),
        wait_seconds=pl.when(wait >= 0).then(wait),
    )


def _overlaps_another(jobs: pl.DataFrame) -> pl.Series:
    """Whether the log itself shows another job on one of the job's nodes at the same time."""
    # Of a running job, a dump shows no more than the time that it had run by then.
    seen_until = (pl.col(START) + _START_TO_END).fill_null(float("inf"))
    end = pl.col(END).fill_null(pl.when(pl.col("status") == "running").then(seen_until))
    stays = (
        jobs.with_row_index("row")
        .select("row", "cluster", START, end, host=pl.col("hosts").str.split(","))
        .filter(pl.col(END) > pl.col(START), pl.col("host").is_not_null())
        .explode("host")
        .sort("host", START)
    )
    starts_early = pl.col(START) < pl.col(END).cum_max().shift()
    overlaps = starts_early | (pl.col(END) > pl.col(START).shift(-1))
    shared_rows = stays.filter(overlaps.over("cluster", "host"))["row"]
    return pl.int_range(len(jobs), dtype=pl.UInt32, eager=True).is_in(shared_rows.implode())
