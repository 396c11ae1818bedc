"""Splitting of `sacct` output into records and fields, whether delimited or fixed-width.

sacct escapes nothing, so free text such as a job's name or comment may contain the separator or
span several lines.
"""

import codecs
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from solvemeter.analysis.formats.text.delimited import SEPARATORS, guess_separator, split_fields
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.errors import InputError

Fields = dict[str, str]

_STATES_BY_STATUS = {
    "completed": "completed",
    "cancelled": "cancelled revoked",
    "timeout": "timeout deadline",
    "failed": "failed node_fail boot_fail out_of_memory preempted launch_failed reconfig_fail",
    "requeued": "requeued",
    "running": "running suspended stopped completing resizing signaling stage_out",
    "queued": "pending configuring requeue_hold requeue_fed special_exit resv_del_hold expediting",
}
#: The status in the job table for each of Slurm's job states.
STATUSES = {
    state: status for status, states in _STATES_BY_STATUS.items() for state in states.split()
}
_FREE_TEXT = (
    "jobname comment admincomment systemcomment submitline workdir constraints extra container "
    "wckey stdin stdout stderr licenses"
)
_LISTS = "alloctres reqtres nodelist partition"
# The patterns of these columns' values distinguish them from the pieces of a neighbouring free text
# that contains the separator.
_AMOUNT = r"\d[\d.:-]*[kmgtp]?[cn?]?|unlimited|partition_limit|invalid|"
_VALUE_PATTERNS = {
    "jobid jobidraw": r"\d+(?:[._+][^\x1f\n]*)?",
    "state": rf"(?:{'|'.join(STATUSES)})(?: by \S+)?\+?|",
    "submit eligible start end": r"[^\x1f\n]*\d[^\x1f\n]*|unknown|none|",
    "elapsed elapsedraw timelimit timelimitraw totalcpu cputime cputimeraw exitcode": _AMOUNT,
    "alloccpus ncpus reqcpus nnodes allocnodes reqmem consumedenergy consumedenergyraw": _AMOUNT,
}
_PATTERN_OF_COLUMN = {
    name: pattern for names, pattern in _VALUE_PATTERNS.items() for name in names.split()
} | {"": ""}
_SEP = "\x1f"  # Each line's separators are replaced by this character before it is split.
_UNDERLINE = re.compile(r"[- ]*-[- ]*")
# sacct truncates text to the column's width, but prints a number or a duration in full.
_WIDE_NUMBER = re.compile(r"\d[\d.:e+-]*(?!\S)")
_TEXT_COLUMNS = f"jobid jobidraw user group account cluster state {_FREE_TEXT} {_LISTS}".split()
_MAX_LINES, _MAX_SPLITS = 1000, 100_000


def read_records(
    lines: Iterable[tuple[int, str]], path: Path, context: ImportContext, used: Collection[str]
) -> Iterator[tuple[int, int, Fields]]:
    """Yield each sacct record as its line number, its header's line number and its fields.

    The fields are keyed by column name in lower case. A record that can be split in several ways is
    accepted only if all of them give the same values in the `used` columns. A record that is not
    accepted raises `InputError`, or is skipped if `context.skip_malformed` is set.
    """
    for record in _records(lines, path):
        try:
            yield record.line, record.header_line, record.layout.fields(record.text, used)
        except ValueError as error:
            context.reject_line(path, record.line, str(error))


