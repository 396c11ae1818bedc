"""Lines of fields, split and checked in bulk. Each row keeps the number of its line."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.text.reading import Reading, line_blocks
from solvemeter.errors import InputError

SEPARATORS = ",\t;|"
MOST_TITLE_LINES = 20
_QUOTED, _END = '"(?:[^"]|"")*"', "\x03"
_BLANKS = ["", "-", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None"]
#: In a column of numbers these also mean that the value is unknown, in any case.
_NO_NUMBER = r"(?i)^(<?not (counted|supported|available)>?|#?n[./]?a\.?|<na>|null|none|-+)$"
_COMMENT_MARK = re.compile(r"^ *[#%]+ *")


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
        is_bad = ~pl.when(pl.col("number").is_null()).then(name).str.contains(_NO_NUMBER)
        cause = pl.format(f"{name} is '{{}}', not a number", name)
        frame = reading.without(frame, path, is_bad, cause)
        frame = frame.with_columns(pl.when(pl.col("number").is_finite()).then("number").alias(name))
    return frame.drop("number", strict=False)


@dataclass(frozen=True)
class _Header:
    """A table's header line, and the number of titles above it."""

    line: str
    titles: int
    separator: str
    names: list[str]
    is_spaced: bool

    @classmethod
    def of(cls, line: str, titles: int) -> "_Header":
        text = _COMMENT_MARK.sub("", line)  # numpy.savetxt writes its header as a comment.
        if is_spaced := not set(SEPARATORS) & set(text):
            text = "\t".join(text.split())
        separator = "\t" if is_spaced else likeliest_separator(text)
        names = fields_of(text.removesuffix(separator), separator)
        # A spreadsheet keeps the mark as part of a name, which it may quote or move.
        names = [_COMMENT_MARK.sub("", name) for name in names]
        return cls(line, titles, separator, names, is_spaced)

    def rows_among(self, lines: pl.DataFrame, required: list[str]) -> pl.DataFrame:
        """Return the lines that are no comments, with a tab for each gap of a spaced table."""
        text = pl.col("text")
        # A comment that names a required column may be another header, so it stays to be refused.
        names_column = text.str.contains_any(required, ascii_case_insensitive=True)
        lines = lines.filter(~text.str.contains(r"^\s*#(\s|$)") | names_column, text != self.line)
        if self.is_spaced:
            whole_cells = text.str.strip_chars().str.replace_all(r"<not \w+>", "NA")
            return lines.with_columns(whole_cells.str.replace_all(r"\s+", "\t"))
        return lines


def read_headed(
    path: Path,
    texts: Sequence[str],
    numbers: Sequence[str],
    reading: Reading,
    optional: Collection[str] = (),
) -> Iterator[pl.DataFrame]:
    """Yield the named columns of a table with a header, which titles may precede."""
    header, names, wanted = None, list[str](), [*texts, *numbers]
    required = [name for name in wanted if name not in optional]
    for lines in line_blocks(path):
        if header is None:
            header = _find_header(lines["text"], required, path)
            names = _wanted_names(header, wanted, optional, path)
            lines = lines.slice(header.titles + 1)
        rows = header.rows_among(lines, required)
        frame = split_lines(rows, names, header.separator, path, reading)
        frame = frame.with_columns(
            pl.lit(None, pl.String).alias(n) for n in wanted if n not in names
        )
        yield with_numbers(frame, numbers, path, reading, header.separator)


def column_names(path: Path, known: str) -> list[str]:
    """Return the names as they are written in the header, which has the column `known`."""
    lines = next(line_blocks(path), pl.DataFrame(schema={"text": pl.String}))["text"]
    return _find_header(lines, [known], path).names


def _find_header(lines: pl.Series, required: Sequence[str], path: Path) -> _Header:
    """Return the first of the opening lines that best looks like a header with these columns."""
    opening = (_Header.of(line, titles) for titles, line in enumerate(lines.head(MOST_TITLE_LINES)))
    candidates = {
        header.titles: header
        for header in opening
        if set(required) & set(map(str.lower, header.names))
    }
    if not candidates:
        raise InputError(f"{path} has no header line with the column {required[0]}")

    def likeness(header: _Header) -> tuple[bool, ...]:
        """A title or a comment may mention a column, too."""
        is_comment = bool(_COMMENT_MARK.match(header.line))
        has_rows_below = header.titles + 1 not in candidates
        return not header.is_spaced, not is_comment, has_rows_below, len(header.names) > 2

    return max(candidates.values(), key=likeness)


def _wanted_names(
    header: _Header, wanted: Sequence[str], optional: Collection[str], path: Path
) -> list[str]:
    """Return the header's names in lower case, with a blank for each column that is not wanted."""
    names = [name.lower() for name in header.names]
    for name in wanted:
        if names.count(name) > 1:
            raise InputError(f"{path} has two columns named {name}")
        if name not in names and name not in optional:
            raise InputError(f"{path} has no column {name}")
    return [name if name in wanted else "" for name in names]
