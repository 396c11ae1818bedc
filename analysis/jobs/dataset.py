"""Reading and writing datasets, the HDF5 files that hold many jobs.

The readers of jobs, nodes and phases also accept the files of single runs. A null in a data frame
is stored as NaN or as empty text.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import polars as pl
from msgspec.structs import asdict

from solvemeter.analysis.jobs.from_run import (
    JOB_TABLES,
    NODE_TABLES,
    job_of_run,
    node_frame,
    nodes_of_run,
)
from solvemeter.analysis.jobs.schema import (
    RATE_INPUTS,
    job_frame,
    with_columns_present,
    with_corrected_rates,
)
from solvemeter.flops import RATES
from solvemeter.harness.records.result import DatasetInfo, ImportCounts
from solvemeter.harness.storage import hdf5
from solvemeter.harness.storage.hdf5 import (
    DATASET_FORMAT,
    NewFile,
    Table,
    is_dataset,
    label_units,
    open_file,
    read_about,
    read_column,
)
from solvemeter.harness.storage.run_file import read_run

_TYPES = {"text": pl.String, "count": pl.Int64, "real": pl.Float64, "flag": pl.Boolean}
_SLICE_ROWS, _CHUNK_ROWS = 500_000, 20_000
# Up to this length, text is stored at a fixed width, which is many times quicker.
_LONGEST_FIXED_BYTES = 64


@dataclass
class Dataset:
    """The contents of a dataset that is to be written.

    `tables` must include "jobs". `time_zone` is that of the site where the jobs ran.
    """

    source: str
    time_zone: str
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@contextmanager
def creating_dataset(path: Path, dataset: Dataset) -> Iterator[hdf5.NewFile]:
    """Create a dataset's file, yield it, and write `dataset` into it when the block ends.

    The block may stream long tables directly into the file, and may continue to fill `dataset`.
    """
    with hdf5.create_file(path, DATASET_FORMAT) as file:
        yield file
        for name, frame in dataset.tables.items():
            _write_frame(file, name, frame)
        jobs = dataset.tables["jobs"]
        statuses = dict(jobs["status"].value_counts().sort("count", descending=True).rows())
        about = DatasetInfo(
            dataset.source, dataset.time_zone, len(jobs), statuses, tuple(dataset.notes)
        )
        hdf5.write_attributes(file, "about", asdict(about))


def save_dataset(path: Path, dataset: Dataset, account: ImportCounts | None = None) -> None:
    """Write a dataset to a file, with an import's counts of kept and dropped records if given."""
    with creating_dataset(path, dataset) as file:
        if account:
            hdf5.write_account(file, account)


def read_dataset(
    path: Path, tables: Collection[str] | None, columns: Collection[str] | None = None
) -> dict[str, pl.DataFrame]:
    """Read the named columns of the named tables of a dataset. None selects all of them.

    Names that the file lacks are ignored. Stored Gflop/s rates that counted only the first of
    several right-hand sides are corrected.
    """
    with open_file(path, DATASET_FORMAT) as file:
        names = (name for name in file if name != "about" and (tables is None or name in tables))
        frames = {name: _read_frame(file[name], columns) for name in names}
    if "jobs" in frames:
        frames["jobs"] = with_corrected_rates(frames["jobs"])
    return frames


def read_jobs(paths: Sequence[Path], columns: Collection[str] | None = None) -> pl.DataFrame:
    """Read the jobs of datasets and single runs into one table, in the order of `paths`.

    If `columns` is given, the table has exactly those, with nulls where a file lacks one.
    """
    frames, rows = [], 0
    for path in paths:
        jobs = _jobs_of(path, columns)
        if "preceding_row" in jobs.columns:
            jobs = jobs.with_columns(pl.col("preceding_row") + rows)
        frames.append(jobs)
        rows += len(jobs)
    return pl.concat(frames, how="diagonal_relaxed")


