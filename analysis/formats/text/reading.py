"""The options and running tallies of an import, and the reading of text files in blocks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import SupportsInt

import polars as pl

from solvemeter.errors import InputError
from solvemeter.harness.records.result import ImportCounts
from solvemeter.text import text_blocks

_BLOCK_BYTES = 2**24
_NAMES_PER_NOTE = 5


@dataclass
class ImportContext:
    """The options of one import, and the notes and record counts that the import collects.

    `time_zone` applies to local times in the input. `date_order` is "dmy" or "mdy", and says how to
    read a date such as 03/04/2024. If it is None, the dates in the input may settle it.

    `merged` and `dropped` count the records that did not become a row of their own, by reason. The
    reasons and the `notes` are stored in the output and shown to the user.
    """

    time_zone: str = "UTC"
    date_order: str | None = None
    skip_malformed: bool = False
    notes: list[str] = field(default_factory=list)
    skipped_lines: int = 0
    first_skipped: str = ""
    merged: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    _names_by_note: dict[str, dict[str, None]] = field(default_factory=dict)

    def reject_line(self, path: Path, line: int, cause: str, count: int = 1) -> None:
        """Raise `InputError` for a malformed line, or count the line if `skip_malformed` is set.

        `count` is the number of malformed lines, of which `line` is the first.
        """
        message = f"{path}, line {line}: {cause}"
        if not self.skip_malformed:
            raise InputError(f"{message}; --skip-malformed skips such lines")
        self.skipped_lines += count
        self.first_skipped = self.first_skipped or message

    def reject_rows(
        self, frame: pl.DataFrame, path: Path, is_bad: pl.Expr | pl.Series, cause: pl.Expr
    ) -> pl.DataFrame:
        """Return the frame without the rows where `is_bad` is true, treating them as malformed.

        Raises `InputError` for the first such row, unless `skip_malformed` is set. `cause` gives
        the reason, and the frame's column `line` gives the line number.
        """
        bad = frame.select(bad=is_bad).to_series().fill_null(False)
        if not bad.any():
            return frame
        line, why = frame.filter(bad).head(1).select("line", cause.alias("cause")).row(0)
        self.reject_line(path, line, why[:200], int(bad.sum()))
        return frame.filter(~bad)

    def note_names(self, what: str, names: Iterable[str]) -> None:
        """Collect job ids or other names for the note `what`, which is written by `finish`.

        The note gives the number of distinct names and lists the first few.
        """
        for name in names:
            self._names_by_note.setdefault(what, {})[name] = None

    def finish(self, kept: int) -> ImportCounts:
        """Add the final notes, and return how many records were read, kept, merged and dropped.

        `kept` is the number of rows that the import wrote.
        """
        for what, names in self._names_by_note.items():
            more = ", ..." if len(names) > _NAMES_PER_NOTE else ""
            listed = ", ".join(islice(names, _NAMES_PER_NOTE))
            self.notes.append(f"{what}: {len(names):,} ({listed}{more})")
        if self.skipped_lines:
            first = self.first_skipped
            self.notes.append(f"malformed lines, skipped: {self.skipped_lines:,} (such as {first})")
        merged, dropped = +self.merged, self.dropped + Counter({"malformed": self.skipped_lines})
        return ImportCounts(kept + merged.total() + dropped.total(), kept, {**merged}, {**dropped})

    def note_count(self, count: SupportsInt, what: str) -> None:
        """Add the note "`what`: `count`", unless the count is 0."""
        if count:
            self.notes.append(f"{what}: {int(count):,}")


def line_blocks(path: Path) -> Iterator[pl.DataFrame]:
    """Yield a text file's non-blank lines in large frames, with the columns `line` and `text`.

    `line` is the line number, counted from 1.
    """
    blocks, first_number = text_blocks(path, _BLOCK_BYTES), 1
    split = (pl.Series([block.removesuffix("\n")]).str.split("\n")[0] for block in blocks)
    # The next block is read and decompressed while the caller works on this one.
    with ThreadPoolExecutor(1) as reader:
        next_block = reader.submit(next, split, None)
        while (lines := next_block.result()) is not None:
            next_block = reader.submit(next, split, None)
            numbered = lines.to_frame("text").with_row_index("line", first_number)
            yield numbered.filter(pl.col("text").str.contains(r"\S"))
            first_number += len(lines)


def concat_nonempty(
    frames: Sequence[pl.DataFrame], paths: Sequence[Path], what: str
) -> pl.DataFrame:
    """Concatenate the frames that were read from `paths`, or raise `InputError` if all are empty.

    `what` names the expected content for the error message. The frames may differ in their columns.
    """
    if not sum(map(len, frames)):
        others = " and the other files" if paths[1:] else ""
        raise InputError(f"{paths[0]}{others}: found no {what}")
    return pl.concat(frames, how="diagonal_relaxed")
