"""Lines of fields, split and checked in bulk. Each row keeps the number of its line."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.text.reading import Reading, line_blocks
from solvemeter.errors import InputError

SEPARATORS = ",\t;|"
MOST_TITLE_LINES = 20
_QUOTED, _END = '"(?:[^"]|"")*"', "\x03"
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
    text, gap, count = pl.col("text"), re.escape(separator), len(names)
    field = f'(?: *{_QUOTED} *|[^"{gap}]*)'
    has_quoting = text.str.contains(f"^{field}(?:{gap}{field})*$")
    lines = lines.filter(text.str.contains(f'[^{gap} "]'))
    places = [str(place) for place in range(count + 2)]

    def read(part: pl.DataFrame, quote: str | None) -> pl.DataFrame:
        # Polars pads a short line, so a mark after the last field shows where the line ended.
        marked = part.select(pl.concat_str("line", text, pl.lit(_END), separator=separator))
        return pl.read_csv(
            marked.to_series().str.join("\n").cast(pl.Binary).item(),
            has_header=False,
            separator=separator,
            quote_char=quote,
            schema={"line": pl.UInt32, **dict.fromkeys(places, pl.String)},
            truncate_ragged_lines=True,
            missing_columns="insert",
            extra_columns="ignore",
            raise_if_empty=False,
        )

    def value(place: int) -> pl.Expr:
        stripped = pl.col(places[place]).str.strip_chars()
        return pl.when(~stripped.is_in(_BLANKS)).then(stripped)

    # On a line whose quotes do not pair up, they are plain text.
    quoted = lines.filter(text.str.contains('"', literal=True)).filter(has_quoting)
    table = read(lines.join(quoted, "line", "anti", maintain_order="left"), None)
    if len(quoted):
        trimmed = quoted.with_columns(text.str.replace_all(f" *({_QUOTED}) *", "$1"))
        table = table.merge_sorted(read(trimmed, '"'), "line")
    ends = [pl.col(place).eq_missing(_END) for place in places]
    counts = (pl.when(end).then(pl.lit(str(place))) for place, end in enumerate(ends))
    found = pl.coalesce(*counts, pl.lit("more"))
    is_whole = ends[count] | (ends[count + 1] & value(count).is_null())
    cause = pl.format(f"expected {count} fields, but found {{}}", found)
    table = reading.without(table, path, ~is_whole, cause)
    return table.select("line", *(value(i).alias(name) for i, name in enumerate(names) if name))


def with_numbers(
    frame: pl.DataFrame, columns: Sequence[str], path: Path, reading: Reading, separator: str = " "
) -> pl.DataFrame:
    """Turn text columns into real numbers. An infinite one becomes null."""
    has_comma = pl.any_horizontal(pl.col(columns).str.contains(",", literal=True)).any()
    is_decimal = separator == ";" and frame.select(has_comma).item()
    for name in columns:
        # Beside decimal commas, a point would mark thousands; such a number is refused.
        text = pl.col(name).str.replace_many({",": ".", ".": ","}) if is_decimal else pl.col(name)
        frame = frame.with_columns(number=text.cast(pl.Float64, strict=False))
        is_bad = pl.col("number").is_null() & pl.col(name).is_not_null()
        cause = pl.format(f"{name} is '{{}}', not a number", name)
        frame = reading.without(frame, path, is_bad, cause)
        frame = frame.with_columns(pl.when(pl.col("number").is_finite()).then("number").alias(name))
    return frame.drop("number", strict=False)


def read_headed(
    path: Path,
    texts: Sequence[str],
    numbers: Sequence[str],
    reading: Reading,
    optional: Collection[str] = (),
) -> Iterator[pl.DataFrame]:
    """The named columns of a table with a header, which titles may precede."""
    names, separator, wanted = list[str](), "", [*texts, *numbers]
    for lines in line_blocks(path):
        if not names:
            names, separator, titles = _find_header(lines["text"], wanted, optional, path)
            lines = lines.slice(titles)
        frame = split_lines(lines, names, separator, path, reading)
        frame = frame.with_columns(
            pl.lit(None, pl.String).alias(n) for n in wanted if n not in names
        )
        yield with_numbers(frame, numbers, path, reading, separator)


def column_names(path: Path, known: str) -> list[str]:
    """As they are written in the header, which is the first line that has the column `known`."""
    lines = next(line_blocks(path), pl.DataFrame(schema={"text": pl.String}))["text"]
    _, separator, count = _find_header(lines, [known], (), path)
    return fields_of(lines[count - 1], separator)


def _find_header(
    lines: pl.Series, wanted: list[str], optional: Collection[str], path: Path
) -> tuple[list[str], str, int]:
    """The names, with blanks for the unwanted; the separator; and the lines up to the header."""
    for count, line in enumerate(lines.head(MOST_TITLE_LINES), 1):
        separator = likeliest_separator(line)
        header = [name.lower() for name in fields_of(line.removesuffix(separator), separator)]
        if set(wanted) & set(header) and len(header) > 2:
            expected = [name for name in wanted if name in header or name not in optional]
            for name in (name for name in expected if header.count(name) != 1):
                problem = "two columns named" if name in header else "no column"
                raise InputError(f"{path} has {problem} {name}")
            return [name if name in wanted else "" for name in header], separator, count
    raise InputError(f"{path} has no header line with the column {wanted[0]}")
