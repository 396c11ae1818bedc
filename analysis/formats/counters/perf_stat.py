"""Reader for the output of `perf stat -x`, with a row per interval or run and per CPU or thread.

`_read_counts` parses the lines, `_intervals` groups them into runs and intervals, and `_rows` turns
each group into rows.

Each line has one count, in these fields, of which the bracketed ones are optional: [time], [CPU or
thread, [number of CPUs]], value, unit, event, [cgroup], [variance], nanoseconds counted, percentage
of the time counted, [metric, its unit]. perf quotes nothing, so the separator may also occur as a
decimal comma or inside an event's name. A regular expression for the whole line tells these uses
apart.

Runs that were appended to one file are separated. Ranks that wrote to one file at the same time
cannot be separated, since no line names its rank, so such a file is refused.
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
    check_event_count,
    match_presets,
    to_frames,
)
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines

_MAX_LINE_LENGTH, _MAX_SEPARATOR_LENGTH = 1000, 4
_AFTER_A_VALUE = re.compile(rf"(?<=[\d>])(?:[^\w.<]|_){{1,{_MAX_SEPARATOR_LENGTH}}}")
_EVENT = r"[\w.-]+/[^/]*/:?[a-zA-Z]*|[A-Za-z][\w.=+-]*(?::[A-Za-z_][\w.=-]*)*(?: \[\w+\])?"
_END_OF_A_COUNT = re.compile(r"([,;|\t])\d+\1\d{1,3}[.,]\d\d\1")
_MALFORMED = (
    "the line is not a complete count of perf stat -x; if ranks shared the file, give each its "
    "own with perf stat -o"
)
_PROGRAM_OUTPUT = "lines before the counts, assumed to be the program's output"
_METRICS = "lines of derived metrics"
_TOTALS = "totals of the intervals"
_MEANS_NOTE = "files whose counts are means over the runs of perf stat -r"

# Ranks that share a file all print their first counts at about the same time, so the first few
# timestamps of a run are enough to detect them.
_CHECKED_TIMESTAMPS = 5
# A busy node delays perf, so intervals count as uneven only if they differ by more than these
# factors.
_MAX_SHORTER_RATIO, _MAX_LONGER_RATIO = 4, 1.5

#: Times are converted to nanoseconds, the unit in which solvemeter records `perf::TASK-CLOCK`.
_SCALE_OF_UNITS = {"": 1, "ns": 1, "us": 1e3, "usec": 1e3, "ms": 1e6, "msec": 1e6}
_CORE_PMU = r"cpu(?:_core|_atom|_lowpower)?|armv\d\w*|apple_\w+"
_WITH_CORE_PMU = re.compile(rf"({_CORE_PMU})/([^/]*)/:?([a-zA-Z]*)")
_WITH_MODIFIERS = re.compile(r"(.*):([ukhIGHpPSDWebR]+)")
_CPUS_UTILIZED = re.compile(r"(0\.[1-9]\d\d|[1-9]\d*\.\d{3}) CPUs utilized")
_WALL_TIME = "duration_time"


@dataclass(frozen=True, slots=True)
class _Count:
    """A parsed line of `perf stat -x`: the count of one event.

    `run` numbers the outputs that were appended to the file. `location` is the CPU, socket, thread
    or cgroup, if perf names one. `value` is None if the event was not counted. `running_fraction`
    is the fraction of the time for which the counter was running. `is_mean` is true if the value is
    a mean over the runs of `perf stat -r`.
    """

    line: int
    run: int
    time_seconds: float | None
    location: str
    event: str
    value: float | None
    unit: str
    running_ns: float
    running_fraction: float
    is_mean: bool
    metric: str


class _Event(NamedTuple):
    """The parts of a perf event's name: the bare name, the privilege mode and the core PMU.

    `mode` is "u" for user mode, "k" for kernel mode and "" for both.
    """

    name: str
    mode: str
    pmu: str


def recognises(line: str) -> bool:
    """Return whether a line is a count printed by `perf stat -x`."""
    return _detect_separator(_unquoted(line)) is not None


def read(path: Path, context: ImportContext, application: str) -> Iterator[pl.DataFrame]:
    """Yield the counter rows of a file of `perf stat -x` output, in frames."""
    return to_frames(_rows(path, context), path, application)


def _rows(path: Path, context: ImportContext) -> Iterator[CounterRow]:
    """Yield a counter row for each interval or run of perf, and each CPU or thread in it."""
    for counts, interval_seconds in _intervals(_read_counts(path, context), path):
        seconds = _wall_seconds(counts) if interval_seconds is None else interval_seconds
        by_location, is_mean = defaultdict[str, list[_Count]](list), counts[0].is_mean
        for count in counts:
            if count.unit not in _SCALE_OF_UNITS:
                context.note_names("events that are not counts, left out", [count.event])
            elif _parse_event(count.event).name != _WALL_TIME:
                by_location[count.location].append(count)
        events = dict.fromkeys(count.event for group in by_location.values() for count in group)
        check_event_count(len(columns := _column_names(tuple(events))) // 2, path)
        joined = len(counts) - len(by_location)
        context.merged["counts, joined into the row of their interval"] += joined
        if is_mean:
            context.note_names(_MEANS_NOTE, [path.name])
        for location, group_counts in by_location.items():
            row = CounterRow(group_counts[0].line, seconds, location or None)
            _add_counts(row, group_counts, columns)
            yield row


def _read_counts(path: Path, context: ImportContext) -> Iterator[_Count]:
    """Yield the parsed counts of a `perf stat -x` file, dropping derived metrics and summaries.

    Lines before a run's first count are assumed to be the output of the measured program, unless
    they end as a count does. Any other line that cannot be parsed raises `InputError`, or is
    skipped if `context.skip_malformed` is set.
    """
    run, separator, first = 0, "", None
    for number, quoted in numbered_lines(path):
        line = _unquoted(quoted)
        if line.lstrip().startswith("# started on"):
            run, first = run + 1, None
        if not re.search(r"\w", line) or line.lstrip().startswith("#"):
            continue
        if first is None and not (separator := _detect_separator(line) or ""):
            if _END_OF_A_COUNT.search(line[:_MAX_LINE_LENGTH]):
                context.reject_line(path, number, _MALFORMED)
            else:
                context.dropped[_PROGRAM_OUTPUT] += 1
            continue
        count_line, metric_line = _patterns(separator)
        if not (match := count_line.fullmatch(line[:_MAX_LINE_LENGTH])):
            if metric_line.match(line[:_MAX_LINE_LENGTH]):
                context.dropped[_METRICS] += 1
            else:
                context.reject_line(path, number, _MALFORMED)
            continue
        first = first or match
        if match["time"] == "summary" or (first["time"] and not match["time"]):
            context.dropped[_TOTALS] += 1
        else:
            yield _parse_count(match, number, run, separator)


def _parse_count(match: re.Match[str], line: int, run: int, separator: str) -> _Count:
    def number(name: str) -> float | None:
        text = match[name] or "<"
        return None if text.startswith("<") else float(text.replace(",", "."))

    return _Count(
        line=line,
        run=run,
        time_seconds=number("time"),
        location=" ".join(filter(None, match.group("cpu", "cpus", "thread", "cgroup"))),
        event=match["event"],
        value=number("value"),
        unit=match["unit"],
        running_ns=number("running") or 0,
        running_fraction=(number("percent") or 0) / 100,
        is_mean=bool(match["variance"]),
        metric=" ".join(match["metric"].replace(separator, " ").split()),
    )


def _detect_separator(line: str) -> str | None:
    """Return the shortest separator with which a line parses as a perf count, or None."""
    gaps = _AFTER_A_VALUE.findall(line := line[:_MAX_LINE_LENGTH])[:8]
    for length in range(1, max(map(len, gaps), default=0) + 1):
        for separator in dict.fromkeys(gap[:length] for gap in gaps if len(gap) >= length):
            if _patterns(separator)[0].fullmatch(line):
                return separator
    return None


@lru_cache(100)
def _patterns(separator: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the regular expressions for perf's count lines and for its metric-only lines."""
    sep = re.escape(separator)
    # perf itself writes the time with a point in every locale.
    time = r"\d+\.\d+" if separator == "," else r"\d+(?:[.,]\d+)?"
    decimals = r"(?:\.\d+|,\d\d)?" if separator == "," else r"(?:[.,]\d+)?"
    start = (
        rf" *(?:(?P<time>{time}|summary){sep})?"
        rf"(?:(?P<cpu>CPU\d+){sep}"
        rf"|(?P<cpus>[SN]\d+(?:-[A-Z]+\d+)*){sep}(?:\d+{sep})?"
        rf"|(?P<thread>.{{1,64}}?-\d+){sep})?"
    )
    count = (
        rf"(?P<value><not (?:counted|supported)>|\d+{decimals}){sep}"
        rf"(?P<unit>[A-Za-z]*){sep}(?P<event>{_EVENT})"
        rf"(?:{sep}(?P<cgroup>[\w/.@-]*))??(?:{sep}(?P<variance>\d+{decimals})%)?"
        rf"{sep}(?P<running>\d+){sep}(?P<percent>\d{{1,3}}{decimals})(?P<metric>{sep}.*| *)"
    )
    return re.compile(start + count), re.compile(start + sep)