class _DelimitedLayout:
    """The layout of delimited `sacct` output, as from -P or -p, derived from its header line."""

    def __init__(self, header: str) -> None:
        separators = set(re.findall(r'[^\w "]+', header))
        self._separator = separators.pop() if len(separators) == 1 else guess_separator(header)
        # sacct never quotes, so quotes are special only in a file that a spreadsheet has saved.
        self._may_quote = self._separator in (",", ";", "\t") or '"' in header
        self._is_space_separated = self._separator not in header
        self.names = [name.strip().lower() for name in self.normalise(header).split(_SEP)]
        free = _FREE_TEXT.split() + (_LISTS.split() if self._separator == "," else [])
        self._free_text = (
            [] if self._is_space_separated else [name for name in self.names if name in free]
        )
        self._greedy, self._lazy = self._record_pattern("*"), self._record_pattern("*?")
        leading = self.names[: self.names.index(self._free_text[0])] if self._free_text else []
        self._start = re.compile("".join(f"{_field_pattern(name)}{_SEP}" for name in leading), re.I)
        self._starts_with_id = bool({"jobid", "jobidraw"} & set(leading))

    def normalise(self, line: str) -> str:
        """Return the line with each field separator replaced by the internal separator `_SEP`."""
        line = line.replace(_SEP, " ")
        if self._is_space_separated:
            return _SEP.join(line.split())
        if self._may_quote and '"' in line and len(self._separator) == 1:
            return _SEP.join(split_fields(line, self._separator))
        return line.replace(self._separator, _SEP)

    def continues(self, text: str, line: str) -> bool:
        """Return whether `line` continues a multi-line text field of the record `text`."""
        if not self._free_text or self._is_complete(line) or text.count("\n") >= _MAX_LINES:
            return False
        seems_new = self._starts_with_id and self._start.match(line)
        if self._is_complete(text):
            is_short = line.count(_SEP) < len(self.names) - 1
            return self.names[-1] in self._free_text and is_short and not seems_new
        return not seems_new or self._is_complete(f"{text}\n{line}")

    def fields(self, text: str, used: Collection[str]) -> Fields:
        """Split a normalised record into its fields, keyed by column name.

        Raises `ValueError` if the record does not fit the columns, or if a `used` column is
        ambiguous because free text contains the separator.
        """
        values = text.split(_SEP)
        if len(values) == len(self.names) and "\n" not in text:
            return dict(zip(self.names, map(str.strip, values), strict=True))
        if not self._is_complete(text):
            found = text.partition("\n")[0].count(_SEP) + 1
            if found == len(self.names):
                raise ValueError("the next line is neither a record nor the rest of this one")
            raise ValueError(f"expected {len(self.names)} fields, but found {found}")
        # Every possible split lies between the greedy one and the lazy one.
        one, other = (self._split(text, pattern) for pattern in (self._greedy, self._lazy))
        if unclear := [name for name in self.names if one[name] != other[name] and name in used]:
            raise ValueError(
                f"{' or '.join(self._free_text)} holds a {self._separator!r}, so "
                f"{', '.join(unclear)} can be read in two ways; give sacct another --delimiter"
            )
        return one

    def _is_complete(self, text: str) -> bool:
        """Return whether the text is a full record, allowing for separators inside free text."""
        surplus = text.count(_SEP) + 1 - len(self.names)
        if surplus < 0 or not self._free_text:
            return surplus == 0
        splits = math.comb(surplus + len(self._free_text) - 1, surplus)
        return splits <= _MAX_SPLITS and bool(self._greedy.fullmatch(text))

    def _record_pattern(self, repeat: str) -> re.Pattern[str]:
        """Return a regular expression for a full record, with a group for each column.

        `repeat` is "*" or "*?", which makes free-text columns take as many or as few surplus
        separators as they can.
        """
        free = f"([^{_SEP}]*+(?:{_SEP}[^{_SEP}]*+){repeat})"
        columns = (free if name in self._free_text else _field_pattern(name) for name in self.names)
        return re.compile(_SEP.join(columns), re.IGNORECASE)

    def _split(self, text: str, pattern: re.Pattern[str]) -> Fields:
        values = match.groups() if (match := pattern.fullmatch(text)) else ()
        restored = (value.replace(_SEP, self._separator).strip() for value in values)
        return dict(zip(self.names, restored, strict=True))


