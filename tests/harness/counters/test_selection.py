import pytest

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import selection
from solvemeter.harness.counters.base import ActiveCounters, Malfunction, OnlySimilar
from solvemeter.harness.records.configuration import DEFAULT_EVENTS


class Pmu:
    def __init__(self, counters, unknown=(), similar=()):
        self.counters, self.unknown, self.similar = counters, set(unknown), set(similar)

    def start(self, events):
        if self.unknown & set(events):
            raise Unavailable("no such event")
        for event in self.similar & set(events):
            raise OnlySimilar(f"own::{event}")
        if len(events) > self.counters:
            raise Unavailable("conflict")
        return ActiveCounters(tuple(events))


def plan(monkeypatch, papi, perf):
    monkeypatch.setattr(selection, "SOURCES", {"papi": papi, "perf": perf})
    return selection.plan_counters(DEFAULT_EVENTS, "auto")


def test_events_that_do_not_fit_together_rotate_and_every_set_has_its_ipc(monkeypatch):
    counters = plan(monkeypatch, Pmu(4, ["PAPI_L3_TCM"]), Pmu(0))
    sets = [set(counters.start(repetition).events) for repetition in range(3)]
    assert sets[0] == sets[2]
    assert sets[0] & sets[1] == {"PAPI_TOT_INS", "PAPI_TOT_CYC"}
    assert sets[0] | sets[1] == set(DEFAULT_EVENTS) - {"PAPI_L3_TCM"}
    assert counters.refused == {"PAPI_L3_TCM": "papi: no such event"}


@pytest.mark.parametrize(
    ("papi", "perf", "source"),
    [
        (Pmu(9), Pmu(9), "papi"),
        (Pmu(0), Pmu(9), "perf"),
        (Pmu(0), Pmu(0), "clocks"),
        (Pmu(9, ["PAPI_LD_INS"]), Pmu(9), "perf"),
        (Pmu(9, ["PAPI_LD_INS"]), Pmu(9, similar=["PAPI_LD_INS", "PAPI_SR_INS"]), "perf"),
        (Pmu(9, similar=["PAPI_BR_INS"]), Pmu(9), "perf"),
        (Pmu(9, ["PAPI_LD_INS"]), Pmu(9, ["PAPI_LD_INS", "PAPI_SR_INS"]), "papi"),
    ],
)
def test_the_source_that_counts_the_most_events_is_chosen(monkeypatch, papi, perf, source):
    assert plan(monkeypatch, papi, perf).source == source


def test_exact_events_are_packed_before_similar_ones(monkeypatch):
    similar = ["PAPI_LD_INS", "PAPI_SR_INS", "PAPI_L3_TCM"]
    counters = plan(monkeypatch, Pmu(0), Pmu(5, similar=similar))
    assert set(counters.sets[0]) == set(DEFAULT_EVENTS) - set(similar) | {"own::PAPI_LD_INS"}


@pytest.mark.parametrize(
    ("error", "source", "problems"),
    [
        (Unavailable("no PMU"), "auto", []),
        (Unavailable("no PMU"), "perf", ["perf: no PMU"]),
        (Malfunction("no descriptors"), "auto", ["no descriptors"]),
        (Malfunction("no descriptors"), "clocks", []),
    ],
)
def test_only_an_unexpected_lack_of_counters_is_a_problem(monkeypatch, error, source, problems):
    class Failing:
        def start(self, events):
            raise error

    monkeypatch.setattr(selection, "SOURCES", {"perf": Failing()})
    monkeypatch.setattr(selection.papi, "problems", [])
    assert selection.plan_counters(DEFAULT_EVENTS, source).problems == problems


def test_a_similar_event_is_counted_under_its_own_name(monkeypatch):
    counters = plan(monkeypatch, Pmu(0), Pmu(9, similar=["PAPI_LD_INS"]))
    (counted,) = counters.sets
    assert set(counted) ^ set(DEFAULT_EVENTS) == {"PAPI_LD_INS", "own::PAPI_LD_INS"}
    assert list(counters.refused) == ["PAPI_LD_INS"]
