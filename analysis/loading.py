"""Any of our files, as data frames."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from solvemeter.analysis.bursts import with_derived_columns
from solvemeter.analysis.jobs.frames import read_frame
from solvemeter.analysis.jobs.from_run import job_of_run
from solvemeter.analysis.jobs.schema import job_frame
from solvemeter.analysis.run_file import read_run
from solvemeter.harness.storage.hdf5 import DATASET_FORMAT, RUN_FORMAT, open_file, read_attributes

_ATTRIBUTE_GROUPS = ("configuration", "provenance", "result", "about")


@dataclass(frozen=True)
class Data:
    """`kind` is "dataset", or a run's: solve, program, command, monitor or trace.

    `tables` are Polars frames, where what is missing is null. `attributes` has a run's
    configuration, provenance and result, or a dataset's `about`. See docs/formats.md.
    """

    kind: str
    tables: dict[str, pl.DataFrame]
    attributes: dict[str, dict[str, Any]]


def load(path: str | Path, tables: Collection[str] | None = None) -> Data:
    """Read a run or a dataset: every table, or those named. Raises `HarnessError`."""
    path = Path(path)
    with open_file(path, RUN_FORMAT, DATASET_FORMAT) as file:
        kind = file.attrs.get("kind", "dataset")
        attributes = {
            name: read_attributes(file[name]) for name in _ATTRIBUTE_GROUPS if name in file
        }
        names = [name for name in file if name not in attributes]
        frames = {
            name: read_frame(file[name]) for name in names if tables is None or name in tables
        }
        if "bursts" in frames:
            frames["bursts"] = with_derived_columns(frames["bursts"], read_frame(file["ranks"]))
    if kind != "dataset" and (tables is None or "jobs" in tables):
        frames["jobs"] = job_frame([job_of_run(read_run(path, ["ranks"]), path)])
    return Data(kind, frames, attributes)
