"""Lines of fields, split and checked in bulk. Each row keeps the number of its line."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.errors import DataError
from solvemeter.analysis.formats.text.reading import Reading, line_blocks

SEPARATORS = ",\t;|"
MOST_TITLE_LINES = 20
_BLANKS = ["", "-", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None"]


def likeliest_separator(line: str) -> str:
    unquoted = re.sub('"[^"]*"', "", line)
    # Commas may be decimal points, so the others win a close count.
    return max(SEPARATORS, key=lambda each: unquoted.count(each) * (1 if each == "," else 2))


def fields_of(line: str, separator: str) -> list[str]:
    return [field.strip() for field in next(csv.reader([line[:100_000]], delimiter=separator), [])]


def split_lines(
    lines: pl.DataFrame, names: Sequence[str], separator: str, path: Path, reading: Reading
) -> pl.DataFrame:
    """One text column for each name that is not empty. Blank fields are null."""
    text, gap = pl.col("text"), re.escape(separator)
    has_quotes = lines["text"].str.contains('"', literal=True).any()
    parts = text.str.split(separator)
    if has_quotes:
        parts = (text + separator).str.extract_all(f' *"(?:[^"]|"")*" *{gap}|[^{gap}]*{gap}')

    def field(index: int) -> pl.Expr:
        value = pl.col("parts").list.get(index, null_on_oob=True)
        if has_quotes:
            value = value.str.head(-1).str.strip_chars().str.replace('^"(.*)"$', "$1")
            value = value.str.replace_all('""', '"', literal=True)
        value = value.str.strip_chars()
        return pl.when(~value.is_in(_BLANKS)).then(value)

    count = pl.col("parts").list.len()
    lines = lines.filter(text.str.contains(f'[^{gap} "]')).select("line", parts=parts)
    ends_in_separator = (count == len(names) + 1) & field(len(names)).is_null()
    cause = pl.format(f"expected {len(names)} fields, but found {{}}", count)
    lines = reading.without(lines, path, (count != len(names)) & ~ends_in_separator, cause)
    return lines.select("line", *(field(i).alias(name) for i, name in enumerate(names) if name))


def with_numbers(
    frame: pl.DataFrame,
    columns: Sequence[str],
    path: Path,
    reading: Reading,
    decimal_comma: bool = False,
) -> pl.DataFrame:
    """Turn text columns into real numbers. An infinite one becomes null."""
    has_comma = pl.any_horizontal(pl.col(columns).str.contains(",", literal=True)).any()
    decimal_comma = decimal_comma and frame.select(has_comma).item()
    for name in columns:
        # Beside decimal commas, a point would mark thousands; such a number is refused.
        text = (
            pl.col(name).str.replace_many({",": ".", ".": ","}) if decimal_comma else pl.col(name)
        )
        frame = frame.with_columns(number=text.cast(pl.Float64, strict=False))
        is_bad = pl.col("number").is_null() & pl.col(name).is_not_null()
        frame = reading.without(
            frame, path, is_bad, pl.format(f"{name} is '{{}}', not a number", name)
        )
        frame = frame.with_columns(pl.when(pl.col("number").is_finite()).then("number").alias(name))
    return frame.drop("number", strict=False)


def read_headed(
    path: Path, texts: Sequence[str], numbers: Sequence[str], reading: Reading
) -> Iterator[pl.DataFrame]:
    """The named columns of a table with a header, which titles may precede."""
    wanted, names, separator = {*texts, *numbers}, None, ""
    for lines in line_blocks(path):
        if names is None:
            for index, line in enumerate(lines["text"].head(MOST_TITLE_LINES)):
                separator = likeliest_separator(line)
                header = [name.lower() for name in fields_of(line, separator)]
                if wanted & set(header) and len(header) > 2:
                    if absent := wanted - set(header):
                        raise DataError(f"{path} has no column {min(absent)}")
                    if twice := [name for name in wanted if header.count(name) > 1]:
                        raise DataError(f"{path} has two columns named {twice[0]}")
                    names = [
                        name if name in wanted else ""
                        for name in header[: len(header) - (not header[-1])]
                    ]
                    lines = lines.slice(index + 1)
                    break
        if names is None:
            break
        frame = split_lines(lines, names, separator, path, reading)
        yield with_numbers(frame, numbers, path, reading, decimal_comma=separator == ";")
    if names is None:
        raise DataError(f"{path} has no header line with the column {texts[0]}")
