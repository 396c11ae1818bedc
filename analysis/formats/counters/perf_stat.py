"""The counts of `perf stat -x` as rows: one for each interval or run, and each CPU or thread.

The runs and intervals in a file of `perf stat -x`.

Runs that were appended to one file are told apart. Ranks that wrote to one file at the same time
cannot be, since no line names its rank, so such a file is refused.

The lines that `perf stat -x` prints, one for each count.

Their fields are: [time], [CPU or thread, [number of CPUs]], value, unit, event, [cgroup],
[variance], nanoseconds counted, percentage of the time counted, [metric, its unit]. perf quotes
nothing, so the separator may also be a decimal comma or part of an event's name. A pattern of the
whole line tells these apart.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import polars as pl

from solvemeter.analysis.formats.counters.rows import (
    CounterRow,
    frames_of,
    presets_among,
    require_few_events,
)
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS
from solvemeter.errors import InputError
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


# All ranks print their first counts at about the same stamp, so a run's opening shows them.
_OPENING_STAMPS = 5
# A busy node delays perf, so intervals count as unlike only beyond these ratios.
_MUCH_SHORTER, _LONGER = 4, 1.5


def intervals(counts: Iterable[Count], path: Path) -> Iterator[tuple[list[Count], float | None]]:
    """Yield the counts of each interval with its seconds.

    Without -I, a run is one interval, and its seconds are None.
    """
    last_run, last_time, longest_first = -1, 0.0, 0.0
    opening: list[Count] = []
    for (run, time), group in groupby(counts, lambda count: (count.run, count.time_seconds)):
        its_counts = list(group)
        if time is None:
            runs = list(_appended_runs(its_counts))
            _require_whole_runs(runs, path)
            yield from ((each, None) for each in runs)
            continue
        if run != last_run or time < last_time:
            _require_one_clock(opening, longest_first, path)
            # Only a run that has no header of its own is compared with those before it.
            longest_first = max(longest_first, _stamps(opening)[0]) if run == last_run else 0
            opening, last_time = [], 0
        if len(opening) < _OPENING_STAMPS:
            opening.append(its_counts[0])
        yield its_counts, round(time - last_time, 9)
        last_run, last_time = run, time
    _require_one_clock(opening, longest_first, path)


def _appended_runs(counts: list[Count]) -> Iterator[list[Count]]:
    """Split the counts where the list of events starts again, as it does after `2>>FILE`."""
    keys, start = _keys(counts), 0
    for index in range(1, len(counts)):
        # One event may well be listed twice, so two must come again, unless the run has only one.
        compared = min(2, index - start)
        if keys[index : index + compared] == keys[start : start + compared]:
            yield counts[start:index]
            start = index
    yield counts[start:]


def _require_whole_runs(runs: Sequence[Sequence[Count]], path: Path) -> None:
    """Refuse totals whose repeated events may belong to another rank.

    An event was listed twice on purpose if every run has the same list, and some event is in it
    only once.
    """
    are_alike = all(_keys(run) == _keys(runs[0]) for run in runs)
    for run in runs:
        repeats = Counter(_keys(run)).values()
        if max(repeats) > 1 and (min(repeats) > 1 or not are_alike):
            raise _mixed_ranks(path, run[0].line)


def _require_one_clock(opening: Sequence[Count], longest_first: float, path: Path) -> None:
    """Refuse a run whose first time stamps cannot be those of a single perf.

    perf waits for a whole interval before each stamp but the last, and starts at 0. `longest_first`
    is the longest first interval of the runs that this one follows, or 0 if there are none.
    """
    lengths = [end - start for start, end in pairwise([0, *_stamps(opening)])]
    if not lengths:
        return
    first, whole = lengths[0], lengths[1:-1]
    if whole and min(whole) * _MUCH_SHORTER < min(first, max(lengths[1:])):
        raise _mixed_ranks(path, opening[0].line)
    # A run that starts late is another rank's next interval, unless it has a longer -I throughout.
    is_regular = whole and all(first / _LONGER < each < first * _LONGER for each in whole)
    if longest_first and first > longest_first * _LONGER and not is_regular:
        raise _mixed_ranks(path, opening[0].line)


def _keys(counts: Sequence[Count]) -> list[tuple[str, str]]:
    return [(count.place, count.event) for count in counts]


def _stamps(counts: Sequence[Count]) -> list[float]:
    return [count.time_seconds or 0 for count in counts]


def _mixed_ranks(path: Path, line: int) -> InputError:
    return InputError(
        f"{path} seems to mix the counts of several ranks from line {line} on, and they cannot be "
        "told apart; write one file for each rank, with perf stat -o"
    )


#: Times become nanoseconds, as in the product's own `perf::TASK-CLOCK`.
_SCALE_OF_UNITS = {"": 1, "ns": 1, "us": 1e3, "usec": 1e3, "ms": 1e6, "msec": 1e6}
_CORE_PMU = r"cpu(?:_core|_atom|_lowpower)?|armv\d\w*|apple_\w+"
_WITH_CORE_PMU = re.compile(rf"({_CORE_PMU})/([^/]*)/:?([a-zA-Z]*)")
_WITH_MODIFIERS = re.compile(r"(.*):([ukhIGHpPSDWebR]+)")
_CPUS_UTILIZED = re.compile(r"(0\.[1-9]\d\d|[1-9]\d*\.\d{3}) CPUs utilized")
_WALL_TIME = "duration_time"


class _Event(NamedTuple):
    """An event's name, taken apart. `mode` is "u" or "k" for user or kernel mode, "" for both."""

    name: str
    mode: str
    pmu: str


