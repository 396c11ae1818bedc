import pytest

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import selection
from solvemeter.harness.counters.base import ActiveCounters
from solvemeter.harness.records.configuration import DEFAULT_EVENTS


class Pmu:
    def __init__(self, counters, unknown=()):
        self.counters, self.unknown = counters, set(unknown)

    def start(self, events):
        if self.unknown & set(events):
            raise Unavailable("no such event")
        if len(events) > self.counters:
            raise Unavailable("conflict")
        return ActiveCounters(tuple(events))


def plan(monkeypatch, papi, perf):
    monkeypatch.setattr(selection, "SOURCES", {"papi": papi, "perf": perf})
    return selection.plan_counters(DEFAULT_EVENTS, "auto")


def test_events_that_do_not_fit_together_rotate_and_every_set_has_its_ipc(monkeypatch):
    counters = plan(monkeypatch, Pmu(4, ["PAPI_L3_TCM"]), Pmu(9))
    sets = [set(counters.start(repetition).events) for repetition in range(3)]
    assert sets[0] == sets[2]
    assert sets[0] & sets[1] == {"PAPI_TOT_INS", "PAPI_TOT_CYC"}
    assert sets[0] | sets[1] == set(DEFAULT_EVENTS) - {"PAPI_L3_TCM"}
    assert counters.refused == {"PAPI_L3_TCM": "papi: no such event"}


@pytest.mark.parametrize(
    ("papi", "perf", "source"), [(9, 9, "papi"), (0, 9, "perf"), (0, 0, "clocks")]
)
def test_papi_then_perf_then_clocks(monkeypatch, papi, perf, source):
    assert plan(monkeypatch, Pmu(papi), Pmu(perf)).source == source
