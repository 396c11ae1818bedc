"""Selection of the counter source, and grouping of events into sets that fit the CPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import papi, perf
from solvemeter.harness.counters.base import ActiveCounters, CounterSource

SOURCES: Mapping[str, CounterSource] = {"papi": papi, "perf": perf}
# These events are added to every set that has room, so that each burst has its IPC and ratios.
_COMMON_EVENTS = ("PAPI_TOT_INS", "PAPI_TOT_CYC")


@dataclass(frozen=True)
class CounterPlan:
    """The counter source to use, and the sets of events that repetitions count in rotation.

    `source` is "clocks" if no event can be counted. `refused` maps each event that cannot be
    counted to the reason.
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


def plan_counters(events: Sequence[str], wanted_source: str) -> CounterPlan:
    """Choose the first counter source that can count any of the events, and group them into sets.

    `wanted_source` restricts the choice to one source, unless it is "auto". Each event is tried on
    this thread. If none can be counted, the plan has the source "clocks" and no sets.
    """
    reasons: dict[str, list[str]] = {event: [] for event in events}
    for name, source in SOURCES.items():
        if wanted_source not in ("auto", name):
            continue
        refused = {event: why for event in reasons if (why := counting_error(source, [event]))}
        accepted = [event for event in reasons if event not in refused]
        if accepted:
            reasons_here = {event: f"{name}: {why}" for event, why in refused.items()}
            return CounterPlan(name, _pack(source, accepted), reasons_here)
        for event, why in refused.items():
            reasons[event].append(f"{name}: {why}")
    refusals = {e: "; ".join(why) or "counters are turned off" for e, why in reasons.items()}
    return CounterPlan("clocks", [], refusals)


def counting_error(source: CounterSource, events: Sequence[str]) -> Unavailable | None:
    """Try to count `events` together, and return the error if that fails, or None if it works."""
    try:
        source.start(events).close()
    except Unavailable as error:
        return error
    return None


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
