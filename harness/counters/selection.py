"""Selection of the counter source, and grouping of events into sets that fit the CPU."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import papi, perf
from solvemeter.harness.counters.base import ActiveCounters, CounterSource, OnlySimilar
from solvemeter.harness.records.result import EventRow

SOURCES: Mapping[str, CounterSource] = {"papi": papi, "perf": perf}
# These events are added to every set that has room, so that each burst has its IPC and ratios.
_COMMON_EVENTS = ("PAPI_TOT_INS", "PAPI_TOT_CYC")


@dataclass(frozen=True)
class CounterPlan:
    """The counter source to use, and the sets of events that repetitions count in rotation.

    `source` is "clocks" if no event can be counted. `refused` maps each event that cannot be
    counted to the reason. Where the CPU has only a similar event, the sets have that event under
    its own name.
    """

    source: str
    sets: list[list[str]]
    refused: dict[str, str]

    def start(self, repetition: int) -> ActiveCounters:
        """Start counting the event set of a repetition, or count nothing if that fails.

        Repetitions take the sets in rotation, and repetition 0 takes the first.
        """
        if not self.sets:
            return ActiveCounters()
        try:
            return SOURCES[self.source].start(self.sets[repetition % len(self.sets)])
        except Unavailable:  # Another program has taken the counters since they were tried.
            return ActiveCounters()

    def rows(self, counted: Collection[str | None], left_out: str) -> list[EventRow]:
        """Return a row for each event, which says what it counts or why it was not counted.

        `left_out` is the reason for the events of the sets that are not among `counted`.
        """
        rows = []
        for event in dict.fromkeys(event for members in self.sets for event in members):
            if event in counted:
                source = SOURCES[self.source]
                facts = source.define(event).text, source.version(), perf.scope()
                rows.append(EventRow(event, self.source, True, "", *facts))
            else:
                rows.append(EventRow(event, self.source, False, left_out))
        return rows + [EventRow(e, self.source, False, why) for e, why in self.refused.items()]


def plan_counters(events: Sequence[str], wanted_source: str) -> CounterPlan:
    """Choose the counter source that counts the most of the events, and group them into sets.

    `wanted_source` restricts the choice to one source, unless it is "auto". Of sources that count
    equally many, the one that needs fewer similar events wins, and then the first. Each event is
    tried in this process. If none can be counted, the plan has the source "clocks" and no sets.
    """
    trials = {name: _try_each(name, events) for name in SOURCES if wanted_source in ("auto", name)}
    if usable := {name: trial for name, trial in trials.items() if trial[0]}:
        best = max(usable, key=lambda name: (len(usable[name][0]), -len(usable[name][1])))
        accepted, refused = usable[best]
        return CounterPlan(best, _pack(SOURCES[best], accepted), refused)
    reasons = {e: "; ".join(refused[e] for _, refused in trials.values()) for e in events}
    return CounterPlan(
        "clocks", [], {e: why or "counters are turned off" for e, why in reasons.items()}
    )


def counting_error(source: CounterSource, events: Sequence[str]) -> Unavailable | None:
    """Try to count `events` together, and return the error if that fails, or None if it works."""
    try:
        source.start(events).close()
    except Unavailable as error:
        return error
    return None


def _try_each(name: str, events: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the events that a source can count, with similar ones, and why it refuses others."""
    accepted, refused = [], {}
    for event in events:
        counted, error = event, counting_error(SOURCES[name], [event])
        if isinstance(error, OnlySimilar):
            refused[event] = f"{name}: this CPU has no such event, so {error.similar} is recorded"
            counted, error = error.similar, counting_error(SOURCES[name], [error.similar])
        if error:
            refused[event] = f"{name}: {error}"
        else:
            accepted.append(counted)
    return list(dict.fromkeys(accepted)), refused


def _pack(source: CounterSource, events: list[str]) -> list[list[str]]:
    """Group events by first fit into sets that the source can count without multiplexing.

    Instructions and cycles, if they are among `events`, are repeated in each set that has room.
    """
    common = [event for event in _COMMON_EVENTS if event in events]
    if common and counting_error(source, common):
        common = []
    sets: list[list[str]] = []
    for event in (event for event in events if event not in common):
        event_set = next(
            (members for members in sets if not counting_error(source, [*members, event])), None
        )
        if event_set is None:
            event_set = [] if common and counting_error(source, [*common, event]) else [*common]
            sets.append(event_set)
        event_set.append(event)
    if common and not any(common[0] in members for members in sets):
        sets.insert(0, common)
    return sets
