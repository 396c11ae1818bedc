"""The file of many jobs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import polars as pl

from solvemeter.analysis.jobs.frames import read_frame, write_frame
from solvemeter.analysis.jobs.schema import with_columns_present
from solvemeter.analysis.loading import load
from solvemeter.harness.storage.hdf5 import (
    DATASET_FORMAT,
    create_file,
    is_dataset,
    open_file,
    write_attributes,
)


@dataclass
class Dataset:
    """`tables` always has "jobs". `time_zone` is that of the site where they ran."""

    source: str
    time_zone: str
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@contextmanager
def creating_dataset(path: Path, dataset: Dataset) -> Iterator[h5py.File]:
    """The block may stream long tables into the file, and goes on filling `dataset`."""
    with create_file(path, DATASET_FORMAT) as file:
        yield file
        for name, frame in dataset.tables.items():
            write_frame(file, name, frame)
        jobs = dataset.tables["jobs"]
        about = {"source": dataset.source, "time_zone": dataset.time_zone, "jobs": len(jobs)}
        statuses = dict(jobs["status"].value_counts().sort("count", descending=True).rows())
        write_attributes(file, "about", about | {"statuses": statuses, "notes": dataset.notes})


def save_dataset(path: Path, dataset: Dataset) -> None:
    with creating_dataset(path, dataset):
        pass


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


def job_columns(path: Path) -> list[str]:
    """Those that have any value."""
    if not is_dataset(path):
        return [column.name for column in read_jobs([path]) if column.count()]
    with open_file(path, DATASET_FORMAT) as file:
        return list(file["jobs"])


def _jobs_of(path: Path, columns: Collection[str] | None) -> pl.DataFrame:
    if not is_dataset(path):
        jobs = load(path, ["jobs"]).tables["jobs"]
    else:
        with open_file(path, DATASET_FORMAT) as file:
            jobs = read_frame(file["jobs"], columns)
            if not jobs.columns:
                jobs = pl.select(
                    source=pl.repeat(None, int(file["about"].attrs["jobs"]), dtype=pl.String)
                )
    return jobs if columns is None else with_columns_present(jobs, *columns).select(columns)
