"""The records in `sacct`'s text: parsable with any separator, or in fixed columns.

sacct escapes nothing, so a job's name or comment may hold the separator, or run over several lines.
"""

import codecs
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from solvemeter.analysis.formats.text.delimited import SEPARATORS, fields_of, likeliest_separator
from solvemeter.analysis.formats.text.reading import Reading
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
STATUSES = {
    state: status for status, states in _STATES_BY_STATUS.items() for state in states.split()
}
_FREE_TEXT = (
    "jobname comment admincomment systemcomment submitline workdir constraints extra container "
    "wckey stdin stdout stderr licenses"
)
_LISTS = "alloctres reqtres nodelist partition"
# What a column can hold is what tells it from the pieces of a free text beside it.
_AMOUNT = r"\d[\d.:-]*[kmgtp]?[cn?]?|unlimited|partition_limit|invalid|"
_SHAPES = {
    "jobid jobidraw": r"\d+(?:[._+][^\x1f\n]*)?",
    "state": rf"(?:{'|'.join(STATUSES)})(?: by \S+)?\+?|",
    "submit eligible start end": r"[^\x1f\n]*\d[^\x1f\n]*|unknown|none|",
    "elapsed elapsedraw timelimit timelimitraw totalcpu cputime cputimeraw exitcode": _AMOUNT,
    "alloccpus ncpus reqcpus nnodes allocnodes reqmem consumedenergy consumedenergyraw": _AMOUNT,
}
_SHAPE_OF = {name: shape for names, shape in _SHAPES.items() for name in names.split()} | {"": ""}
_GAP = "\x1f"  # It stands for the separator, whichever that is.
_RULE = re.compile(r"[- ]*-[- ]*")
# sacct cuts text to its column's width, but prints a number or a duration whole.
_WIDE_NUMBER = re.compile(r"\d[\d.:e+-]*(?!\S)")
_TEXT_COLUMNS = f"jobid jobidraw user group account cluster state {_FREE_TEXT} {_LISTS}".split()
_MOST_LINES, _MOST_READINGS = 1000, 100_000


def read_records(
    lines: Iterable[tuple[int, str]], path: Path, reading: Reading, used: Collection[str]
) -> Iterator[tuple[int, int, Fields]]:
    """Yield each record's line, the line of its header, and its fields by name in lower case.

    A record that can be split in several ways is accepted if the fields `used` agree in all.
    """
    for record in _records(lines, path):
        try:
            yield record.line, record.header_line, record.layout.fields(record.text, used)
        except ValueError as error:
            reading.reject(path, record.line, str(error))