def _unquoted(line: str) -> str:
    """Remove the quotes that a spreadsheet adds."""
    return line.replace('"', "")


def _intervals(counts: Iterable[_Count], path: Path) -> Iterator[tuple[list[_Count], float | None]]:
    """Group perf's counts by interval, and yield each group with its length in seconds.

    Without -I, a whole run is one group, and its length is None. Raises `InputError` if several
    ranks seem to have written to the file at the same time.
    """
    last_run, last_time, longest_first = -1, 0.0, 0.0
    opening: list[_Count] = []
    for (run, time), group in groupby(counts, lambda count: (count.run, count.time_seconds)):
        group_counts = list(group)
        if time is None:
            runs = list(_split_appended_runs(group_counts))
            _require_unmixed_totals(runs, path)
            yield from ((each, None) for each in runs)
            continue
        if run != last_run or time < last_time:
            _require_unmixed_intervals(opening, longest_first, path)
            # A run is compared with earlier runs only if no "# started on" line separates them.
            longest_first = max(longest_first, _timestamps(opening)[0]) if run == last_run else 0
            opening, last_time = [], 0
        if len(opening) < _CHECKED_TIMESTAMPS:
            opening.append(group_counts[0])
        yield group_counts, round(time - last_time, 9)
        last_run, last_time = run, time
    _require_unmixed_intervals(opening, longest_first, path)