class _FixedWidthLayout:
    """The layout of fixed-width `sacct` output, derived from the dashes under its header.

    sacct pads and truncates by bytes, so it may cut a multi-byte character in two.
    """

    def __init__(self, header: str, underline: str) -> None:
        self._spans = [match.span() for match in re.finditer("-+", underline)]
        self.names = [header[start:stop].strip().lower() for start, stop in self._spans]

    def normalise(self, line: str) -> str:
        return line

    def continues(self, text: str, line: str) -> bool:
        return False

    def fields(self, text: str, used: Collection[str]) -> Fields:
        # Restore the original byte count. A byte of a truncated character has become an escape such
        # as \xe9 on reading, or U+FFFD if the file was saved again.
        raw = text.replace("\ufffd", "?").encode()
        raw = re.sub(rb"\\x([89a-f][0-9a-f])", lambda match: bytes([int(match[1], 16)]), raw)
        if spans := self._spans_in(raw.decode("latin-1")):  # Each byte becomes one character.
            values = [_decode_field(raw[start:stop].strip()) for start, stop in spans]
        elif spans := self._spans_in(text):  # sacct printed in a single-byte encoding.
            values = [text[start:stop].strip() for start, stop in spans]
        else:
            raise ValueError("the line is not aligned with the columns of the header")
        return dict(zip(self.names, values, strict=True))

    def _spans_in(self, line: str) -> list[tuple[int, int]] | None:
        """Return the start and stop index of each field in a line of fixed-width sacct output.

        The fields are where the header's columns are, except that a number wider than its column
        pushes the rest of the line to the right. The result is None if anything else runs past the
        end of its column.
        """
        spans, shift = [], 0
        for name, (header_start, header_stop) in zip(self.names, self._spans, strict=True):
            start, stop = header_start + shift, header_stop + shift
            if line[stop : stop + 1].strip(" \t"):
                number = _WIDE_NUMBER.match(line, start)
                if name in _TEXT_COLUMNS or not number or number.end() < stop:
                    return None
                stop, shift = number.end(), number.end() - header_stop
            spans.append((start, stop))
        return spans


@dataclass
class _Record:
    """The unsplit text of one sacct record, with its line number and the layout of its header."""

    line: int
    header_line: int
    layout: _DelimitedLayout | _FixedWidthLayout
    text: str


def _records(lines: Iterable[tuple[int, str]], path: Path) -> Iterator[_Record]:
    """Yield the unsplit records of sacct output, joining the lines of multi-line records.

    The output of several calls may be concatenated, each under its own header. Raises `InputError`
    if there is no header with JobID.
    """
    layout: _DelimitedLayout | _FixedWidthLayout | None = None
    header, header_line, record = "", 0, None
    for number, line in lines:
        if _is_header(line):
            header, header_line, layout = line, number, _DelimitedLayout(line)
        elif layout and _UNDERLINE.fullmatch(line) and not (record and record.layout is layout):
            layout = _FixedWidthLayout(header, line)
        elif layout and line.strip(f"{SEPARATORS} "):
            text = layout.normalise(line)
            if record and record.layout is layout and layout.continues(record.text, text):
                record.text += f"\n{text}"
                continue
            yield from [record] if record else []
            record = _Record(number, header_line, layout, text)
    if not layout:
        raise InputError(f"{path} has no header with JobID; run sacct -P, without --noheader")
    yield from [record] if record else []


def _is_header(line: str) -> bool:
    words = re.findall(r"\w+", line.lower()) if "jobid" in line.lower() else []
    is_named = {"jobid", "jobidraw"} & set(words) and not any(word[0].isdigit() for word in words)
    return bool(is_named and {"jobid", "jobidraw"} & set(_DelimitedLayout(line).names))


def _field_pattern(name: str) -> str:
    """Return a regular expression that captures one value of the sacct column `name`."""
    pattern = _PATTERN_OF_COLUMN.get(name, f"[^{_SEP}\n]*+")
    return f" *+({pattern}) *+"


def _decode_field(value: bytes) -> str:
    """Decode a fixed-width field as UTF-8, with backslash escapes for invalid bytes.

    sacct ends a truncated field with "+". A character that the truncation cut in two is dropped.
    """
    if not value.endswith(b"+"):
        return value.decode(errors="backslashreplace")
    # An incremental decoder omits the incomplete character at the end.
    return codecs.getincrementaldecoder("utf-8")("backslashreplace").decode(value[:-1]) + "+"
