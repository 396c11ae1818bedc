"""The checks of counters and of the clock, with software events and a simulated PMU."""

import ctypes
import math
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest

from solvemeter.benchmarks.doctor import clock, counters
from solvemeter.errors import Unavailable
from solvemeter.harness import machine
from solvemeter.harness.counters.base import ActiveCounters
from solvemeter.harness.counters.selection import SOURCES, CounterPlan, counting_error
from solvemeter.harness.records.configuration import DEFAULT_EVENTS
from solvemeter.kernels import _known

KNOWN = "PAPI_TOT_INS", "PAPI_TOT_CYC", "PAPI_LD_INS", "PAPI_SR_INS", "PAPI_BR_INS"


def checked(source, events):
    return {check.name: check for check in counters.check_counters(source, events)}


@pytest.mark.parametrize("source", SOURCES)
def test_software_events_have_their_known_counts(source, monkeypatch):
    if why := counting_error(SOURCES[source], counters.SOFTWARE_EVENTS):
        pytest.skip(f"{source} counts no software events: {why}")
    checks = checked(source, ["perf::MINOR-FAULTS"])
    assert [check.status for check in checks.values()] == ["not checked", "passed", "passed"]
    assert checks["perf::PAGE-FAULTS"].measured == pytest.approx(400, abs=2)

    faults = counters.KERNELS["PERF::PAGE-FAULTS"]
    twice = replace(faults, run=lambda length: faults.run(2 * length))
    monkeypatch.setattr(counters, "KERNELS", {"PERF::PAGE-FAULTS": twice})
    assert checked(source, [])["perf::PAGE-FAULTS"].status == "failed"


class Pmu:
    """Three counters, on which each reading costs events, and every fifth meets an interrupt."""

    def __init__(self, monkeypatch, miscount, events=DEFAULT_EVENTS):
        self.totals, self.readings, self.is_taken = Counter(), 0, False
        self.miscount, self.events = miscount, events
        mix = {"PAPI_TOT_INS": 13, "PAPI_LD_INS": 5, "PAPI_SR_INS": 3, "PAPI_BR_INS": 2}
        effects = {_known.mix: mix, _known.chain: {"PAPI_TOT_INS": 102, "PAPI_TOT_CYC": 100}}
        for event, kernel in list(counters.KERNELS.items()):
            if kernel.run in effects:
                run = partial(self.add, effects[kernel.run])
                monkeypatch.setitem(counters.KERNELS, event, replace(kernel, run=run))
        monkeypatch.setitem(SOURCES, "perf", self)

    def add(self, counts, times):
        self.totals.update({event: count * times for event, count in counts.items()})

    def start(self, events):
        if len(events) > 3 or not set(events) <= set(self.events):
            raise Unavailable("no such counter")

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_longlong))
        def read(handle, values):
            self.readings += 1
            self.add(dict.fromkeys(KNOWN, 10**6), 1 if self.readings % 5 else 9)
            totals = Counter(dict(self.totals) | self.miscount(self.totals))
            for index, event in enumerate(events):
                values[index] = int(totals[event])
            return -self.is_taken

        address = ctypes.cast(read, ctypes.c_void_p).value
        return ActiveCounters(tuple(events), address, 0, lambda: read)


