"""The runs and intervals in a file of `perf stat -x`.

Runs that were appended to one file are told apart. Ranks that wrote to one file at the same time
cannot be, since no line names its rank, so such a file is refused.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path

from solvemeter.analysis.formats.counter_formats.perf_stat_lines import Count
from solvemeter.errors import InputError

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