def read_nodes(paths: Sequence[Path]) -> pl.DataFrame:
    """Read the ranks, CPU time and energy of each node of each job, where the files record them.

    The column `job` is a row number of the table that `read_jobs` returns for the same paths.
    """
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

    Each time that a job entered a phase has a row, with `start_seconds` and `end_seconds` on that
    job's own clock. `job` is a row number of the table that `read_jobs` gives for the same paths.
    """
    times = {"start_seconds": pl.Float64, "end_seconds": pl.Float64}
    return _read_by_job(paths, "phases", {"phase": pl.String, **times})


def read_flips(paths: Sequence[Path]) -> pl.DataFrame:
    """Return the `outcome` and the cost of each bit that was flipped in a `job`.

    `job` is as in `read_phases`.
    """
    costs = {"cost_seconds": pl.Float64, "cost_joules": pl.Float64}
    flips = _read_by_job(paths, "flips", {"injected": pl.Boolean, "outcome": pl.String, **costs})
    return flips.filter("injected")


def _read_by_job(paths: Sequence[Path], table: str, schema: dict[str, Any]) -> pl.DataFrame:
    """Read some columns of a table of runs and datasets, with the number of each row's `job`."""
    frames, jobs_before = [pl.DataFrame(schema={"job": pl.Int64, **schema})], 0
    for path in paths:
        if is_dataset(path):
            rows = read_dataset(path, [table]).get(table, pl.DataFrame())
            job, job_count = pl.col("job").cast(pl.Int64), read_about(path)[0].jobs
        else:
            rows = frame_of(read_run(path, [table]).tables[table])
            job, job_count = pl.lit(0, pl.Int64), 1
        if len(rows):
            columns = (pl.col(name).cast(dtype) for name, dtype in schema.items())
            frames.append(rows.select((job + jobs_before).alias("job"), *columns))
        jobs_before += job_count
    return pl.concat(frames)


def read_phase_times(paths: Sequence[Path]) -> pl.DataFrame:
    """Return the `seconds` that each `job` spent in each `phase`, where its phases are known.

    A phase's intervals are summed, over all repetitions. `job` is as in `read_phases`.
    """
    seconds = (pl.col("end_seconds") - pl.col("start_seconds")).sum()
    return read_phases(paths).group_by("job", "phase", maintain_order=True).agg(seconds=seconds)


def job_columns(path: Path) -> list[str]:
    """Return the names of the job table's columns that have at least one value in a file."""
    if not is_dataset(path):
        return [column.name for column in read_jobs([path]) if column.count()]
    with open_file(path, DATASET_FORMAT) as file:
        return list(file["jobs"])


def frame_of(table: Table) -> pl.DataFrame:
    """Convert a table of a run's file to a data frame, in which NaN and empty text become null."""
    return pl.DataFrame({column: series_of(values) for column, values in table.items()})


def series_of(values: np.ndarray) -> pl.Series:
    """Convert a stored column to a Polars series, in which NaN and empty text become null."""
    if values.dtype == object:
        return pl.Series(values.tolist(), dtype=pl.String).replace("", None)
    return pl.Series(values, nan_to_null=True)


def _jobs_of(path: Path, columns: Collection[str] | None) -> pl.DataFrame:
    needed = [*columns, *RATE_INPUTS] if columns and set(RATES) & set(columns) else columns
    if not is_dataset(path):
        jobs = job_frame([job_of_run(read_run(path, JOB_TABLES), path)])
    elif not (jobs := read_dataset(path, ["jobs"], needed)["jobs"]).columns:
        jobs = pl.select(source=pl.repeat(None, read_about(path)[0].jobs, dtype=pl.String))
    return jobs if columns is None else with_columns_present(jobs, *columns).select(columns)


def _read_frame(group: h5py.Group, columns: Collection[str] | None = None) -> pl.DataFrame:
    """Read an HDF5 group as a data frame, with all its columns or only those named.

    Names that the group lacks are ignored.
    """
    names = (name for name in group if columns is None or name in columns)
    return pl.DataFrame({name: _read_series(group[name]) for name in names})


