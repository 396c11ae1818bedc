"""The public function `load`, which reads a run or a dataset into data frames."""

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
    """The contents of a result file, as `load` returns them.

    A file holds either one run or a dataset of many jobs. The manual's page on file formats
    (`docs/reference/formats.md`) lists every table and column.

    Attributes
    ----------
    kind : str
        What wrote the file. A campaign or an imported log gives `"dataset"`. A single run is
        `"solve"` (from `solvemeter run`), `"program"` (a `Session`), `"traced"` (`trace`),
        `"command"` (`measure`), `"monitor"` (`monitor`), `"trace"` (`import paraver`) or
        `"counters"` (`import counters`).
    tables : dict of str to polars.DataFrame
        The tables by name, such as `"jobs"`, `"phases"`, `"bursts"` and `"energy"`. An unknown
        value is null. A run's table that has no rows also has no columns. Call `to_pandas()` on a
        table to convert it.
    attributes : dict of str to dict
        A run has `"configuration"` (its options), `"provenance"` (its hosts, CPU and libraries)
        and `"result"` (the values that `--json` prints). A dataset has `"about"`, with its source,
        time zone, job counts and notes.

    Examples
    --------
    >>> from solvemeter import Session, load
    >>> with Session("example.h5", force=True) as session, session.phase("exchange"):
    ...     session.comm.Barrier()
    >>> data = load("example.h5")
    >>> data.kind
    'program'
    >>> list(data.attributes)
    ['configuration', 'provenance', 'result']
    >>> data.tables["jobs"]["status"].to_list()
    ['completed']
    """

    kind: str
    tables: dict[str, pl.DataFrame]
    attributes: dict[str, dict[str, Any]]


def load(path: str | Path, tables: Collection[str] | None = None) -> Data:
    """Read the file of a run or of a dataset into Polars data frames.

    `load` does not start MPI. It needs solvemeter's `analysis` extra, which installs Polars.

    In addition to its stored tables, a run gets a table `"jobs"` with one row, like those of a
    dataset. Its table `"bursts"` gains columns that are derived from the counters and times, such
    as `ipc` (instructions per cycle) and `node_concurrency`.

    Parameters
    ----------
    path : str or Path
        An HDF5 file that a `solvemeter` command or a `Session` wrote.
    tables : collection of str, optional
        The names of the tables to read, such as `["jobs", "phases"]`. By default, all are read.
        A name that the file does not have is ignored. Leave out `"bursts"` to save time and memory
        on a long trace.

    Returns
    -------
    Data
        The file's kind, tables and attributes.

    Raises
    ------
    HarnessError
        If the file is missing or damaged, is not a run or a dataset, or has a format that is too
        new for this version of solvemeter.

    Examples
    --------
    Record a small run, and count its bursts of computation in each phase:

    >>> from solvemeter import Session, load
    >>> with Session("example.h5", force=True) as session, session.phase("exchange"):
    ...     session.comm.Barrier()
    >>> data = load("example.h5")
    >>> data.attributes["result"]["status"]
    'completed'
    >>> counts = data.tables["bursts"].group_by("phase").len()
    >>> "exchange" in counts["phase"]
    True

    Read only one table:

    >>> list(load("example.h5", tables=["phases"]).tables)
    ['phases']
    """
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
