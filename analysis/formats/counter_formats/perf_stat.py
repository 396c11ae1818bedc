"""The counts of `perf stat -x` as rows: one for each interval or run, and each CPU or thread."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import polars as pl

from solvemeter.analysis.events import CYCLES, INSTRUCTIONS
from solvemeter.analysis.formats.counter_formats.perf_stat_lines import Count, read_counts
from solvemeter.analysis.formats.counter_formats.perf_stat_runs import intervals
from solvemeter.analysis.formats.counter_formats.rows import (
    CounterRow,
    frames_of,
    presets_among,
    require_few_events,
)
from solvemeter.analysis.formats.text.reading import Reading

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