def _read_series(dataset: h5py.Dataset) -> pl.Series:
    if dataset.dtype.kind == "S":
        starts = range(0, len(dataset), _SLICE_ROWS)
        parts = (pl.Series(dataset[i : i + _SLICE_ROWS].tolist(), dtype=pl.Binary) for i in starts)
        return pl.concat([part.cast(pl.String).replace("", None) for part in parts])
    series = series_of(read_column(dataset.id))
    return series.cast(_TYPES[dataset.attrs["kind"]]) if "kind" in dataset.attrs else series


def _write_frame(parent: NewFile, name: str, frame: pl.DataFrame) -> None:
    """Write a data frame as an HDF5 group of columns, leaving out those that are entirely null."""
    group = parent.create_group(name, track_order=True)
    for column in frame.iter_columns():
        if column.null_count() == len(column):
            continue
        kind = _kind_of(column.dtype)
        dtype = _stored_type(column, kind)
        checked = {"chunks": (min(len(column), _CHUNK_ROWS),), "fletcher32": True}
        dataset = group.create_dataset(
            column.name, (len(column),), dtype, **({} if dtype.kind == "O" else checked)
        )
        dataset.attrs["kind"] = kind
        label_units(dataset, column.name)
        for start in range(0, len(column), _SLICE_ROWS):
            part = column.slice(start, _SLICE_ROWS)
            is_text = kind == "text"
            values = _encoded(part, dataset.dtype) if is_text else part.cast(float).to_numpy()
            dataset[start : start + len(part)] = values.astype(dataset.dtype)
            parent.sink.raise_if_failed()


def _encoded(column: pl.Series, dtype: np.dtype[np.generic]) -> np.ndarray:
    """Encode a text column as an array of bytes for HDF5, with empty text for null."""
    if _is_categorical(column):  # Encode each distinct value only once.
        names = column.drop_nulls().unique()
        encoded = _encoded(names.cast(pl.String).extend_constant(None, 1), dtype).astype(dtype)
        codes = names.to_physical().to_numpy()
        places = np.full(int(codes.max(initial=0)) + 2, len(names))
        places[codes] = np.arange(len(names))
        return encoded[places[column.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()]]
    text = column.cast(pl.String).fill_null("").str.replace_all("\0", "", literal=True)
    if dtype.kind == "S":
        packed = text.str.pad_end(dtype.itemsize, "\0").str.join().cast(pl.Binary).item()
        if len(packed) == len(text) * dtype.itemsize:
            return np.frombuffer(packed, dtype)  # ASCII needs no Python object for each row.
    return text.cast(pl.Binary).to_numpy()


def _is_categorical(column: pl.Series) -> bool:
    return isinstance(column.dtype, pl.Categorical | pl.Enum)


def _kind_of(dtype: pl.DataType) -> str:
    if dtype == pl.Boolean:
        return "flag"
    return "count" if dtype.is_integer() else "real" if dtype.is_float() else "text"


def _stored_type(column: pl.Series, kind: str) -> np.dtype[np.generic]:
    """Choose a column's type on disk. Counts and flags with nulls are stored as floats, for NaN.

    `kind` is "text", "real", "count" or "flag", as `_kind_of` gives it.
    """
    if kind == "text":
        names = column.unique() if _is_categorical(column) else column
        longest = names.cast(pl.String).str.len_bytes().clip(1).to_frame().max().item()
        return h5py.string_dtype(length=longest if longest <= _LONGEST_FIXED_BYTES else None)
    if kind == "real" or column.has_nulls():
        return np.dtype(np.float64)
    is_wide = kind == "count" and column.abs().gt(2**31 - 1).any()
    return np.dtype(np.int8 if kind == "flag" else np.int64 if is_wide else np.int32)