class _Parsable:
    def __init__(self, header: str) -> None:
        gaps = set(re.findall(r'[^\w "]+', header))
        self._separator = gaps.pop() if len(gaps) == 1 else likeliest_separator(header)
        # sacct itself quotes nothing, so quotes mean something only in a spreadsheet's file.
        self._may_quote = self._separator in (",", ";", "\t") or '"' in header
        self._is_spaced = self._separator not in header
        self.names = [name.strip().lower() for name in self.marked(header).split(_GAP)]
        free = _FREE_TEXT.split() + (_LISTS.split() if self._separator == "," else [])
        self._free = [] if self._is_spaced else [name for name in self.names if name in free]
        self._longest_first, self._shortest_first = self._pattern("*"), self._pattern("*?")
        leading = self.names[: self.names.index(self._free[0])] if self._free else []
        self._start = re.compile("".join(f"{_fixed(name)}{_GAP}" for name in leading), re.I)
        self._starts_with_id = bool({"jobid", "jobidraw"} & set(leading))

    def marked(self, line: str) -> str:
        line = line.replace(_GAP, " ")
        if self._is_spaced:
            return _GAP.join(line.split())
        if self._may_quote and '"' in line and len(self._separator) == 1:
            return _GAP.join(fields_of(line, self._separator))
        return line.replace(self._separator, _GAP)

    def continues(self, text: str, line: str) -> bool:
        """Whether the line is more of the record's free text."""
        if not self._free or self._is_whole(line) or text.count("\n") >= _MOST_LINES:
            return False
        seems_new = self._starts_with_id and self._start.match(line)
        if self._is_whole(text):
            is_short = line.count(_GAP) < len(self.names) - 1
            return self.names[-1] in self._free and is_short and not seems_new
        return not seems_new or self._is_whole(f"{text}\n{line}")

    def fields(self, text: str, used: Collection[str]) -> Fields:
        values = text.split(_GAP)
        if len(values) == len(self.names) and "\n" not in text:
            return dict(zip(self.names, map(str.strip, values), strict=True))
        if not self._is_whole(text):
            found = text.partition("\n")[0].count(_GAP) + 1
            raise ValueError(f"expected {len(self.names)} fields, but found {found}")
        # Any other way to cut the text lies between these two.
        one, other = (self._cut(text, way) for way in (self._longest_first, self._shortest_first))
        if unclear := [name for name in self.names if one[name] != other[name] and name in used]:
            raise ValueError(
                f"{' or '.join(self._free)} holds a {self._separator!r}, so {', '.join(unclear)} "
                "can be read in two ways; give sacct another --delimiter"
            )
        return one

    def _is_whole(self, text: str) -> bool:
        surplus = text.count(_GAP) + 1 - len(self.names)
        if surplus < 0 or not self._free:
            return surplus == 0
        readings = math.comb(surplus + len(self._free) - 1, surplus)
        return readings <= _MOST_READINGS and bool(self._longest_first.fullmatch(text))

    def _pattern(self, repeat: str) -> re.Pattern[str]:
        free = f"([^{_GAP}]*+(?:{_GAP}[^{_GAP}]*+){repeat})"
        columns = (free if name in self._free else _fixed(name) for name in self.names)
        return re.compile(_GAP.join(columns), re.IGNORECASE)

    def _cut(self, text: str, pattern: re.Pattern[str]) -> Fields:
        values = match.groups() if (match := pattern.fullmatch(text)) else ()
        restored = (value.replace(_GAP, self._separator).strip() for value in values)
        return dict(zip(self.names, restored, strict=True))


class _FixedColumns:
    """sacct pads and cuts by bytes, even inside a character."""

    def __init__(self, header: str, rule: str) -> None:
        self._spans = [match.span() for match in re.finditer("-+", rule)]
        self.names = [header[start:stop].strip().lower() for start, stop in self._spans]

    def marked(self, line: str) -> str:
        return line

    def continues(self, text: str, line: str) -> bool:
        return False

    def fields(self, text: str, used: Collection[str]) -> Fields:
        # What was no whole character has been read as an escape, or saved again as U+FFFD.
        raw = text.replace("\ufffd", "?").encode()
        raw = re.sub(rb"\\x([89a-f][0-9a-f])", lambda match: bytes([int(match[1], 16)]), raw)
        if spans := self._spans_in(raw.decode("latin-1")):  # Each byte becomes one character.
            values = [_decoded(raw[start:stop].strip()) for start, stop in spans]
        elif spans := self._spans_in(text):  # It was printed in an encoding of single bytes.
            values = [text[start:stop].strip() for start, stop in spans]
        else:
            raise ValueError("it does not keep to the columns of the header")
        return dict(zip(self.names, values, strict=True))

    def _spans_in(self, line: str) -> list[tuple[int, int]] | None:
        """Return where each field lies, or None if the line does not keep to the columns.

        A number that is wider than its column pushes the rest of the line to the right.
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
    line: int
    header_line: int
    layout: _Parsable | _FixedColumns
    text: str


def _records(lines: Iterable[tuple[int, str]], path: Path) -> Iterator[_Record]:
    """A file may hold several dumps, each under its own header."""
    layout: _Parsable | _FixedColumns | None = None
    header, header_line, record = "", 0, None
    for number, line in lines:
        if _is_header(line):
            header, header_line, layout = line, number, _Parsable(line)
        elif layout and _RULE.fullmatch(line) and not (record and record.layout is layout):
            layout = _FixedColumns(header, line)
        elif layout and line.strip(f"{SEPARATORS} "):
            text = layout.marked(line)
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
    return bool(is_named and {"jobid", "jobidraw"} & set(_Parsable(line).names))


def _fixed(name: str) -> str:
    shape = _SHAPE_OF.get(name, f"[^{_GAP}\n]*+")
    return f" *+({shape}) *+"


def _decoded(value: bytes) -> str:
    if not value.endswith(b"+"):
        return value.decode(errors="backslashreplace")
    # This decoder holds back the character that was cut.
    return codecs.getincrementaldecoder("utf-8")("backslashreplace").decode(value[:-1]) + "+"
