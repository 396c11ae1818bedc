"""What the readers of scheduler logs share: from rows with times as text, to the job table."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.formats.text.times import with_times
from solvemeter.analysis.jobs import schema
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, START, SUBMIT, TIMES, Row, job_frame, with_flag
from solvemeter.harness.storage.result import NOT_ENDED

_BATCH_ROWS = 50_000


def frames_of(rows: Iterable[Row], path: Path, reading: Reading) -> list[pl.DataFrame]:
    """Each row has its `line`, and its `TIMES` as text."""
    frames, rows = [], iter(rows)
    while batch := list(islice(rows, _BATCH_ROWS)):
        frame = job_frame(batch, {"line": pl.Int64, **dict.fromkeys(TIMES, pl.String)})
        times = [name for name in TIMES if name in frame.columns]
        frames.append(with_times(frame, times, path, reading).drop("line"))
    return frames


def scheduler_dataset(source: str, jobs: pl.DataFrame, reading: Reading) -> Dataset:
    needed = *TIMES, "runtime_seconds", "energy_joules", "hosts", "node_shared"
    jobs = schema.with_columns_present(jobs, *needed)
    distinct = jobs.unique(maintain_order=True)
    reading.count(len(jobs) - len(distinct), "records that repeat others, left out")
    jobs, has_ended = distinct, ~pl.col("status").is_in(NOT_ENDED)

    jobs = with_flag(jobs, "energy-not-final", ~has_ended & (pl.col("energy_joules") > 0))
    energy = pl.col("^.*energy_joules$")
    jobs = jobs.with_columns(
        pl.when(has_ended & (energy > 0)).then(energy),  # A scheduler prints 0 for unknown.
        pl.when(has_ended).then(END),
        pl.col("runtime_seconds").fill_null(pl.when(has_ended).then(pl.col(END) - pl.col(START))),
        node_shared=pl.when(_overlaps_another(jobs)).then(True).otherwise("node_shared"),
    )
    has_energy, runtime = pl.col("energy_joules").is_not_null(), pl.col("runtime_seconds")
    jobs = jobs.with_columns(
        source=pl.lit(source),
        wait_seconds=pl.col(START) - pl.col(SUBMIT),
        energy_source=pl.when(has_energy).then(pl.lit(source)),
        energy_measured=pl.when(has_energy).then(True),
        mean_power_watts=pl.when(runtime > 0).then(pl.col("energy_joules") / runtime),
    )
    jobs = with_flag(jobs, "shared-node", pl.col("node_shared"))
    return Dataset(source, reading.time_zone, {"jobs": jobs}, reading.notes)


def _overlaps_another(jobs: pl.DataFrame) -> pl.Series:
    """Whether the log itself shows another job on one of the job's nodes at the same time."""
    end = pl.col(END).fill_null(pl.when(pl.col("status") == "running").then(float("inf")))
    stays = (
        jobs.with_row_index("row")
        .select("row", START, end, host=pl.col("hosts").str.split(","))
        .filter(pl.col(END) > pl.col(START), pl.col("host").is_not_null())
        .explode("host")
        .sort("host", START)
    )
    starts_early = pl.col(START) < pl.col(END).cum_max().shift()
    overlaps = starts_early | (pl.col(END) > pl.col(START).shift(-1))
    shared_rows = stays.filter(overlaps.over("host"))["row"]
    return pl.int_range(len(jobs), dtype=pl.UInt32, eager=True).is_in(shared_rows.implode())
