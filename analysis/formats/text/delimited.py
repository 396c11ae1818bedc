"""A reader for CSV and similar tables, which detects the separator and the header line.

Lines are split and checked in bulk with Polars. Each row keeps its line number in the column
`line`, for error messages.
"""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.text.reading import ImportContext, line_blocks
from solvemeter.errors import InputError

SEPARATORS = ",\t;|"
MAX_TITLE_LINES = 20
_QUOTED, _END_MARK = '"(?:[^"]|"")*"', "\x03"
_BLANKS = ["", "-", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None"]
#: In a numeric column, these spellings also mean an unknown value, in upper or lower case.
_MISSING_NUMBER = r"(?i)^(<?not (counted|supported|available)>?|#?n[./]?a\.?|<na>|null|none|-+)$"
_COMMENT_MARK = re.compile(r"^ *[#%]+ *")


def guess_separator(line: str) -> str:
    """Return the most likely field separator of a line: a comma, tab, semicolon or vertical bar."""
    unquoted = re.sub('"[^"]*"', "", line)
    # A comma may be a decimal point, so each of the other separators counts double.
    return max(SEPARATORS, key=lambda each: unquoted.count(each) * (1 if each == "," else 2))


def split_fields(line: str, separator: str) -> list[str]:
    """Split one line into stripped fields, following CSV's rules for quotes."""
    return [field.strip() for field in next(csv.reader([line[:100_000]], delimiter=separator), [])]


def read_columns(
    path: Path,
    texts: Sequence[str],
    numbers: Sequence[str],
    context: ImportContext,
    optional: Collection[str] = (),
) -> Iterator[pl.DataFrame]:
    """Yield the named text and numeric columns of a delimited file, in frames of many rows.

    The file needs a header line, which title lines may precede. Give the names in lower case; the
    header may have any case. An `optional` column that the file lacks is filled with nulls. Each
    frame also has the column `line`. A malformed line raises `InputError`, or is skipped if
    `context.skip_malformed` is set.
    """
    header, names, wanted = None, list[str](), [*texts, *numbers]
    required = [name for name in wanted if name not in optional]
    for lines in line_blocks(path):
        if header is None:
            header = _find_header(lines["text"], required, path)
            names = _wanted_names(header, wanted, optional, path)
            lines = lines.slice(header.title_lines + 1)
        rows = header.data_lines(lines, required)
        frame = split_lines(rows, names, header.separator, path, context)
        frame = frame.with_columns(
            pl.lit(None, pl.String).alias(n) for n in wanted if n not in names
        )
        yield parse_numbers(frame, numbers, path, context, header.separator)


def column_names(path: Path, known: str) -> list[str]:
    """Return a delimited file's column names, spelled as in its header line.

    `known` is the lower-case name of a column by which to recognise the header. Raises `InputError`
    if none of the first lines has it.
    """
    lines = next(line_blocks(path), pl.DataFrame(schema={"text": pl.String}))["text"]
    return _find_header(lines, [known], path).names


def split_lines(
    lines: pl.DataFrame, names: Sequence[str], separator: str, path: Path, context: ImportContext
) -> pl.DataFrame:
    """Split a frame of numbered lines into a text column per field, keeping the column `line`.

    `names` has an entry for every field, and a field with an empty name is left out. Blank fields
    and placeholders such as "NA" become null. A line with the wrong number of fields raises
    `InputError`, or is skipped if `context.skip_malformed` is set. Fields may be quoted, a line may
    end with a separator, and lines with no content are dropped.
    """
    text, escaped, count = pl.col("text"), re.escape(separator), len(names)
    field = f'(?: *{_QUOTED} *|[^"{escaped}]*)'
    has_valid_quotes = text.str.contains(f"^{field}(?:{escaped}{field})*$")
    lines = lines.filter(text.str.contains(f'[^{escaped} "]'))
    positions = [str(position) for position in range(count + 2)]

    def read(part: pl.DataFrame, quote: str | None) -> pl.DataFrame:
        # Polars pads short lines with nulls, so append a mark that shows where each line ended.
        marked = part.select(pl.concat_str("line", text, pl.lit(_END_MARK), separator=separator))
        return pl.read_csv(
            marked.to_series().str.join("\n").cast(pl.Binary).item(),
            has_header=False,
            separator=separator,
            quote_char=quote,
            schema={"line": pl.UInt32, **dict.fromkeys(positions, pl.String)},
            truncate_ragged_lines=True,
            missing_columns="insert",
            extra_columns="ignore",
            raise_if_empty=False,
        )

    def value(position: int) -> pl.Expr:
        stripped = pl.col(positions[position]).str.strip_chars()
        return pl.when(~stripped.is_in(_BLANKS)).then(stripped)

    # If the quotes on a line do not pair up, they are read as ordinary characters.
    quoted = lines.filter(text.str.contains('"', literal=True)).filter(has_valid_quotes)
    table = read(lines.join(quoted, "line", "anti", maintain_order="left"), None)
    if len(quoted):
        trimmed = quoted.with_columns(text.str.replace_all(f" *({_QUOTED}) *", "$1"))
        table = table.merge_sorted(read(trimmed, '"'), "line")
    ends = [pl.col(position).eq_missing(_END_MARK) for position in positions]
    counts = (pl.when(end).then(pl.lit(str(position))) for position, end in enumerate(ends))
    found = pl.coalesce(*counts, pl.lit("more"))
    has_all_fields = ends[count] | (ends[count + 1] & value(count).is_null())
    cause = pl.format(f"expected {count} fields, but found {{}}", found)
    table = context.reject_rows(table, path, ~has_all_fields, cause)
    return table.select("line", *(value(i).alias(name) for i, name in enumerate(names) if name))


def parse_numbers(
    frame: pl.DataFrame,
    columns: Sequence[str],
    path: Path,
    context: ImportContext,
    separator: str = " ",
) -> pl.DataFrame:
    """Convert the given text columns to floats, rejecting the rows that have other text in them.

    A rejected row raises `InputError`, or is skipped if `context.skip_malformed` is set. Infinities
    and placeholders such as "n/a" become null. If the file's `separator` is a semicolon, decimal
    commas are accepted.
    """
    has_comma = pl.any_horizontal(pl.col(columns).str.contains(",", literal=True)).any()
    has_decimal_commas = separator == ";" and frame.select(has_comma).item()
    for name in columns:
        # With decimal commas, a point would be a thousands separator. Swapping the two makes such a
        # number fail to parse.
        text = (
            pl.col(name).str.replace_many({",": ".", ".": ","})
            if has_decimal_commas
            else pl.col(name)
        )
        frame = frame.with_columns(number=text.cast(pl.Float64, strict=False))
        is_bad = ~pl.when(pl.col("number").is_null()).then(name).str.contains(_MISSING_NUMBER)
        cause = pl.format(f"{name} is '{{}}', not a number", name)
        frame = context.reject_rows(frame, path, is_bad, cause)
        frame = frame.with_columns(pl.when(pl.col("number").is_finite()).then("number").alias(name))
    return frame.drop("number", strict=False)


@dataclass(frozen=True)
class _Header:
    """A parsed header line of a table, with the number of title lines above it."""

    line: str
    title_lines: int
    separator: str
    names: list[str]
    is_space_separated: bool

    @classmethod
    def parse(cls, line: str, title_lines: int) -> "_Header":
        text = _COMMENT_MARK.sub("", line)  # numpy.savetxt writes its header as a comment.
        if is_space_separated := not set(SEPARATORS) & set(text):
            text = "\t".join(text.split())
        separator = "\t" if is_space_separated else guess_separator(text)
        names = split_fields(text.removesuffix(separator), separator)
        # A spreadsheet treats the comment mark as part of a column name, which it may quote or
        # move.
        names = [_COMMENT_MARK.sub("", name) for name in names]
        return cls(line, title_lines, separator, names, is_space_separated)

    def data_lines(self, lines: pl.DataFrame, required: list[str]) -> pl.DataFrame:
        """Return the lines without comments and repeats of the header.

        A comment that names one of the `required` columns is kept. In a space-separated table, each
        run of spaces is replaced by a tab.
        """
        text = pl.col("text")
        # A comment that names a required column may be a different header. Keep it, so that it is
        # rejected as malformed instead of being ignored.
        names_column = text.str.contains_any(required, ascii_case_insensitive=True)
        lines = lines.filter(~text.str.contains(r"^\s*#(\s|$)") | names_column, text != self.line)
        if self.is_space_separated:
            cells = text.str.strip_chars().str.replace_all(r"<not \w+>", "NA")
            return lines.with_columns(cells.str.replace_all(r"\s+", "\t"))
        return lines


def _find_header(lines: pl.Series, required: Sequence[str], path: Path) -> _Header:
    """Return the most plausible header among the first lines that name a required column.

    Raises `InputError` if no line does.
    """
    opening = (
        _Header.parse(line, title_lines)
        for title_lines, line in enumerate(lines.head(MAX_TITLE_LINES))
    )
    candidates = {
        header.title_lines: header
        for header in opening
        if set(required) & set(map(str.lower, header.names))
    }
    if not candidates:
        raise InputError(f"{path} has no header line with the column {required[0]}")

    def plausibility(header: _Header) -> tuple[bool, ...]:
        """Return a sort key that ranks a real header above a title or comment naming a column."""
        is_comment = bool(_COMMENT_MARK.match(header.line))
        has_rows_below = header.title_lines + 1 not in candidates
        return not header.is_space_separated, not is_comment, has_rows_below, len(header.names) > 2

    return max(candidates.values(), key=plausibility)


def _wanted_names(
    header: _Header, wanted: Sequence[str], optional: Collection[str], path: Path
) -> list[str]:
    """Return the header's names in lower case, with a blank for each column that is not wanted.

    Raises `InputError` if a wanted column occurs twice, or is missing and not `optional`.
    """
    names = [name.lower() for name in header.names]
    for name in wanted:
        if names.count(name) > 1:
            raise InputError(f"{path} has two columns named {name}")
        if name not in names and name not in optional:
            raise InputError(f"{path} has no column {name}")
    return [name if name in wanted else "" for name in names]
