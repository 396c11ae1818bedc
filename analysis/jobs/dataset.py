"""The file of many jobs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
from msgspec.structs import asdict

from solvemeter.analysis.jobs.frames import frame_of, read_frame, write_frame
from solvemeter.analysis.jobs.from_run import JOB_TABLES, job_of_run
from solvemeter.analysis.jobs.nodes import NODE_TABLES, node_frame, nodes_of_run
from solvemeter.analysis.jobs.rates import BEHIND_THE_RATES, with_current_rates
from solvemeter.analysis.jobs.schema import job_frame, with_columns_present
from solvemeter.flops import RATES
from solvemeter.harness.storage import hdf5
from solvemeter.harness.storage.hdf5 import DATASET_FORMAT, is_dataset, open_file, read_about
from solvemeter.harness.storage.result import About, InputAccount
from solvemeter.harness.storage.run_file import read_run


@dataclass
class Dataset:
    """`tables` always has "jobs". `time_zone` is that of the site where they ran."""

    source: str
    time_zone: str
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@contextmanager
def creating_dataset(path: Path, dataset: Dataset) -> Iterator[hdf5.NewFile]:
    """The block may stream long tables into the file, and goes on filling `dataset`."""
    with hdf5.create_file(path, DATASET_FORMAT) as file:
        yield file
        for name, frame in dataset.tables.items():
            write_frame(file, name, frame)
        jobs = dataset.tables["jobs"]
        statuses = dict(jobs["status"].value_counts().sort("count", descending=True).rows())
        about = About(dataset.source, dataset.time_zone, len(jobs), statuses, tuple(dataset.notes))
        hdf5.write_attributes(file, "about", asdict(about))


def save_dataset(path: Path, dataset: Dataset, account: InputAccount | None = None) -> None:
    with creating_dataset(path, dataset) as file:
        if account:
            hdf5.write_account(file, account)


def read_jobs(paths: Sequence[Path], columns: Collection[str] | None = None) -> pl.DataFrame:
    """The jobs of datasets and single runs, in one table. Every column asked for is there."""
    frames, rows = [], 0
    for path in paths:
        jobs = _jobs_of(path, columns)
        if "preceding_row" in jobs.columns:
            jobs = jobs.with_columns(pl.col("preceding_row") + rows)
        frames.append(jobs)
        rows += len(jobs)
    return pl.concat(frames, how="diagonal_relaxed")


def read_nodes(paths: Sequence[Path]) -> pl.DataFrame:
    """Each job's nodes, where they are known. `job` is its row in what `read_jobs` gives."""
    frames, jobs_before = [node_frame([])], 0
    for path in paths:
        if is_dataset(path):
            nodes, jobs = read_dataset(path, ["nodes"]).get("nodes"), read_about(path)[0].jobs
        else:
            rows = nodes_of_run(read_run(path, NODE_TABLES)).values()
            nodes, jobs = node_frame([row | {"job": 0} for row in rows]), 1
        if nodes is not None and len(nodes):
            frames.append(nodes.with_columns(pl.col("job") + jobs_before))
        jobs_before += jobs
    return pl.concat(frames, how="diagonal_relaxed")


def read_phases(paths: Sequence[Path]) -> pl.DataFrame:
    """Return the start and end of each `phase` of each `job`, where its phases are known.

    `job` is a row of the table that `read_jobs` gives for the same paths.
    """
    times = {"start_seconds": pl.Float64, "end_seconds": pl.Float64}
    frames, jobs_before = [pl.DataFrame(schema={"job": pl.Int64, "phase": pl.String, **times})], 0
    for path in paths:
        if is_dataset(path):
            phases = read_dataset(path, ["phases"]).get("phases", pl.DataFrame())
            job, job_count = pl.col("job").cast(pl.Int64), read_about(path)[0].jobs
        else:
            phases = frame_of(read_run(path, ["phases"]).tables["phases"])
            job, job_count = pl.lit(0, pl.Int64), 1
        if len(phases):
            frames.append(phases.select((job + jobs_before).alias("job"), "phase", *times))
        jobs_before += job_count
    return pl.concat(frames)


def read_phase_times(paths: Sequence[Path]) -> pl.DataFrame:
    """Return the `seconds` that each `job` spent in each `phase`, where its phases are known."""
    seconds = (pl.col("end_seconds") - pl.col("start_seconds")).sum()
    return read_phases(paths).group_by("job", "phase", maintain_order=True).agg(seconds=seconds)


def job_columns(path: Path) -> list[str]:
    """Those that have any value."""
    if not is_dataset(path):
        return [column.name for column in read_jobs([path]) if column.count()]
    with open_file(path, DATASET_FORMAT) as file:
        return list(file["jobs"])


def read_dataset(
    path: Path, tables: Collection[str] | None, columns: Collection[str] | None = None
) -> dict[str, pl.DataFrame]:
    """Read the named columns of the named tables. None stands for all of them."""
    with open_file(path, DATASET_FORMAT) as file:
        names = (name for name in file if name != "about" and (tables is None or name in tables))
        frames = {name: read_frame(file[name], columns) for name in names}
    if "jobs" in frames:
        frames["jobs"] = with_current_rates(frames["jobs"])
    return frames


def _jobs_of(path: Path, columns: Collection[str] | None) -> pl.DataFrame:
    needed = [*columns, *BEHIND_THE_RATES] if columns and set(RATES) & set(columns) else columns
    if not is_dataset(path):
        jobs = job_frame([job_of_run(read_run(path, JOB_TABLES), path)])
    elif not (jobs := read_dataset(path, ["jobs"], needed)["jobs"]).columns:
        jobs = pl.select(source=pl.repeat(None, read_about(path)[0].jobs, dtype=pl.String))
    return jobs if columns is None else with_columns_present(jobs, *columns).select(columns)
