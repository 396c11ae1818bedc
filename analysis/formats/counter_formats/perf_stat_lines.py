"""The lines that `perf stat -x` prints, one for each count.

Their fields are: [time], [CPU or thread, [number of CPUs]], value, unit, event, [cgroup],
[variance], nanoseconds counted, percentage of the time counted, [metric, its unit]. perf quotes
nothing, so the separator may also be a decimal comma or part of an event's name. A pattern of the
whole line tells these apart.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.text import numbered_lines

_LONGEST_LINE, _LONGEST_SEPARATOR = 1000, 4
_AFTER_A_VALUE = re.compile(rf"(?<=[\d>])(?:[^\w.<]|_){{1,{_LONGEST_SEPARATOR}}}")
_EVENT = r"[\w.-]+/[^/]*/:?[a-zA-Z]*|[A-Za-z][\w.=+-]*(?::[A-Za-z_][\w.=-]*)*(?: \[\w+\])?"
_END_OF_A_COUNT = re.compile(r"([,;|\t])\d+\1\d{1,3}[.,]\d\d\1")
_MALFORMED = "it is not a whole count of perf stat -x (ranks need a file each: perf stat -o)"
_OUTPUT = "lines before the counts, taken for the program's output"
_METRICS = "lines of derived metrics"
_TOTALS = "totals of the intervals"


@dataclass(frozen=True, slots=True)
class Count:
    """One line. `run` tells apart the outputs that were appended to one file.

    `place` is the CPU, socket, thread or cgroup, if perf names one. `value` is None if the event
    was not counted. `share` is the share of the time for which its counter was running.
    """

    line: int
    run: int
    time_seconds: float | None
    place: str
    event: str
    value: float | None
    unit: str
    running_ns: float
    share: float
    is_mean: bool
    metric: str


def recognises(line: str) -> bool:
    """Return whether the line is one of perf's counts."""
    return _separator_of(_unquoted(line)) is not None


def read_counts(path: Path, reading: Reading) -> Iterator[Count]:
    """Yield the counts. What precedes a run's first count is taken for its program's output."""
    run, separator, first = 0, "", None
    for number, quoted in numbered_lines(path):
        line = _unquoted(quoted)
        if line.lstrip().startswith("# started on"):
            run, first = run + 1, None
        if not re.search(r"\w", line) or line.lstrip().startswith("#"):
            continue
        if first is None and not (separator := _separator_of(line) or ""):
            if _END_OF_A_COUNT.search(line[:_LONGEST_LINE]):
                reading.reject(path, number, _MALFORMED)
            else:
                reading.dropped[_OUTPUT] += 1
            continue
        count_line, metric_line = _patterns(separator)
        if not (match := count_line.fullmatch(line[:_LONGEST_LINE])):
            if metric_line.match(line[:_LONGEST_LINE]):
                reading.dropped[_METRICS] += 1
            else:
                reading.reject(path, number, _MALFORMED)
            continue
        first = first or match
        if match["time"] == "summary" or (first["time"] and not match["time"]):
            reading.dropped[_TOTALS] += 1
        else:
            yield _count_of(match, number, run, separator)


def _count_of(match: re.Match[str], line: int, run: int, separator: str) -> Count:
    def number(name: str) -> float | None:
        text = match[name] or "<"
        return None if text.startswith("<") else float(text.replace(",", "."))

    return Count(
        line=line,
        run=run,
        time_seconds=number("time"),
        place=" ".join(filter(None, match.group("cpu", "cpus", "thread", "cgroup"))),
        event=match["event"],
        value=number("value"),
        unit=match["unit"],
        running_ns=number("running") or 0,
        share=(number("percent") or 0) / 100,
        is_mean=bool(match["variance"]),
        metric=" ".join(match["metric"].replace(separator, " ").split()),
    )


def _separator_of(line: str) -> str | None:
    """Return the shortest separator with which the line reads as a count."""
    gaps = _AFTER_A_VALUE.findall(line := line[:_LONGEST_LINE])[:8]
    for length in range(1, max(map(len, gaps), default=0) + 1):
        for separator in dict.fromkeys(gap[:length] for gap in gaps if len(gap) >= length):
            if _patterns(separator)[0].fullmatch(line):
                return separator
    return None


@lru_cache(100)
def _patterns(separator: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the patterns of a count, and of a line that has only a derived metric."""
    gap = re.escape(separator)
    # perf itself writes the time with a point in every locale.
    time = r"\d+\.\d+" if separator == "," else r"\d+(?:[.,]\d+)?"
    decimals = r"(?:\.\d+|,\d\d)?" if separator == "," else r"(?:[.,]\d+)?"
    start = (
        rf" *(?:(?P<time>{time}|summary){gap})?"
        rf"(?:(?P<cpu>CPU\d+){gap}"
        rf"|(?P<cpus>[SN]\d+(?:-[A-Z]+\d+)*){gap}(?:\d+{gap})?"
        rf"|(?P<thread>.{{1,64}}?-\d+){gap})?"
    )
    count = (
        rf"(?P<value><not (?:counted|supported)>|\d+{decimals}){gap}"
        rf"(?P<unit>[A-Za-z]*){gap}(?P<event>{_EVENT})"
        rf"(?:{gap}(?P<cgroup>[\w/.@-]*))??(?:{gap}(?P<variance>\d+{decimals})%)?"
        rf"{gap}(?P<running>\d+){gap}(?P<percent>\d{{1,3}}{decimals})(?P<metric>{gap}.*| *)"
    )
    return re.compile(start + count), re.compile(start + gap)


def _unquoted(line: str) -> str:
    """Remove the quotes that a spreadsheet adds."""
    return line.replace('"', "")