def _split_appended_runs(counts: list[_Count]) -> Iterator[list[_Count]]:
    """Split perf's counts into runs where the list of events starts again, as after `2>>FILE`."""
    keys, start = _keys(counts), 0
    for index in range(1, len(counts)):
        # An event may be listed twice on purpose, so a new run needs the first two events to
        # repeat, unless the run has only one.
        compared = min(2, index - start)
        if keys[index : index + compared] == keys[start : start + compared]:
            yield counts[start:index]
            start = index
    yield counts[start:]


def _require_unmixed_totals(runs: Sequence[Sequence[_Count]], path: Path) -> None:
    """Raise `InputError` if repeated events in perf's totals may come from different ranks.

    A repeated event is accepted as intentional if every run lists the same events, and some event
    occurs only once in that list. The mixed output of several ranks would repeat every event.
    """
    are_alike = all(_keys(run) == _keys(runs[0]) for run in runs)
    for run in runs:
        repeats = Counter(_keys(run)).values()
        if max(repeats) > 1 and (min(repeats) > 1 or not are_alike):
            raise _mixed_ranks_error(path, run[0].line)


def _require_unmixed_intervals(opening: Sequence[_Count], longest_first: float, path: Path) -> None:
    """Raise `InputError` if a run's first timestamps cannot come from a single perf process.

    perf starts at 0, and waits a full interval before each timestamp except the last. `opening` has
    one count for each of the first timestamps. `longest_first` is the longest first interval of the
    preceding runs, or 0 if there are none.
    """
    lengths = [end - start for start, end in pairwise([0, *_timestamps(opening)])]
    if not lengths:
        return
    first, inner = lengths[0], lengths[1:-1]
    if inner and min(inner) * _MAX_SHORTER_RATIO < min(first, max(lengths[1:])):
        raise _mixed_ranks_error(path, opening[0].line)
    # A long first interval suggests that this "run" is another rank's next interval, unless all of
    # its intervals are that long, as with a larger -I.
    is_regular = inner and all(
        first / _MAX_LONGER_RATIO < each < first * _MAX_LONGER_RATIO for each in inner
    )
    if longest_first and first > longest_first * _MAX_LONGER_RATIO and not is_regular:
        raise _mixed_ranks_error(path, opening[0].line)


def _keys(counts: Sequence[_Count]) -> list[tuple[str, str]]:
    return [(count.location, count.event) for count in counts]


