"""Any of our files, as data frames."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
from msgspec.structs import asdict

from solvemeter.analysis.jobs.dataset import frame_of, read_dataset, read_jobs
from solvemeter.analysis.traces.bursts import with_derived_columns
from solvemeter.harness.storage.hdf5 import is_dataset, read_about
from solvemeter.harness.storage.run_file import TABLES, read_run


@dataclass(frozen=True)
class Data:
    """`kind` is "dataset", or a run's: solve, program, traced, command, monitor, trace or counters.

    `tables` are Polars frames, where what is missing is null. `attributes` has a run's
    configuration, provenance and result, or a dataset's `about`. See docs/formats.md.
    """

    kind: str
    tables: dict[str, pl.DataFrame]
    attributes: dict[str, dict[str, Any]]


def load(path: str | Path, tables: Collection[str] | None = None) -> Data:
    """Read a run or a dataset: every table, or those named. Raises `HarnessError`."""
    path = Path(path)
    if is_dataset(path):
        about = read_about(path)[0]
        attributes = {"about": asdict(about) | {"notes": list(about.notes)}}
        return Data("dataset", read_dataset(path, tables), attributes)
    wanted = [*TABLES, "jobs"] if tables is None else tables
    run = read_run(path, [*wanted, "ranks"])
    frames = {name: frame_of(table) for name, table in run.tables.items()}
    if "bursts" in frames:
        frames["bursts"] = with_derived_columns(frames["bursts"], frames["ranks"])
    if "jobs" in wanted:
        frames["jobs"] = read_jobs([path])
    return Data(run.kind, {n: frame for n, frame in frames.items() if n in wanted}, run.attributes)