@pytest.mark.skipif(not _known.CYCLES_PER_CHAIN, reason="this CPU's cycles are not known")
@pytest.mark.parametrize(
    ("miscount", "wrong"),
    [
        (lambda t: {}, []),
        (lambda t: {"PAPI_LD_INS": 1.01 * t["PAPI_LD_INS"]}, []),
        (lambda t: {"PAPI_LD_INS": t["PAPI_LD_INS"] + t["PAPI_SR_INS"]}, ["PAPI_LD_INS"]),
        (lambda t: {"PAPI_SR_INS": t["PAPI_BR_INS"]}, ["PAPI_SR_INS"]),
        (lambda t: {"PAPI_BR_INS": t["PAPI_BR_INS"] / 2}, ["PAPI_BR_INS"]),
        (lambda t: {"PAPI_TOT_CYC": t["PAPI_TOT_CYC"] * 2.6 / 3}, ["PAPI_TOT_CYC"]),
        (lambda t: {"PAPI_TOT_INS": 0}, ["PAPI_TOT_INS"]),
    ],
    ids=["right", "speculative", "all accesses", "swapped", "taken only", "nominal rate", "stuck"],
)
def test_only_a_miscounted_event_fails(monkeypatch, miscount, wrong):
    Pmu(monkeypatch, miscount)
    statuses = {name: check.status for name, check in checked("perf", DEFAULT_EVENTS).items()}
    expected = dict.fromkeys([*DEFAULT_EVENTS, *counters.SOFTWARE_EVENTS], "not checked")
    assert statuses == expected | dict.fromkeys(KNOWN, "passed") | dict.fromkeys(wrong, "failed")


def test_an_event_that_stands_in_for_a_preset_is_checked_under_its_own_name(monkeypatch):
    similar = "zen::LOADS_DISPATCHED"
    Pmu(monkeypatch, lambda totals: {similar: totals["PAPI_LD_INS"]}, [similar])
    plan = CounterPlan("perf", [[similar]], {"PAPI_LD_INS": "perf: this CPU has no such event"})
    monkeypatch.setattr(counters, "plan_counters", lambda events, source: plan)
    checks = islice(counters.check_counters("perf", ["PAPI_LD_INS"]), 2)
    assert {c.name: c.status for c in checks} == {"PAPI_LD_INS": "not checked", similar: "passed"}


def test_counters_that_another_program_takes_are_not_checked(monkeypatch):
    Pmu(monkeypatch, lambda totals: {}).is_taken = True
    check = checked("perf", ["PAPI_TOT_INS"])["PAPI_TOT_INS"]
    assert (check.status, check.measured) == ("not checked", None)


@pytest.mark.parametrize(
    ("measured", "claimed", "boost_from", "status"),
    [
        (2950, 3000, math.nan, "passed"),
        (1500, 3000, 3000, "failed"),
        (3700, 2400, math.nan, "failed"),
        (3700, 2400, 2400, "not checked"),
        (3700, 1500, 2400, "failed"),
        (3700, math.nan, math.nan, "not checked"),
    ],
)
def test_the_clock_is_judged_against_cpufreq(measured, claimed, boost_from, status):
    assert clock.judge_rate(measured, claimed, boost_from).status == status


@pytest.mark.skipif(not _known.CYCLES_PER_CHAIN, reason="this CPU's cycles are not known")
def test_the_clock_rate_is_free_of_overhead_and_interruptions(sysfs, monkeypatch):
    now, calls = [0.0], iter(range(10**6))

    def chain(iterations):
        now[0] += iterations * 100 / 2.5e9 + 1e-4 + (4e-3 if next(calls) % 3 == 0 else 0)

    monkeypatch.setattr(_known, "chain", chain)
    monkeypatch.setattr(clock.time, "perf_counter", lambda: now[0])
    sysfs.write("devices/system/cpu/cpu3/cpufreq", scaling_cur_freq=2_450_000)
    check = clock.check_clock(3, 0)
    assert (check.status, check.measured, check.reference) == ("passed", pytest.approx(2500), 2450)


@pytest.mark.skipif(not _known.CYCLES_PER_CHAIN, reason="this CPU's cycles are not known")
def test_a_real_core_exposes_an_impossible_claim(sysfs):
    cpu = machine.allowed_cpus()[0]
    sysfs.write(f"devices/system/cpu/cpu{cpu}/cpufreq", scaling_cur_freq=90_000_000)
    check = clock.check_clock(cpu, 0.05)
    assert (check.status, check.reference) == ("failed", 90_000)
    assert 100 < check.measured < 20_000
