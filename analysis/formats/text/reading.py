"""Reading text as people really save it, and dealing with lines that cannot be read."""

import gzip
import io
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, SupportsInt

import polars as pl

from solvemeter.analysis.errors import DataError

_BLOCK_CHARACTERS = 2**24
LONGEST_LINE = 2**24


@dataclass
class Reading:
    """How to read, and what came up. `date_order` settles 03/04/2024: "dmy" or "mdy"."""

    time_zone: str = "UTC"
    date_order: str | None = None
    skip_malformed: bool = False
    notes: list[str] = field(default_factory=list)
    skipped_lines: int = 0
    first_skipped: str = ""

    def reject(self, path: Path, line: int, cause: str, count: int = 1) -> None:
        message = f"{path}, line {line}: {cause}"
        if not self.skip_malformed:
            raise DataError(f"{message}; --skip-malformed passes over such lines")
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

    def count_skipped(self) -> None:
        if self.skipped_lines:
            first = self.first_skipped
            self.notes.append(f"malformed lines, skipped: {self.skipped_lines:,} (such as {first})")

    def count(self, count: SupportsInt, what: str) -> None:
        if count:
            self.notes.append(f"{what}: {int(count):,}")


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Plain or gzipped, with any line ending, in UTF-8 or with the mark of UTF-16."""
    try:
        with path.open("rb") as raw:
            stream = (
                io.BufferedReader(gzip.GzipFile(fileobj=raw))
                if raw.peek(2)[:2] == b"\x1f\x8b"
                else raw
            )
            start = stream.peek(512)[:512]
            is_utf16 = start[:2] in (b"\xff\xfe", b"\xfe\xff")
            if b"\0" in start and not is_utf16:
                raise DataError(f"{path} is not text, plain or gzipped")
            yield io.TextIOWrapper(
                stream, "utf-16" if is_utf16 else "utf-8-sig", "backslashreplace"
            )
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is truncated or damaged ({error})") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as text:
        for number, line in enumerate(iter(lambda: _read_line(text, path), ""), 1):
            yield number, line.rstrip("\n")


def line_blocks(path: Path) -> Iterator[pl.DataFrame]:
    """The lines that are not blank, many at a time, in the columns `line` and `text`."""

    def read_block() -> pl.Series | None:
        block = text.read(_BLOCK_CHARACTERS) + _read_line(text, path)
        return pl.Series([block.removesuffix("\n")]).str.split("\n")[0] if block else None

    first_number = 1
    # The next block is unpacked while the caller works on this one.
    with open_text(path) as text, ThreadPoolExecutor(1) as reader:
        coming = reader.submit(read_block)
        while (lines := coming.result()) is not None:
            coming = reader.submit(read_block)
            numbered = lines.to_frame("text").with_row_index("line", first_number)
            yield numbered.filter(pl.col("text").str.contains(r"\S"))
            first_number += len(lines)


def _read_line(text: IO[str], path: Path) -> str:
    line = text.readline(LONGEST_LINE)
    if len(line) == LONGEST_LINE:
        raise DataError(f"{path} has a line of more than {LONGEST_LINE:,} characters")
    return line