def _timestamps(counts: Sequence[_Count]) -> list[float]:
    return [count.time_seconds or 0 for count in counts]


def _mixed_ranks_error(path: Path, line: int) -> InputError:
    return InputError(
        f"{path} seems to mix the counts of several ranks from line {line} on, and they cannot be "
        "told apart; write one file for each rank, with perf stat -o"
    )


def _wall_seconds(counts: Sequence[_Count]) -> float | None:
    """Return the wall time of a perf run, from `duration_time` or "CPUs utilized", or else None.

    A counter's own running time cannot be used, because it is summed over all threads.
    """
    for count in counts:
        if _parse_event(count.event).name == _WALL_TIME and count.value:
            return count.value / 1e9
    for count in counts:
        if count.unit == "msec" and count.value and (cpus := _CPUS_UTILIZED.match(count.metric)):
            return count.value / 1e3 / float(cpus[1])
    return None


def _add_counts(row: CounterRow, counts: Sequence[_Count], columns: dict[str, str]) -> None:
    """Store perf's counts in `row`, under the column name that `columns` gives each event.

    An event that is listed again gets an extra column, and the core types of a hybrid CPU are
    combined in one. The row's `counted_share` is set too.
    """
    parts, listed = defaultdict[str, list[_Count]](list), Counter[str]()
    for count in counts:
        listed[count.event] += 1
        column = columns[count.event]
        if listed[count.event] > 1:
            column = f"{_native_name(_parse_event(count.event))}#{listed[count.event]}"
        parts[column] += [count] if count.value is not None else []
    fractions = []
    for column, counted in parts.items():
        row.counts[column] = None
        if counted:
            row.counts[column], running_fraction = _total_over_core_types(counted)
            fractions.append(running_fraction)
    row.counted_share = min(fractions, default=None)


def _total_over_core_types(counts: Sequence[_Count]) -> tuple[float, float]:
    """Return an event's total over a hybrid CPU's core types, and the fraction of time counted.

    If a program moved between core types, perf scales each type's count up to the whole time. The
    plain sum would then be too large, so each count is weighted by its running time.
    """
    values = [round((count.value or 0) * _SCALE_OF_UNITS[count.unit]) for count in counts]
    total_ns = sum(count.running_ns for count in counts)
    total_fraction = sum(count.running_fraction for count in counts)
    if len(counts) > 1 and total_ns and total_fraction <= 1.001:
        weights = [count.running_ns / total_ns for count in counts]
        pairs = zip(counts, weights, strict=True)
        # The core types took turns if their running times agree with their percentages, which are
        # whole numbers.
        if all(
            abs(count.running_fraction - weight * total_fraction) <= 0.02 for count, weight in pairs
        ):
            total = sum(value * weight for value, weight in zip(values, weights, strict=True))
            return round(total), min(total_fraction, 1.0)
    return sum(values), min(count.running_fraction for count in counts)


@lru_cache(16)
def _column_names(written_events: tuple[str, ...]) -> dict[str, str]:
    """Map each perf event, as written, to a column name: a PAPI preset or `perf::NAME`.

    The core types of a hybrid CPU share one column. Presets go only to events that were counted in
    the same mode and on the same core types, since ratios between presets would otherwise be wrong.
    """
    events = {written: _parse_event(written) for written in written_events}
    pmus = defaultdict[tuple[str, str], set[str]](set)
    for event in events.values():
        pmus[event.name, event.mode].add(event.pmu)
    scopes = defaultdict[tuple[str, frozenset[str]], list[str]](list)
    for (name, mode), event_pmus in pmus.items():
        if mode in ("u", ""):
            scopes[mode, frozenset(event_pmus)].append(name)

    def merit(scope: tuple[str, frozenset[str]]) -> tuple[bool, bool, int]:
        presets = match_presets(scopes[scope]).values()
        return INSTRUCTIONS in presets, CYCLES in presets, len(presets)

    best = max(scopes, key=merit, default=("", frozenset[str]()))
    presets = {(name, best[0]): preset for name, preset in match_presets(scopes[best]).items()}
    return {
        written: presets.get((event.name, event.mode)) or _native_name(event)
        for written, event in events.items()
    }


@lru_cache(1000)
def _parse_event(written: str) -> _Event:
    """Split a perf event into its name, its privilege mode and its core PMU.

    Modifiers other than the mode are discarded.

    >>> _parse_event("cpu_core/instructions:upp/")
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