def read(path: Path, reading: Reading, application: str) -> Iterator[pl.DataFrame]:
    """Yield the rows of a file of `perf stat -x`."""
    return frames_of(_rows(path, reading), path, application)


def _rows(path: Path, reading: Reading) -> Iterator[CounterRow]:
    for counts, interval_seconds in intervals(read_counts(path, reading), path):
        seconds = _wall_seconds(counts) if interval_seconds is None else interval_seconds
        by_place, is_mean = defaultdict[str, list[Count]](list), counts[0].is_mean
        for count in counts:
            if count.unit not in _SCALE_OF_UNITS:
                reading.doubt("events that are no counts, and so are not used", [count.event])
            elif _taken_apart(count.event).name != _WALL_TIME:
                by_place[count.place].append(count)
        events = dict.fromkeys(count.event for place in by_place.values() for count in place)
        require_few_events(len(columns := _columns_of(tuple(events))) // 2, path)
        reading.merged["counts, joined into the row of their interval"] += len(counts) - len(
            by_place
        )
        if is_mean:
            reading.doubt("files whose counts are means over the runs of perf stat -r", [path.name])
        for place, its_counts in by_place.items():
            row = CounterRow(its_counts[0].line, seconds, place or None)
            _add_counts(row, its_counts, columns)
            yield row


def _wall_seconds(counts: Sequence[Count]) -> float | None:
    """Return how long a run took, if perf tells. A counter's own time adds up all the threads."""
    for count in counts:
        if _taken_apart(count.event).name == _WALL_TIME and count.value:
            return count.value / 1e9
    for count in counts:
        if count.unit == "msec" and count.value and (cpus := _CPUS_UTILIZED.match(count.metric)):
            return count.value / 1e3 / float(cpus[1])
    return None


def _add_counts(row: CounterRow, counts: Sequence[Count], columns: dict[str, str]) -> None:
    """Give the row one value for each column. An event that is listed again gets a new column."""
    parts, listed = defaultdict[str, list[Count]](list), Counter[str]()
    for count in counts:
        listed[count.event] += 1
        column = columns[count.event]
        if listed[count.event] > 1:
            column = f"{_native_name(_taken_apart(count.event))}#{listed[count.event]}"
        parts[column] += [count] if count.value is not None else []
    shares = []
    for column, counted in parts.items():
        row.counts[column] = None
        if counted:
            row.counts[column], share = _over_all_cores(counted)
            shares.append(share)
    row.counted_share = min(shares, default=None)


def _over_all_cores(counts: Sequence[Count]) -> tuple[float, float]:
    """Return an event's total over a hybrid CPU's kinds of core, and the share of time counted.

    For a program that moved between the kinds, perf scales each kind's count up to the whole time.
    Their sum would then be too large, so each is weighted by the time for which it ran.
    """
    values = [round((count.value or 0) * _SCALE_OF_UNITS[count.unit]) for count in counts]
    total_ns = sum(count.running_ns for count in counts)
    total_share = sum(count.share for count in counts)
    if len(counts) > 1 and total_ns and total_share <= 1.001:
        weights = [count.running_ns / total_ns for count in counts]
        pairs = zip(counts, weights, strict=True)
        # The kinds share one timeline if their times agree with their percentages, which are whole.
        if all(abs(count.share - weight * total_share) <= 0.02 for count, weight in pairs):
            total = sum(value * weight for value, weight in zip(values, weights, strict=True))
            return round(total), min(total_share, 1.0)
    return sum(values), min(count.share for count in counts)


@lru_cache(16)
def _columns_of(written_events: tuple[str, ...]) -> dict[str, str]:
    """Return each event's column. A hybrid CPU's kinds of core share one.

    Presets go only to events that were counted in the same mode and on the same kinds of core,
    since the ratios between presets would otherwise be wrong.
    """
    events = {written: _taken_apart(written) for written in written_events}
    pmus = defaultdict[tuple[str, str], set[str]](set)
    for event in events.values():
        pmus[event.name, event.mode].add(event.pmu)
    scopes = defaultdict[tuple[str, frozenset[str]], list[str]](list)
    for (name, mode), its_pmus in pmus.items():
        if mode in ("u", ""):
            scopes[mode, frozenset(its_pmus)].append(name)

    def merit(scope: tuple[str, frozenset[str]]) -> tuple[bool, bool, int]:
        presets = presets_among(scopes[scope]).values()
        return INSTRUCTIONS in presets, CYCLES in presets, len(presets)

    best = max(scopes, key=merit, default=("", frozenset[str]()))
    presets = {(name, best[0]): preset for name, preset in presets_among(scopes[best]).items()}
    return {
        written: presets.get((event.name, event.mode)) or _native_name(event)
        for written, event in events.items()
    }


@lru_cache(1000)
def _taken_apart(written: str) -> _Event:
    """Split an event's name from its PMU and its modifiers, of which only the mode matters.

    >>> _taken_apart("cpu_core/instructions:upp/")
    _Event(name='instructions', mode='u', pmu='cpu_core')
    """
    name, modifiers, pmu = written, "", ""
    if match := _WITH_CORE_PMU.fullmatch(written):
        pmu, name, modifiers = match.groups()
    if match := _WITH_MODIFIERS.fullmatch(name):
        name, modifiers = match[1], match[2] + modifiers
    mode = "".join(letter for letter in "ukhGI" if letter in modifiers)
    return _Event(name, "" if mode in ("uk", "ukh") else mode, "" if pmu == "cpu" else pmu)


def _native_name(event: _Event) -> str:
    return f"perf::{event.name.upper()}" + (f":{event.mode}" if event.mode else "")
