"""Selection of the counter source, and grouping of events into sets that fit the CPU."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import papi, perf
from solvemeter.harness.counters.base import ActiveCounters, CounterSource, Malfunction, OnlySimilar
from solvemeter.harness.records.result import EventRow

SOURCES: Mapping[str, CounterSource] = {"papi": papi, "perf": perf}
# These events are added to every set that has room, so that each burst has its IPC and ratios.
_COMMON_EVENTS = ("PAPI_TOT_INS", "PAPI_TOT_CYC")


@dataclass(frozen=True)
class CounterPlan:
    """The counter source to use, and the sets of events that repetitions count in rotation.

    `source` is "clocks" if no event can be counted. `refused` maps each event that cannot be
    counted to the reason. Where the CPU has only a similar event, the sets have that event under
    its own name, which `similar` gives. `problems` are the failures that deserve a note.
    """

    source: str
    sets: list[list[str]]
    refused: dict[str, str]
    similar: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def start(self, repetition: int) -> ActiveCounters:
        """Start counting the event set of a repetition, or count nothing if that fails.

        Repetitions take the sets in rotation, and repetition 0 takes the first.
        """
        if not self.sets:
            return ActiveCounters()
        try:
            return SOURCES[self.source].start(self.sets[repetition % len(self.sets)])
        except Unavailable as error:  # Another program may have taken the counters by now.
            return ActiveCounters(failure=str(error))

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
        for event, why in self.refused.items():
            similar, fate = self.similar.get(event, ""), ""
            if similar:
                fate = ", which is recorded" if similar in counted else ", which was not counted"
            rows.append(EventRow(event, self.source, False, why + fate, similar=similar))
        return rows


def plan_counters(events: Sequence[str], wanted_source: str) -> CounterPlan:
    """Choose the counter source that counts the most of the events, and group them into sets.

    `wanted_source` restricts the choice to one source, unless it is "auto". Of sources that count
    equally many, the one that needs fewer similar events wins, and then the first. Each event is
    tried in this process. If none can be counted, the plan has the source "clocks" and no sets.
    """
    trials = [_Trial(name, events) for name in SOURCES if wanted_source in ("auto", name)]
    problems = list(papi.problems) if wanted_source in ("auto", "papi") else []
    if usable := [trial for trial in trials if trial.accepted]:
        best = max(usable, key=lambda trial: (len(trial.accepted), -len(trial.refused)))
        sets = best.packed()
        problems += dict.fromkeys(best.problems)
        return CounterPlan(best.name, sets, best.refused, best.similar, problems)
    problems += (problem for trial in trials for problem in trial.problems)
    if wanted_source in SOURCES and not problems:
        problems += list(trials[0].refused.values())[:1]
    reasons = {e: "; ".join(trial.refused[e] for trial in trials) for e in events}
    refused = {e: why or "counters are turned off" for e, why in reasons.items()}
    return CounterPlan("clocks", [], refused, problems=list(dict.fromkeys(problems)))


def counting_error(source: CounterSource, events: Sequence[str]) -> Unavailable | None:
    """Try to count `events` together, and return the error if that fails, or None if it works."""
    try:
        source.start(events).close()
    except Unavailable as error:
        return error
    return None


class _Trial:
    """The outcome of trying each event with one source.

    `accepted` has the events that it can count, and after them the similar events that stand in for
    others. The remaining attributes are those of a `CounterPlan`.
    """

    def __init__(self, name: str, events: Sequence[str]) -> None:
        self.name, self.problems = name, list[str]()
        self.refused, self.similar, exact = dict[str, str](), dict[str, str](), list[str]()
        for event in events:
            if not (error := self._error([event])):
                exact.append(event)
                continue
            if isinstance(error, OnlySimilar):
                if not (of_similar := self._error([error.similar])):
                    self.similar[event] = error.similar
                error = of_similar or error
            self.refused[event] = f"{name}: {error}"
        self.accepted = list(dict.fromkeys([*exact, *self.similar.values()]))

    def packed(self) -> list[list[str]]:
        """Group the accepted events by first fit into sets that need no multiplexing.

        Instructions and cycles, if they are accepted, are repeated in each set that has room.
        """
        common = [event for event in _COMMON_EVENTS if event in self.accepted]
        if common and self._error(common):
            common = []
        sets: list[list[str]] = []
        for event in (event for event in self.accepted if event not in common):
            members = next((each for each in sets if not self._error([*each, event])), None)
            if members is None:
                members = [] if common and self._error([*common, event]) else [*common]
                sets.append(members)
            members.append(event)
        if common and not any(common[0] in members for members in sets):
            sets.insert(0, common)
        return sets

    def _error(self, events: Sequence[str]) -> Unavailable | None:
        if isinstance(error := counting_error(SOURCES[self.name], events), Malfunction):
            self.problems.append(str(error))
        return error
