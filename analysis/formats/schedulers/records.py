"""The steps from parsed records to a dataset, shared by the Slurm, PBS and LSF importers.

An importer calls `to_frames`, `build_job_table` and `scheduler_dataset`, in that order.
"""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.schedulers.merging import ENDED, QUEUED, RUNNING, merge_records
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.formats.text.times import parse_times, resolve_ambiguous_times
from solvemeter.analysis.jobs import schema
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, START, SUBMIT, TIMES, Row, job_frame, with_flag
from solvemeter.harness.records.result import NOT_ENDED

_BATCH_ROWS = 50_000
_NEEDED_COLUMNS = (
    "cluster user hosts flags exit_code runtime_seconds suspended_seconds energy_joules"
)
_HAS_ENDED = ~pl.col("status").is_in(NOT_ENDED)
# The run time excludes the time for which the job was suspended.
_START_TO_END = pl.col("runtime_seconds") + pl.col("suspended_seconds").fill_null(0)


def to_frames(rows: Iterable[Row], path: Path, context: ImportContext) -> list[pl.DataFrame]:
    """Collect parsed job records into frames, converting their times from text to Unix seconds.

    Each frame holds one batch of rows. Each row needs the key `line`, its line number in `path`,
    for error messages. A row with an unreadable time raises `InputError`, or is skipped if
    `context.skip_malformed` is set.
    """
    frames, rows = [], iter(rows)
    while batch := list(islice(rows, _BATCH_ROWS)):
        frame = job_frame(batch, {"line": pl.Int64, **dict.fromkeys(TIMES, pl.String)})
        times = [name for name in TIMES if name in frame.columns]
        frames.append(parse_times(frame, times, path, context).drop("line"))
    return frames


def build_job_table(records: pl.DataFrame, context: ImportContext) -> pl.DataFrame:
    """Merge a scheduler's records into one row per run of a job, and complete each row's times.

    A record's `stage`, from `QUEUED` to `ENDED`, says how far its job had got. A record without one
    gets the stage that its status implies.
    """
    records = schema.with_columns_present(
        records, *TIMES, *_NEEDED_COLUMNS.split(), "node_shared", "energy_complete", "stage"
    )
    stage = pl.col("status").replace_strict({"queued": QUEUED, "running": RUNNING}, default=ENDED)
    records = records.with_columns(pl.col("stage").fill_null(stage))
    jobs = merge_records(records, context).drop("stage")
    jobs, is_ambiguous = resolve_ambiguous_times(
        jobs, TIMES, _START_TO_END, pl.col("job_id"), context
    )
    return _with_durations(with_flag(jobs, "time-ambiguous", pl.lit(is_ambiguous)), context)


def scheduler_dataset(source: str, jobs: pl.DataFrame, context: ImportContext) -> Dataset:
    """Return the dataset for a scheduler's job table, with the derived energy columns and flags.

    An energy of 0 becomes unknown, as do the energy and exit code of a job that has not ended. A
    job that overlaps another on one of its nodes is flagged `shared-node`.
    """
    jobs = with_flag(jobs, "energy-not-final", ~_HAS_ENDED & (pl.col("energy_joules") > 0))
    energy = pl.col("^.*energy_joules$")
    jobs = jobs.with_columns(
        pl.when(_HAS_ENDED & (energy > 0)).then(energy),  # A scheduler prints 0 for unknown.
        pl.when(_HAS_ENDED).then("exit_code"),
        node_shared=pl.when(_overlaps_another(jobs)).then(True).otherwise("node_shared"),
    )
    has_energy, runtime = pl.col("energy_joules").is_not_null(), pl.col("runtime_seconds")
    is_whole = pl.col("energy_complete").fill_null(True)
    jobs = jobs.with_columns(
        source=pl.lit(source),
        energy_source=pl.when(has_energy).then(pl.lit(source)),
        energy_measured=pl.when(has_energy).then(True),
        mean_power_watts=pl.when(runtime > 0, is_whole).then(pl.col("energy_joules") / runtime),
    )
    jobs = with_flag(jobs, "shared-node", pl.col("node_shared"))
    return Dataset(source, context.time_zone, {"jobs": jobs}, context.notes)


def _with_durations(jobs: pl.DataFrame, context: ImportContext) -> pl.DataFrame:
    """Derive each job's wait time, and any missing end time or run time, from its other times.

    A derived end time is flagged `end-estimated`, and a job that has not ended loses its end time.
    Jobs whose times are out of order are named in a note.
    """
    jobs = jobs.with_columns(pl.when(_HAS_ENDED).then(END))
    wait, span = pl.col(START) - pl.col(SUBMIT), pl.col(END) - pl.col(START)
    is_disordered = (wait < 0) | (span < 0) | (pl.col(END) < pl.col(SUBMIT))
    disordered = jobs.filter(is_disordered)["job_id"]
    context.note_names(f"jobs whose times are out of order in {context.time_zone}", disordered)
    implied_end = pl.when(_HAS_ENDED).then(pl.col(START) + _START_TO_END)
    jobs = with_flag(jobs, "end-estimated", pl.col(END).is_null() & implied_end.is_not_null())
    return jobs.with_columns(
        pl.col(END).fill_null(implied_end),
        pl.col("runtime_seconds").fill_null(pl.when(span >= 0).then(span)),
        wait_seconds=pl.when(wait >= 0).then(wait),
    )


def _overlaps_another(jobs: pl.DataFrame) -> pl.Series:
    """Return, for each job, whether another listed job used one of its nodes at the same time."""
    # A running job is known to have held its nodes only for the run time that the log reports.
    seen_until = (pl.col(START) + _START_TO_END).fill_null(float("inf"))
    end = pl.col(END).fill_null(pl.when(pl.col("status") == "running").then(seen_until))
    occupancies = (
        jobs.with_row_index("row")
        .select("row", "cluster", START, end, host=pl.col("hosts").str.split(","))
        .filter(pl.col(END) > pl.col(START), pl.col("host").is_not_null())
        .explode("host")
        .sort("host", START)
    )
    starts_early = pl.col(START) < pl.col(END).cum_max().shift()
    overlaps = starts_early | (pl.col(END) > pl.col(START).shift(-1))
    shared_rows = occupancies.filter(overlaps.over("cluster", "host"))["row"]
    return pl.int_range(len(jobs), dtype=pl.UInt32, eager=True).is_in(shared_rows.implode())
