"""How a log is to be read, and what becomes of the lines that cannot be."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import SupportsInt

import polars as pl

from solvemeter.errors import InputError
from solvemeter.harness.records.result import InputAccount
from solvemeter.text import text_blocks

_BLOCK_BYTES = 2**24
_NAMED_JOBS = 5


@dataclass
class Reading:
    """How to read, and what came up. `date_order` settles 03/04/2024: "dmy" or "mdy".

    `merged` and `dropped` count, by the reason, the records that did not become a row of their own.
    """

    time_zone: str = "UTC"
    date_order: str | None = None
    skip_malformed: bool = False
    notes: list[str] = field(default_factory=list)
    skipped_lines: int = 0
    first_skipped: str = ""
    merged: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    _doubts: dict[str, dict[str, None]] = field(default_factory=dict)

    def reject(self, path: Path, line: int, cause: str, count: int = 1) -> None:
        message = f"{path}, line {line}: {cause}"
        if not self.skip_malformed:
            raise InputError(f"{message}; --skip-malformed passes over such lines")
        self.skipped_lines += count
        self.first_skipped = self.first_skipped or message

    def without(
        self, frame: pl.DataFrame, path: Path, is_bad: pl.Expr | pl.Series, cause: pl.Expr
    ) -> pl.DataFrame:
        """Reject some rows of a frame that has the column `line`."""
        bad = frame.select(bad=is_bad).to_series().fill_null(False)
        if not bad.any():
            return frame
        line, why = frame.filter(bad).head(1).select("line", cause.alias("cause")).row(0)
        self.reject(path, line, why[:200], int(bad.sum()))
        return frame.filter(~bad)

    def doubt(self, what: str, job_ids: Iterable[str]) -> None:
        """Have one note count these jobs, or other things with names, and name the first few."""
        for job_id in job_ids:
            self._doubts.setdefault(what, {})[job_id] = None

    def conclude(self, kept: int) -> InputAccount:
        """Add the last notes, and say what became of the input."""
        for what, ids in self._doubts.items():
            more = ", ..." if len(ids) > _NAMED_JOBS else ""
            self.notes.append(f"{what}: {len(ids):,} ({', '.join(islice(ids, _NAMED_JOBS))}{more})")
        if self.skipped_lines:
            first = self.first_skipped
            self.notes.append(f"malformed lines, skipped: {self.skipped_lines:,} (such as {first})")
        merged, dropped = +self.merged, self.dropped + Counter({"malformed": self.skipped_lines})
        return InputAccount(kept + merged.total() + dropped.total(), kept, {**merged}, {**dropped})

    def count(self, count: SupportsInt, what: str) -> None:
        if count:
            self.notes.append(f"{what}: {int(count):,}")


def line_blocks(path: Path) -> Iterator[pl.DataFrame]:
    """The lines that are not blank, many at a time, in the columns `line` and `text`."""
    blocks, first_number = text_blocks(path, _BLOCK_BYTES), 1
    split = (pl.Series([block.removesuffix("\n")]).str.split("\n")[0] for block in blocks)
    # The next block is unpacked while the caller works on this one.
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, split, None)
        while (lines := coming.result()) is not None:
            coming = reader.submit(next, split, None)
            numbered = lines.to_frame("text").with_row_index("line", first_number)
            yield numbered.filter(pl.col("text").str.contains(r"\S"))
            first_number += len(lines)


def require_jobs(frames: Sequence[pl.DataFrame], paths: Sequence[Path], what: str) -> pl.DataFrame:
    if not sum(map(len, frames)):
        raise InputError(f"{paths[0]}{' and the rest' if paths[1:] else ''}: found no {what}")
    return pl.concat(frames, how="diagonal_relaxed")
