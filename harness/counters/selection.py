"""Choosing the source, and packing the events into sets that the CPU can count at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import papi, perf
from solvemeter.harness.counters.base import CounterSource, Counting

SOURCES: Mapping[str, CounterSource] = {"papi": papi, "perf": perf}
# They join every set where they fit, so that each burst has its IPC and its ratios.
_ANCHORS = ("PAPI_TOT_INS", "PAPI_TOT_CYC")


@dataclass(frozen=True)
class CounterPlan:
    """`source` is "clocks" where no event can be counted. `refused` says why, for each event."""

    source: str
    sets: list[list[str]]
    refused: dict[str, str]

    def start(self, repetition: int) -> Counting:
        if not self.sets:
            return Counting()
        try:
            return SOURCES[self.source].start(self.sets[repetition % len(self.sets)])
        except Unavailable:  # Another program has taken the counters since they were tried.
            return Counting()


def plan_counters(events: Sequence[str], wanted_source: str) -> CounterPlan:
    """The first source that can count any of the events."""
    reasons: dict[str, list[str]] = {event: [] for event in events}
    for name, source in SOURCES.items():
        if wanted_source not in ("auto", name):
            continue
        refused = {event: why for event in reasons if (why := refusal(source, [event]))}
        accepted = [event for event in reasons if event not in refused]
        if accepted:
            reasons_here = {event: f"{name}: {why}" for event, why in refused.items()}
            return CounterPlan(name, _pack(source, accepted), reasons_here)
        for event, why in refused.items():
            reasons[event].append(f"{name}: {why}")
    refusals = {e: "; ".join(why) or "counters are turned off" for e, why in reasons.items()}
    return CounterPlan("clocks", [], refusals)


def refusal(source: CounterSource, events: Sequence[str]) -> Unavailable | None:
    try:
        source.start(events).close()
    except Unavailable as error:
        return error
    return None


def _pack(source: CounterSource, events: list[str]) -> list[list[str]]:
    anchors = [event for event in _ANCHORS if event in events]
    if anchors and refusal(source, anchors):
        anchors = []
    sets: list[list[str]] = []
    for event in (event for event in events if event not in anchors):
        home = next((members for members in sets if not refusal(source, [*members, event])), None)
        if home is None:
            home = [] if anchors and refusal(source, [*anchors, event]) else [*anchors]
            sets.append(home)
        home.append(event)
    if anchors and not any(anchors[0] in members for members in sets):
        sets.insert(0, anchors)
    return sets
