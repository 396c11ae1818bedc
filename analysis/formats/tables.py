"""A file's tables as CSV or Parquet."""

import re
from collections.abc import Sequence
from pathlib import Path

import polars as pl
from tabulate import tabulate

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

#: What tabulate leaves unescaped. After a row's end, a bracket or a star would be its argument.
_LATEX_SIGNS = {"×": r"$\times$", "·": r"$\cdot$", "₂": "$_2$", "|": r"\textbar{}"}
_LATEX_SIGNS |= {"[": "{[}", "*": "{*}"}


def as_safe_csv(frame: pl.DataFrame) -> pl.DataFrame:
    """An apostrophe goes before text that a spreadsheet would take for a formula."""
    return frame.with_columns(pl.col(pl.String).str.replace(r"^[=+\-@\t\r]", "'$0"))


def as_markup(
    headings: Sequence[str], rows: Sequence[Sequence[str]], caption: str, form: str
) -> str:
    """A table in "markdown" or "latex", to paste into a paper. Its text stays text."""
    if form == "latex":
        table = tabulate(rows, headings, "latex_booktabs", disable_numparse=True)
        table = table.translate(str.maketrans(_LATEX_SIGNS))
        return f"% {' '.join(caption.split())}\n{table}"

    def escaped(texts: Sequence[str]) -> list[str]:
        return [re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text) for text in texts]

    table = tabulate(map(escaped, rows), escaped(headings), "pipe", disable_numparse=True)
    return f"{table}\n\n{escaped([caption])[0]}"


def export_tables(
    source: Path, output: Path, suffix: str, table: str | None, force: bool
) -> list[Path]:
    """Write one table to a file with the suffix, or every table to a folder. Return the files."""
    is_one_file = output.suffix.lower() == suffix or (table is not None and not output.is_dir())
    if is_one_file and table is None:
        has_bursts = not is_dataset(source) and getattr(read_run(source).result, "bursts", None)
        table = "bursts" if has_bursts else "jobs"
    tables = load(source, None if table is None else [table]).tables
    frames = {name: frame for name, frame in tables.items() if frame.columns}
    if not frames:
        raise InputError(f"{source} has no rows in {table!r}; export to a folder to see all tables")
    if not is_one_file:
        make_folder(output)

    paths = {name: output if is_one_file else output / f"{name}{suffix}" for name in frames}
    for path in paths.values():
        require_not_input(path, [source])
    with creating([*paths.values()], force) as drafts:
        for frame, draft in zip(frames.values(), drafts, strict=True):
            if suffix == ".csv":
                as_safe_csv(frame).write_csv(draft)
            else:
                with through_memory(draft) as file:
                    frame.write_parquet(file)
    return list(paths.values())
