"""Export of the tables of a run or a dataset as CSV or Parquet."""

from pathlib import Path

import polars as pl

from solvemeter.analysis.loading import load
from solvemeter.errors import InputError
from solvemeter.harness.storage.hdf5 import is_dataset
from solvemeter.harness.storage.output import (
    creating,
    make_folder,
    require_not_input,
    through_memory,
)
from solvemeter.harness.storage.run_file import read_run


def as_safe_csv(frame: pl.DataFrame) -> pl.DataFrame:
    """Return the frame with an apostrophe before text that a spreadsheet would run as a formula."""
    return frame.with_columns(pl.col(pl.String).str.replace(r"^[=+\-@\t\r]", "'$0"))


def export_tables(
    source: Path, output: Path, suffix: str, table: str | None, force: bool
) -> list[Path]:
    """Export the tables of `source` as CSV or Parquet, and return the files written.

    `suffix` is ".csv" or ".parquet". If `output` has that suffix, one table is written to it:
    `table`, or by default the bursts if there are any and otherwise the jobs. With `table`, any
    `output` that is not an existing directory is also the file itself. In all other cases `output`
    is a directory that gets a file for each table, or only for `table`.

    `force` allows existing files to be replaced. Raises `InputError` if there is nothing to export.
    """
    is_one_file = output.suffix.lower() == suffix or (table is not None and not output.is_dir())
    if is_one_file and table is None:
        has_bursts = not is_dataset(source) and getattr(read_run(source).result, "bursts", None)
        table = "bursts" if has_bursts else "jobs"
    tables = load(source, None if table is None else [table]).tables
    frames = {name: frame for name, frame in tables.items() if frame.columns}
    if not frames:
        raise InputError(
            f"{source} has no rows in {table!r}; export to a directory to see all tables"
        )
    if not is_one_file:
        make_folder(output)

    paths = {name: output if is_one_file else output / f"{name}{suffix}" for name in frames}
    for path in paths.values():
        require_not_input(path, [source])
    with creating([*paths.values()], force) as temporaries:
        for frame, temporary in zip(frames.values(), temporaries, strict=True):
            if suffix == ".csv":
                as_safe_csv(frame).write_csv(temporary)
            else:
                with through_memory(temporary) as file:
                    frame.write_parquet(file)
    return list(paths.values())
